"""examples/summarize against arXiv 2403.17031."""

from pathlib import Path

import pytest

from quartet_coordinator.config.stages import load_stages
from quartet_coordinator.data.summary import marked
from quartet_coordinator.runtime.preflight import read_dataset
from tests.support.runs import write_lines

RECIPES = Path(__file__).parents[2] / "examples/summarize"
POST = {"subreddit": "pets", "title": "Cat", "post": "It sat.\n\nIt stayed."}
QUERY = "SUBREDDIT: r/pets\n\nTITLE: Cat\n\nPOST: It sat.\n\nIt stayed.\n\nTL;DR:"


@pytest.mark.parametrize("size", ["1b", "2.8b", "6.9b"])
def test_the_settings_are_the_papers(size):
    sft, rm, ppo, dpo = (stage.config for stage in load_stages(RECIPES / f"pythia-{size}.toml", []))
    assert sft.model.name == f"EleutherAI/pythia-{size}-deduped"
    for stage in (sft, rm, ppo, dpo):
        train = stage.train
        assert (train.learning_rate, train.adam_epsilon, train.warmup_steps) == (3e-6, 1e-5, 0)
        assert (train.schedule, train.final_rate_share) == (
            "linear" if stage is ppo else "cosine",
            0,
        )
        assert stage is sft or stage.model.name == f"{sft.run.dir}/model"
    assert [stage.train.batch_size for stage in (sft, rm, dpo)] == [128, 64, 64]
    assert dpo.train.beta == 0.05
    train, rollout = ppo.train, ppo.rollout
    assert ppo.model.critic == ppo.rewards[0].model == f"{rm.run.dir}/model"
    assert train.steps * rollout.prompts_per_step * rollout.samples_per_prompt == pytest.approx(
        1e6, abs=512
    )
    assert (train.kl_coef, train.kl_in, train.gamma, train.gae_lambda) == (0.05, "reward", 1, 0.95)
    assert (train.passes, train.mini_batches, train.clip, train.value_clip) == (4, 1, 0.2, 0.2)
    assert (rollout.max_new_tokens, rollout.temperature, ppo.eval.temperature) == (53, 0.7, 0.01)
    assert (ppo.shaping.unfinished_reward, ppo.shaping.whiten, train.whiten_advantages) == (
        -1,
        False,
        True,
    )


def test_rows_become_the_papers_text(tiny, tmp_path):
    pair = {"info": POST, "summaries": [{"text": " No"}, {"text": " Yes"}], "choice": 1}
    for name, row in [("tldr_sft", POST | {"summary": "Sat"}), ("tldr_comparisons", pair)]:
        (tmp_path / "data" / name).mkdir(parents=True)
        for part in ("train", "test"):
            write_lines(tmp_path / "data" / name / f"{part}.jsonl", [row])
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/1b.toml").write_bytes((RECIPES / "pythia-1b.toml").read_bytes())
    stages = load_stages(tmp_path / "recipe/1b.toml", [f"model.name={tiny()}"])
    sft, rm, ppo, dpo = (read_dataset(stage.preview) for stage in stages)

    assert marked(sft.train[0].sequences[0], sft.encoder) == f"<s>«{QUERY} Sat</s>»"
    assert ppo.train[0].rendered == f"<s>{QUERY}"
    assert [marked(sequence, dpo.encoder) for sequence in dpo.train[0].sequences] == [
        f"<s>{QUERY}« {summary}</s>»" for summary in ("Yes", "No")
    ]
    scored = [*rm.train[0].sequences, *rm.reference_answers[0].sequences]
    assert [rm.encoder.decode(sequence.ids[:-1].tolist()) for sequence in scored] == [
        f"<s>{QUERY} {summary}</s>" for summary in ("Yes", "No", "Sat")
    ]

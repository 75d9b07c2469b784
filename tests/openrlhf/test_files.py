"""Reward files, agent files, checkpoints and the HTTP protocol, with real services."""

import json
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from quartet.batch import Batch
from quartet_openrlhf.stand_in.helpers import extract_boxed_answer, grade_answer
from tests.support import oracle
from tests.support.models import EOS, make_model, make_tokenizer
from tests.support.runs import QUARTET, Run, quartet

OWN = Path(__file__).with_name("own")
MEAN, DEVIATION = 0.75, 2.5


def save_checkpoint(folder, head, *, named):
    """In OpenRLHF's layout. Returns a function from token ids to each one's raw score."""
    backbone, weight = make_model("llama").model, torch.randn(1, 64)
    tensors = {f"model.{name}": tensor for name, tensor in backbone.state_dict().items()}
    make_tokenizer(chat=True).save_pretrained(folder)
    save_file(tensors | {f"{head}.weight": weight}, folder / "model.safetensors", {"format": "pt"})
    settings = {"architectures": ["RewardModel"], "normalize_reward": False}
    settings |= {"mean": MEAN, "std": DEVIATION} | ({"value_head_prefix": head} if named else {})
    (folder / "config.json").write_text(json.dumps(backbone.config.to_diff_dict() | settings))
    return lambda ids: (backbone(torch.tensor([ids]))[0][0] @ weight[0]).detach().numpy()


@pytest.mark.parametrize(("head", "named"), [("score", False), ("value_head", False), ("v", True)])
async def test_a_critic_starts_with_its_head_and_normalisation(services, tmp_path, head, named):
    scores = save_checkpoint(tmp_path, head, named=named)
    ((prompt, response),) = pairs = oracle.random_pairs(groups=[(5, [7])])
    wanted = scores([*prompt, *response])[4:-1]
    async with services.trainer() as trainer:
        await trainer.load(str(tmp_path), "HEAD_VALUE")
        values = await trainer.forward(Batch.of(pairs))
        np.testing.assert_allclose(values, (wanted - MEAN) / DEVIATION, atol=1e-4)
        await trainer.load(str(tmp_path), "HEAD_VALUE", spec={"raw_scores": True}, zero_stage=3)
        np.testing.assert_allclose(await trainer.forward(Batch.of(pairs)), wanted, atol=1e-4)
        await trainer.load(str(tmp_path), "HEAD_REWARD", outputs=["reward"])
        folder = await trainer.export(tmp_path / "again", without_opening=True)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("") == [EOS]
    again = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    found = again(torch.tensor([[*prompt, *response[:-1]]])).logits.item()
    assert found == pytest.approx(wanted[-1], abs=1e-4)


def launch(home, model, addresses, flags):
    run = Run(home, model, rows=[{"input": f"{n}+{n}", "answer": 2 * n} for n in range(4)])
    (home / "run.sh").write_text(
        f"ray job submit -- python3 -m openrlhf.cli.train_ppo_ray --pretrain {model} "
        "--prompt_data prompts.jsonl --label_key answer --rollout_batch_size 2 "
        "--save_path runs/tiny --n_samples_per_prompt 4 --train_batch_size 4 --max_len 60 "
        f"--max_new_tokens 6 --actor_num_gpus_per_node 8 --vllm_num_engines 4 --bf16 {flags}"
    )
    run.config.unlink()
    quartet("openrlhf", "run.sh", "--out", run.config, cwd=home)
    return run.train(*(f"services.{role}={json.dumps(at)}" for role, at in addresses.items()))


def test_ppo_is_scored_as_by_the_checkpoint_on_the_policys_text(tmp_path, tiny, addresses):
    (folder := tmp_path / "rm").mkdir()
    scores, tokenizer = save_checkpoint(folder, "value_head", named=True), make_tokenizer()
    flags = "--reward_pretrain rm --normalize_reward --apply_chat_template --max_new_tokens 1"
    run = launch(tmp_path, tiny(chat=True), addresses, flags)
    assert run.step == 2 and "critic/loss" in run.metrics[0]

    def encoded(text):
        return tokenizer.encode(text, add_special_tokens=False)

    # These end with no token that the log leaves out, and have none that it cannot show.
    unfinished = [record for record in run.samples if len(encoded(record["response"])) == 1]
    assert unfinished
    for sample in unfinished:
        text = f"<s>user: {sample['prompt']}<end>assistant: {sample['response']}"
        raw = scores(encoded(text))[-1]
        assert sample["reward"] == pytest.approx((raw - MEAN) / DEVIATION, abs=1e-4)


def test_a_reward_file_runs_unchanged_and_its_scores_filter(tmp_path, tiny, addresses):
    flags = f"--remote_rm_url {OWN}/reward.py --input_template 'Q {{}}=' --dynamic_filtering "
    flags += "--advantage_estimator reinforce_baseline --no_advantage_std_norm --num_episodes 2"
    run = launch(tmp_path, tiny(), _plain(addresses), flags)
    for sample in run.samples:
        assert sample["reward"] == 10 + len(sample["response"]) % 2
    for row in run.metrics:
        labels = [
            2 * int(record["prompt"][2]) for record in run.samples if record["step"] == row["step"]
        ]
        assert row["reward/remote/label"] == pytest.approx(np.mean(labels))
    # By its rewards, which are all above 1, every group would go.
    assert run.step and run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    "file",
    [
        "agent",
        pytest.param("older_agent", marks=pytest.mark.slow),
        pytest.param("executor", marks=pytest.mark.slow),
    ],
)
def test_an_agent_file_runs_unchanged(tmp_path, tiny, addresses, file):
    flags = f"--agent_func_path {OWN}/{file}.py --advantage_estimator rloo --init_kl_coef 0"
    run = launch(tmp_path, tiny(), _plain(addresses), flags)
    assert run.gap < 1e-3 and run.step == 2
    assert all(row["dropped_episodes"] == 0 for row in run.metrics)
    assert all(row["reward/mean"] == row["reward/AgentExecutor/turns"] for row in run.metrics)
    assert max(sample["reward"] for sample in run.samples) == 2


def _plain(addresses):
    return {role: addresses[role] for role in ("trainer", "rollout")}


def test_boxed_answers_are_found_and_graded():
    assert extract_boxed_answer(r"\boxed{1} so \boxed{\frac{1}{2}}.") == r"\frac{1}{2}"
    assert extract_boxed_answer(r"\boxed{1") is None is extract_boxed_answer("{1}")
    cases = [(r"\frac{1}{2}", "0.5"), ("1,000", 1000), ("x + 1", "1+x"), ("3", "4"), (None, "1")]
    assert [grade_answer(*case) for case in cases] == [True, True, True, False, False]


def test_a_checkpoint_answers_the_http_protocol(tmp_path):
    scores, tokenizer = save_checkpoint(tmp_path, "score", named=True), make_tokenizer()
    assert "--public" in quartet("get-reward", tmp_path, "--listen=0.0.0.0:1", status=2)
    command = [QUARTET, "get-reward", tmp_path, "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[1]

            def post(body):
                return json.load(urllib.request.urlopen(url, json.dumps(body).encode()))

            queries = ["<s>the cat</s>", "a much longer one, cut o"]
            raw = [
                scores(tokenizer.encode(query, add_special_tokens=False))[-1] for query in queries
            ]
            reply = post({"query": queries, "prompts": ["<s>the", "x"], "labels": ["", ""]})
            wanted = pytest.approx([(score - MEAN) / DEVIATION for score in raw], abs=1e-4)
            assert reply["rewards"] == wanted and reply["scores"] == wanted
            for body in ([], {"query": "text"}, {"query": [1]}, {"query": ["a"], "labels": [1, 2]}):
                with pytest.raises(urllib.error.HTTPError, match="400"):
                    post(body)
            assert post({"query": []})["rewards"] == []
        finally:
            server.terminate()

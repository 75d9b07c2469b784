"""The README.md of an exported model."""

import json
import math
import re
import statistics
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

from quartet.model_files import fingerprint
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.metrics.results import PromptResult, Result
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.model_card import write_card
from tests.support.runs import quartet, write_lines

BEFORE, AFTER = [1.5, 2.0, 4.0, 3.5, 2.5], [3.0, 5.5, 4.5, 7.0, 6.0]


def evaluation(step, values, conditions="same", suite="held-out", metric="reward"):
    prompts = [
        PromptResult(id=str(at), prompt="a private row", scores={metric: value})
        for at, value in enumerate(values)
    ]
    result = Result(suite=suite, main=metric, prompts=prompts)
    return {"step": step, "conditions": conditions, **result.record()}


def card(home, evaluations=(), step=4, adapter_base=None, **tables):
    """Writes the card of a run with these settings, and reads it as the hub does."""
    run = RunFolder(home)
    run.model.mkdir(parents=True, exist_ok=True)
    least = {"run": {"dir": str(home)}, "model": {"name": "org/base"}, "data": {"train": "org/set"}}
    run.begin(Config.model_validate(least | tables))
    write_lines(run.evaluations, evaluations)
    if adapter_base:
        adapter = {"base_model_name_or_path": adapter_base}
        (run.model / "adapter_config.json").write_text(json.dumps(adapter))
    learner, models = LearnerState(kl_coef=0), {"org/base": "c0ffee"}
    state = RunState(step=step, learner=learner, data_fingerprint="", models=models)
    before = fingerprint(run.model)
    write_card(run.model, run, state)
    assert fingerprint(run.model) == before
    return ModelCard.load(run.model / "README.md")


def figures(text, metric):
    (row,) = re.findall(rf"^\| `{metric}` \|(.*)", text.partition("## Held-out")[2], re.M)
    return [float(number) for number in re.findall(r"[-+]?\d[\d.]*(?:e[-+]\d+)?", row)]


def interval(values):
    mean, error = statistics.mean(values), statistics.stdev(values) / math.sqrt(len(values))
    return [mean, *stats.t.interval(0.95, len(values) - 1, mean, error)]


def test_the_results_are_the_exported_steps_beside_those_before_training(tmp_path):
    records = [evaluation(0, BEFORE), evaluation(2, BEFORE[::-1]), evaluation(4, AFTER)]
    found = card(tmp_path, [*records, evaluation(6, BEFORE)])
    changes = [after - before for before, after in zip(BEFORE, AFTER, strict=True)]
    expected = [*interval(BEFORE), *interval(AFTER), *interval(changes)]
    assert figures(found.text, "reward") == pytest.approx(expected, rel=1e-3)
    assert "| Before training | Step 4 |" in found.text and "c0ffee" in found.text
    assert (found.data.base_model, found.data.datasets) == ("org/base", ["org/set"])
    assert [result.metric_value for result in found.data.eval_results] == [5.2]


def test_no_other_figure_passes_for_the_models(tmp_path):
    unevaluated = card(tmp_path, [evaluation(0, BEFORE), evaluation(6, AFTER)])
    assert "Step 4 was not evaluated" in unevaluated.text and not unevaluated.data.eval_results
    records = [evaluation(0, BEFORE, conditions="other prompts"), evaluation(4, AFTER)]
    assert len(figures(card(tmp_path, records).text, "reward")) == 3
    averaged = card(tmp_path, records, train={"ema_decay": 0.9})
    assert "live weights" in averaged.text and not averaged.data.eval_results
    assert "not evaluated" in card(tmp_path, [{"step": 4}]).text


@pytest.mark.parametrize(
    ("algorithm", "base", "task", "library", "relation"),
    [
        ("dpo", None, "text-generation", "transformers", "finetune"),
        ("sft", "org/under", "text-generation", "peft", "adapter"),
        ("reward-model", None, "text-classification", "transformers", "finetune"),
        ("process-reward-model", None, "token-classification", "transformers", "finetune"),
    ],
)
def test_the_metadata_say_what_kind_of_model_it_is(
    tmp_path, algorithm, base, task, library, relation
):
    data = card(tmp_path, algorithm=algorithm, adapter_base=base).data
    assert (data.pipeline_tag, data.library_name) == (task, library)
    assert (data.base_model, data.base_model_relation) == (base or "org/base", relation)


def test_nothing_private_is_shown(tmp_path):
    home, host = "/home/private", "private.example"
    found = card(
        tmp_path / "run",
        [evaluation(4, AFTER)],
        adapter_base=f"{home}/sft/model",
        model={"name": f"{home}/sft/model", "reference": f"{home}/first", "lora_rank": 4},
        data={
            "train": f"{home}/rows.jsonl",
            "eval": f"https://me:private@{host}/test.jsonl?private",
            "system_prompt": "private",
            "images_folder": home,
            "chat_template_kwargs": {"private": 1},
            "blend": [{"train": f"{home}/more.csv"}],
        },
        rewards=[
            {"function": f"{home}/rewards.py:brevity", "weight": 0.5},
            {"url": f"https://{host}/?key=private", "token_env": "PRIVATE"},
            {"address": f"{host}:7103"},
            {"model": f"{home}/rm"},
            {"judge": "grader", "rubric": "private"},
        ],
        frozen=[{"name": "grader", "model": "big", "url": f"https://{host}/v1"}],
        rollout={"engine_args": {"download_dir": home}, "stop": ["private"]},
        train={"loss": f"{home}/losses.py:hinge", "schedule": "cosine"},
        services={"trainer": f"{host}:7102"},
    )
    assert "private" not in found.content.lower() and str(tmp_path) not in found.content
    for shown in ("sft/model", "rows.jsonl", "test.jsonl", "brevity", "losses.py:hinge", "cosine"):
        assert shown in found.text
    assert found.data.base_model is None and found.data.datasets is None


PIECES = ["`", "|", "\\", "\n", "\n---\n", "<b>", "[a](b)", "# ", ": ", "*", " ", "é", "\x1b", "'"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
def test_users_text_stays_text(tmp_path_factory, text):
    def structure(text):
        found = card(
            tmp_path_factory.mktemp("card") / f"run{text}",
            [evaluation(4, AFTER, suite=text, metric=text)],
            data={"train": f"/{text}", "prompt_key": text},
            rewards=[{"rule": "exact", "name": text}],
        )
        tokens = MarkdownIt("commonmark").enable("table").parse(found.text)
        kinds = [(token.type, [child.type for child in token.children or []]) for token in tokens]
        return kinds, found.data.to_dict().keys()

    assert structure(text) == structure("plain")


def test_a_run_writes_it_in_place_of_pefts(run):
    write_lines(run.home / "held.jsonl", [{"prompt": f"a secret {n}"} for n in range(6)])
    overrides = ["data.eval=held.jsonl", "model.lora_rank=2", "model.save=adapter"]
    run.train(*overrides, "train.steps=2")
    found = ModelCard.load(run.dir / "model/README.md")
    rows = [(run.metrics[0], "eval/before/reward"), (run.metrics[-1], "eval/reward")]
    expected = [row[key + end] for row, key in rows for end in ("", "/low", "/high")]
    assert figures(found.text, "reward")[:6] == pytest.approx(expected, rel=1e-3)
    assert found.data.library_name == "peft" and "More Information Needed" not in found.text
    assert str(Path(*run.home.parts[:2])) not in found.content
    assert "a secret" not in found.content and "127.0.0.1" not in found.content


@pytest.mark.slow
def test_an_export_has_the_results_of_its_own_step(run):
    run.train("data.held_out=2", "eval.every=2", "train.checkpoint_every=2")
    quartet("export", run.dir, "--step=2", "--out", run.home / "out")
    found = ModelCard.load(run.home / "out/README.md")
    (row,) = (row for row in run.metrics if row["step"] == 2)
    assert figures(found.text, "reward")[3] == pytest.approx(row["eval/reward"], rel=1e-3)
    assert "This is step 2." in found.text


@pytest.mark.slow
def test_a_reward_model_has_its_accuracy_before_and_after(run):
    pairs = [{"prompt": f"say {n}", "chosen": " a cat", "rejected": " the dog"} for n in range(24)]
    write_lines(run.home / "prompts.jsonl", pairs)
    run.train("algorithm=reward-model", "rewards=[]", "data.held_out=8", "train.batch_size=4")
    found = ModelCard.load(run.dir / "model/README.md")
    expected = [run.metrics[0]["eval/before/accuracy"], run.metrics[-1]["eval/accuracy"]]
    assert figures(found.text, "accuracy")[:6:3] == pytest.approx(expected, rel=1e-3)
    assert found.data.pipeline_tag == "text-classification"

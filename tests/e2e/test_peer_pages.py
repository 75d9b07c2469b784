"""docs/trl.md and docs/verl.md: their tables are the hints', and their walk-throughs work."""

import os
import re
import shlex
import subprocess
import sys
from fnmatch import filter as matching
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM

from quartet_coordinator.config.hints import leaves
from quartet_trl import settings as trl
from quartet_verl import settings as verl
from tests.support.runs import read_lines
from tests.test_docs import ROOT, blocks

TRL_PAGE, VERL_PAGE = ROOT / "docs/trl.md", ROOT / "docs/verl.md"
VERL = ROOT / ".venv-verl/verl"


@pytest.mark.parametrize(("page", "tables"), [(TRL_PAGE, trl.TABLES), (VERL_PAGE, verl.TABLES)])
def test_the_mapping_says_what_the_hints_say(page, tables):
    expected = []
    for title, rows in tables.items():
        expected.append(f"| **{title}** | |")
        expected += [f"| {', '.join(names.split())} | {text} |" for names, text in rows.items()]
    lines = page.read_text().partition("| In Quartet, it is |\n| --- | --- |\n")[2]
    assert lines.replace("`", "").splitlines() == [row.replace("`", "") for row in expected]


def shell(command, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run(["bash", "-ec", command], **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_trl_script_is_one_that_trl_runs(tmp_path):
    project, with_trl, _ = blocks(TRL_PAGE, "python")
    (tmp_path / "train.py").write_text(project + with_trl)
    shell("python train.py", tmp_path)
    assert (tmp_path / "runs/trl/checkpoint-4").is_dir()


@pytest.mark.slow
def test_the_trl_page_can_be_followed(tmp_path):
    project, _, with_quartet = blocks(TRL_PAGE, "python")
    (tmp_path / "train.py").write_text(project + with_quartet)
    assert shell("python train.py", tmp_path).rstrip().endswith("runs/ported/model")
    run, names = tmp_path / "runs/ported", {}
    exec(project, names)
    rows = {row["prompt"][0]["content"]: row for row in names["dataset"]}
    samples = read_lines(run / "samples.jsonl")
    assert len(samples) == 4 * 16
    for sample in samples:
        row, scores = rows[sample["prompt"]], sample["scores"]
        completion = [{"role": "assistant", "content": sample["response"]}]
        (expected,) = names["correct"]([completion], [row["answer"]], [row["task"]])
        assert scores.get("correct") == expected
        penalties = scores["repetition_penalty_reward"] + scores["soft_overlong_punishment_reward"]
        assert sample["reward"] == pytest.approx((expected or 0) + 0.5 * penalties)
    assert {sample["scores"].get("correct") for sample in samples} == {None, 0, 1}
    assert AutoModelForCausalLM.from_pretrained(run / "model") and (run / "report.html").exists()


@pytest.mark.slow
def test_the_verl_page_can_be_followed(tmp_path):
    for text in blocks(VERL_PAGE, "python", "toml"):
        (tmp_path / text.split()[1]).write_text(text)
    shell(blocks(VERL_PAGE, "sh")[-1], tmp_path)
    run, names = tmp_path / "runs/sums", {}
    exec((tmp_path / "reward.py").read_text(), names)
    samples = read_lines(run / "samples.jsonl")
    assert len(samples) == 4 * 16 and len({sample["reward"] for sample in samples}) > 1
    for sample in samples:
        truth = str(sum(map(int, re.findall(r"\d+", sample["prompt"]))))
        expected = names["compute_score"]("sums", sample["response"], truth, {"max_words": 10})
        assert (sample["label"], sample["reward"]) == (truth, pytest.approx(expected["score"]))
    last = read_lines(run / "metrics.jsonl")[-1]
    assert last["step"] == 4 and {"reward/compute_score/acc", "eval/reward"} <= last.keys()
    assert AutoModelForCausalLM.from_pretrained(run / "model") and (run / "report.html").exists()


@pytest.mark.slow
def test_verls_names_are_those_of_its_configs():
    if not VERL.exists():
        pytest.skip("needs .venv-verl")
    keys = set()
    for path in VERL.glob("trainer/config/_generated_ppo*_trainer.yaml"):
        for table, value in yaml.safe_load(path.read_text()).items():
            keys.update(leaves(table, value))
    # verl's code reads these two if they are added with +.
    added = {"reward.custom_reward_function.reward_kwargs.*"}
    added |= {"reward.reward_kwargs.overlong_buffer_cfg.*"}
    assert {name for name in verl.SETTINGS if not matching(keys, name)} == added
    command = shlex.split(blocks(VERL_PAGE, "sh")[0].replace("\\\n", ""))
    assert {word.partition("=")[0] for word in command[3:]} <= keys

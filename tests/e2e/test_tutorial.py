"""Follows docs/tutorial.md in an empty folder: saves its files and runs its commands, in order."""

import json
import os
import re
import subprocess
from pathlib import Path
from statistics import fmean

import pytest
import tomli_w

from tests.support.runs import QUARTET, read_lines
from tests.support.services import TOKEN

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)


def follow(page, folder, **variables):
    """Returns, for each command, what it printed and what the page shows as its output."""
    path = f"{Path(QUARTET).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": "", **variables}
    printed, shown = [], []
    for name, language, text in BLOCK.findall(page):
        if name:
            (folder / name).write_text(text)
        elif language == "sh":
            result = subprocess.run(
                ["sh", "-ec", text], cwd=folder, env=environment, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stdout + result.stderr
            print(result.stdout)
            printed.append(result.stdout)
        else:
            assert language == "text", f"the page does not say what to do with:\n{text}"
            shown.append(text)
    return list(zip(printed, shown, strict=True))


def line_starts(output):
    """Returns the first word of each line that begins with one."""
    return set(re.findall(r"^[A-Za-z][\w-]*", output, re.M))


def verdict(run):
    report = (run / "report.html").read_text()
    data = re.search(r'<script id="data" type="application/json">(.*?)</script>', report, re.S)
    return json.loads(data[1])["runs"][0]["verdict"]


def test_every_command_works_and_prints_the_lines_that_the_page_explains(tmp_path, tiny, addresses):
    page = PAGE.replace(MODEL, str(tiny(chat=True))).replace("steps = 10", "steps = 2")
    # Starting the services that import torch would take most of the time, so these are shared.
    shared = {role: addresses[role] for role in ("trainer", "rollout")}
    table = tomli_w.dumps({"services": shared | {"reference": addresses["reward"]}})
    page = page.replace("[rollout]\n", f"{table}\n[rollout]\n")
    outputs = follow(page, tmp_path, QUARTET_TOKEN=TOKEN)
    for printed, shown in outputs:
        assert line_starts(shown) <= line_starts(printed)
    dry_run = outputs[0][0]
    assert "16 prompts and 8 held out" in dry_run and "What is the capital of France?" in dry_run

    run = tmp_path / "runs/concise"
    first, last = read_lines(run / "metrics.jsonl")
    explained = set(re.findall(r"`([\w/]+)`", PAGE.partition("| Metric |")[2].partition("\n\n")[0]))
    assert {"reward/mean", "eval/correct"} <= explained <= first.keys() | last.keys()
    assert {metric["name"] for metric in verdict(run)["figures"]} == {"reward", "correct"}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_real_model_learns_to_answer_briefly(tmp_path):
    (dry_run, shown), *_, (answer, _) = follow(PAGE, tmp_path)
    for part in shown.split("..."):
        assert part.strip() in dry_run

    run = tmp_path / "runs/concise"
    metrics = read_lines(run / "metrics.jsonl")

    def change(key):
        return fmean(row[key] for row in metrics[-3:]) - fmean(row[key] for row in metrics[:3])

    assert change("reward/mean") > 0.2
    assert change("reward/concise/words") < -3
    assert metrics[-1]["eval/reward"] > metrics[0]["eval/before/reward"] + 0.3
    assert metrics[-1]["eval/correct"] >= metrics[0]["eval/before/correct"]
    assert verdict(run)["tone"] in ("good", "warning")
    assert "Lisbon" in answer

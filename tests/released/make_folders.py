"""Makes `project/`: a run folder and a half-finished `score` job, as release 0.1.0 wrote them.

    python -m tests.released.make_folders

The release's code comes from git, and runs on the installed libraries. Afterwards the project's
path is replaced by a placeholder, and the report and the services' logs are removed for their size.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from configparser import ConfigParser
from pathlib import Path

from tests.released.relocation import PLACEHOLDER, PROJECT, relocate
from tests.support.models import TEMPLATE, save_model
from tests.support.runs import write_lines

RELEASE = "98a8be9"
CONFIG = """\
[model]
name = "base"

[data]
train = "prompts.jsonl"
held_out = 2
chat_template = "dated.jinja"

[[rewards]]
function = "reward.py:score"

[rollout]
prompts_per_step = 2
samples_per_prompt = 4
max_new_tokens = 6
engine = "torch"

[train]
steps = 2
learning_rate = 3e-3
kl_coef = 0.01
"""
REWARD = """\
def score(prompt, response, label):
    return sum(map(str.isalpha, response))
"""


def write_inputs(home):
    sizes = {"hidden_size": 8, "head_dim": 4, "intermediate_size": 16, "num_hidden_layers": 1}
    save_model(home / "base", "qwen2", **sizes)
    (home / "run.toml").write_text(CONFIG)
    (home / "reward.py").write_text(REWARD)
    (home / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    rows = [{"prompt": f"the {number}", "response": "a" * number} for number in range(8)]
    write_lines(home / "prompts.jsonl", rows)


def unpack_release(source):
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    # This metadata comes before the installed package's, so the release finds its own plugins.
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    (metadata := source / f"lib/quartet_rlhf-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: {name}\nVersion: {version}\n".format_map(project))
    (entry_points := ConfigParser()).read_dict(project["entry-points"])
    with (metadata / "entry_points.txt").open("w") as file:
        entry_points.write(file)


def run_release(source, home, *arguments):
    folders = [source / "lib", source / "compat", *source.glob("services/*")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        # A day behind UTC, so that the template's date is already in the past.
        "TZ": "AAA+24",
    }
    command = [sys.executable, "-P", "-m", "quartet_coordinator", *arguments]
    subprocess.run(command, cwd=home, env=environment, check=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        source, home = Path(scratch, "source").resolve(), Path(scratch, "project").resolve()
        unpack_release(source)
        write_inputs(home)
        run_release(source, home, "train", "run.toml")
        run_release(source, home, "score", "reward.py:score", "prompts.jsonl", "--out=scored.jsonl")
        scored = home / "scored.jsonl"
        scored.write_text("".join(scored.read_text().splitlines(keepends=True)[:3]))
        for path in [*home.rglob("report.html"), *home.rglob("*.log")]:
            if path.name != "coordinator.log":
                path.unlink()
        relocate(home, str(home), PLACEHOLDER)
        shutil.rmtree(PROJECT, ignore_errors=True)
        shutil.copytree(home, PROJECT)


if __name__ == "__main__":
    main()

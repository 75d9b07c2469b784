"""Running the `quartet` command on a tiny model."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import tomli_w

from tests.support.services import REWARDS, TOKEN

QUARTET = str(Path(sys.executable).with_name("quartet"))
FUNCTIONS = [
    "letters",
    "raises",
    "not_a_number",
    "hangs",
    "flaky",
    "echo",
    "constant",
    "picky",
    "parity",
    "slow",
    "asked",
    "moody",
    "one_letter",
    "variety",
    "names_colour",
]
REWARD_ARGUMENTS = [f"--function={REWARDS}:{name}" for name in FUNCTIONS]
PROMPTS = [{"prompt": f"the {word}"} for word in ("cat", "big dog", "abacus", "sun", "old tree")]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def wait_until(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def quartet(*arguments, status=0, **options):
    """All that the command printed."""
    result = subprocess.run([QUARTET, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def timeless(metrics):
    return [
        {k: v for k, v in row.items() if not k.startswith(("time/", "tokens_per"))}
        for row in metrics
    ]


def function(name, /, **fields):
    """A `[[rewards]]` table, for an override."""
    extra = "".join(f", {key}={value}" for key, value in fields.items())
    return f"{{function='{REWARDS}:{name}'{extra}}}"


class Run:
    def __init__(self, home, model, services=None, rows=PROMPTS, gpus=""):
        home.mkdir(exist_ok=True)
        self.home, self.dir, self.config = home, home / "runs" / "tiny", home / "tiny.toml"
        self.environment = {**os.environ, "QUARTET_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": gpus}
        self.prefix = []  # what enters the coordinator's host
        write_lines(home / "prompts.jsonl", rows)
        settings = {
            "model": {"name": model},
            "data": {"train": "prompts.jsonl"},
            "rewards": [{"function": f"{REWARDS}:letters"}],
            "rollout": {
                "prompts_per_step": 3,
                "samples_per_prompt": 8,
                "max_new_tokens": 8,
                "engine": "torch",
            },
            "train": {"steps": 4, "learning_rate": 3e-3},
            "services": services or {},
        }
        self.config.write_text(tomli_w.dumps(settings))

    def start(self, *overrides, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [*self.prefix, QUARTET, "train", self.config, *overrides]
        return subprocess.Popen(command, cwd=self.home, env=self.environment, **streams)

    def train(self, *overrides, status=0):
        process = self.start(*overrides)
        self.stdout, self.stderr = process.communicate()
        assert process.returncode == status, self.stdout + self.stderr
        assert "Traceback" not in self.stderr
        return self

    def wait_for_step(self, process, step):
        def reached():
            assert process.poll() is None, process.communicate()
            return self.step >= step

        wait_until(reached)

    @property
    def step(self):
        path = self.dir / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def services(self, role):
        entries = json.loads((self.dir / "services.json").read_text())
        return [entry for entry in entries if entry["role"] == role]

    @property
    def metrics(self):
        return read_lines(self.dir / "metrics.jsonl")

    @property
    def samples(self):
        return read_lines(self.dir / "samples.jsonl")

    @property
    def weights(self):
        return (self.dir / "model" / "model.safetensors").read_bytes()

    @property
    def gain(self):
        rewards = [row["reward/mean"] for row in self.metrics]
        return sum(rewards[-3:]) / 3 - sum(rewards[:3]) / 3

    @property
    def gap(self):
        return max(row["logprob_gap/max"] for row in self.metrics)

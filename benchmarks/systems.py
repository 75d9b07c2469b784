"""How each system is given a job."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import tomli_w

from benchmarks.measure import ROOT, measure
from benchmarks.workloads import LEARNING_RATE
from quartet.gpus import visible_gpus
from quartet_coordinator.cluster.launchers.env_vars import service_environment

QUARTET = Path(sys.executable).with_name("quartet")
TRL_PYTHON = ROOT / ".venv-trl/bin/python"
# Nothing is fetched or reported while the clock runs.
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "USE_HUB_KERNELS": "NO",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
# A peer gets the allocator and the attention kernels that Quartet's launcher gives its services.
TUNING = {k: v for k, v in service_environment().items() if k.startswith(("MALLOC_", "TORCH_"))}
PEERS = {
    "TRL": [TRL_PYTHON, "-m", "benchmarks.peers.with_trl"],
    "TRL+vLLM": [TRL_PYTHON, "-m", "benchmarks.peers.with_trl"],
    "TRL+oneDNN": [TRL_PYTHON, "-m", "benchmarks.peers.with_trl"],
    "plain": [sys.executable, "-m", "benchmarks.peers.plain"],
}


def prepare(workload, steps, folder):
    path = folder / "job.json"
    folder.mkdir()
    path.write_text(
        json.dumps({**asdict(workload), "steps": steps, "texts": workload.prompt_texts(steps)})
    )
    environment = {
        **os.environ,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "USE_HUB_KERNELS": "NO",
    }
    subprocess.run(
        [sys.executable, "-m", "benchmarks.prepare", path], cwd=ROOT, env=environment, check=True
    )
    return json.loads(path.read_text())


def run_quartet(job, folder, **options):
    """With its defaults, but for what the job itself sets."""
    prompts, config = folder.with_suffix(".jsonl"), folder.with_suffix(".toml")
    prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in job["texts"]))
    reward = {"function": f"{ROOT}/benchmarks/reward.py:checksum"}
    if job["reward_model"]:
        reward = {"model": job["reward_model"], "label": "POSITIVE"}
    settings = {
        "run": {"dir": str(folder)},
        "model": {"name": job["model"]},
        "data": {"train": str(prompts), "shuffle": False},
        "rewards": [reward],
        "rollout": {
            "prompts_per_step": job["prompts"],
            "samples_per_prompt": job["samples"],
            "max_new_tokens": job["new_tokens"],
        },
        "train": {"steps": job["steps"], "learning_rate": LEARNING_RATE, "kl_coef": job["kl_coef"]},
    }
    if job["sampler_memory"]:
        settings["rollout"]["gpu_memory_fraction"] = job["sampler_memory"]
    if visible_gpus():
        # Its last checkpoint, of tens of GB, would take longer than all the steps.
        options["stop_after"] = job["steps"]
    config.write_text(tomli_w.dumps(settings))
    return measure(
        [QUARTET, "train", config, *job["overrides"]], folder, os.environ | QUIET, **options
    )


def run_peer(name, job, folder):
    path = folder.with_suffix(".json")
    path.write_text(json.dumps(job))
    flags = [f"--{addition.lower()}" for addition in name.split("+")[1:]]
    return measure([*PEERS[name], path, folder, *flags], folder, os.environ | QUIET | TUNING)

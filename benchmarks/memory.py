"""What `quartet plan` says of each process's memory, beside what a run then takes."""

import contextlib
import json
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pynvml

from benchmarks.systems import prepare, run_quartet
from benchmarks.workloads import CPU, GPU, WORKLOADS
from quartet.gpus import visible_gpus
from quartet_coordinator.config.load import load_config
from quartet_coordinator.runtime.preflight import Preflight

SHARDED = ["train.ranks=2", "train.zero_stage=3"]
CASES = {
    False: [
        (WORKLOADS["short"], []),
        (WORKLOADS["long-prompt"], []),
        (WORKLOADS["long-prompt"], ["model.lora_rank=16", "train.activation_checkpointing=true"]),
        (
            replace(CPU[1], model="EleutherAI/pythia-160m", source="made-up", prompt_tokens=60),
            SHARDED,
        ),
        (
            replace(CPU[0], model="gpt2", reward_model="", prompts=4),
            ["algorithm=ppo", "train.ranks=2"],
        ),
        (replace(CPU[1], model="gpt2", source="made-up", prompt_tokens=150), ["model.lora_rank=8"]),
        # The estimates were fitted to those above, and not to these.
        (replace(CPU[0], model="EleutherAI/pythia-160m", prompts=6), ["model.lora_rank=32"]),
        (replace(CPU[1], new_tokens=16), [*SHARDED, "train.activation_checkpointing=true"]),
        (replace(CPU[0], model="EleutherAI/pythia-70m", reward_model="", prompts=16), []),
    ],
    True: [(workload, extra) for workload in GPU for extra in ([], ["model.lora_rank=16"])],
}


def held(process):
    """On the GPU if there is one, and else the most that has been resident."""
    if not visible_gpus():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    users = [
        user for handle in handles for user in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    ]
    return sum(user.usedGpuMemory for user in users if user.pid == process.pid)


def watch(folder, peaks, done):
    while not done.is_set():
        time.sleep(0.1)
        with contextlib.suppress(OSError, IndexError, psutil.Error):
            for entry in json.loads((folder / "services.json").read_text()):
                service = psutil.Process(entry["pid"])
                most = max(map(held, [service, *service.children(recursive=True)]))
                peaks[entry["role"]] = max(peaks.get(entry["role"], 0), most)


def main():
    print("\n| model | settings | role | planned GiB | measured | error |\n" + "| --- " * 6 + "|")
    for workload, overrides in CASES[bool(visible_gpus())]:
        with tempfile.TemporaryDirectory() as name:
            folder, peaks, done = Path(name, "run"), {}, threading.Event()
            job = prepare(replace(workload, overrides=overrides), 2, Path(name, "job"))
            threading.Thread(target=watch, args=(folder, peaks, done)).start()
            try:
                run_quartet(job, folder, memory_every=1e9)
            finally:
                done.set()
            plan = Preflight.make(load_config(folder.with_suffix(".toml"), overrides))
        model = workload.model if isinstance(workload.model, str) else workload.name
        for role, memory in plan.layout.memory.by_role.items():
            if memory.total:
                gigabytes = f"{memory.total / 2**30:.2f} | {peaks[role] / 2**30:.2f}"
                error = f"{memory.total / peaks[role] - 1:+.0%}"
                print(
                    f"| {model} | {' '.join(overrides)} | {role} | {gigabytes} | {error} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""Where the device's time goes, by kernel, in the trainer and in the `torch` engine.

Both run in this process, without the services, on a workload whose model is built from a config.
"""

# ruff: noqa: E402
from quartet.kernels import use_only_installed_kernels

# As in a service, this comes before torch and transformers are imported.
use_only_installed_kernels()

import argparse
import gc
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from google.protobuf import json_format

from benchmarks.prepare import build
from benchmarks.workloads import LEARNING_RATE, WORKLOADS
from quartet.batch import Batch
from quartet.models.device import local_device, select_kernels
from quartet.models.policy import Policy
from quartet.v1 import trainer_pb2, types_pb2
from quartet_coordinator.cluster.launchers.env_vars import service_environment
from quartet_rollout.engine import Group, Sampling
from quartet_rollout.torch_engine.batcher import Batcher
from quartet_rollout.torch_engine.sequences import SequenceGroup
from quartet_trainer.rank_info import RankInfo
from quartet_trainer.ranks import Ranks
from quartet_trainer.trainer import Trainer

CUDA = torch.cuda.is_available()


def timed(work):
    start = time.perf_counter()
    work()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def report(name, work, rows):
    """Times three runs of `work`, and lists the costliest kernels of a fourth."""
    seconds = ", ".join(f"{timed(work):.3f}" for _ in range(3))
    memory = ""
    if CUDA:
        used, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        memory = f"; peak {used / 2**30:.1f} GiB, {reserved / 2**30:.1f} reserved"
    print(f"\n{name}: {seconds} s{memory}", flush=True)
    if not rows:
        return
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CUDA if CUDA else activity.CPU]) as profile:
        timed(work)
    column = "self_device_time_total" if CUDA else "self_cpu_time_total"
    kernels = [(getattr(e, column) / 1000, e.count, e.key) for e in profile.key_averages()]
    print(f"{sum(kernel[0] for kernel in kernels):9.1f} ms in all kernels")
    for milliseconds, calls, key in sorted(kernels, reverse=True)[:rows]:
        key = key.replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"{milliseconds:9.1f} ms {calls:7} x {key.removeprefix('void ')[:150]}", flush=True)


def random_prompts(workload, rng):
    lengths = workload.prompt_tokens * rng.uniform(0.5, 1.5, workload.prompts)
    return [rng.integers(1, 250, round(length), np.int32) for length in lengths]


def profile_trainer(workload, folder, ranks, rows, settings="{}"):
    request = trainer_pb2.TrainerServiceLoadRequest(
        model={"name": folder},
        head="HEAD_POLICY",
        optimizer={"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "max_grad_norm": 1},
        shared_folder=folder,
    )
    trainer = Trainer(json_format.Parse(settings, request), ranks, {})
    rng = np.random.default_rng(0)
    batch = Batch.of(
        [
            (prompt, rng.integers(1, 250, workload.new_tokens, np.int32))
            for prompt in random_prompts(workload, rng)
            for _ in range(workload.samples)
        ]
    )
    batch = replace(
        batch,
        weights=np.full(len(batch.lengths), 1 / batch.targets, np.float32),
        advantages=rng.standard_normal(batch.targets, np.float32),
    )
    loss = {"temperature": 1, "clip_low": 0.2, "clip_high": 0.2}
    spec = trainer_pb2.StepSpec(learning_rate=LEARNING_RATE, policy=loss)
    report(f"{workload.name}, an update, {settings}", lambda: trainer.step(batch, spec), rows)
    trainer.engine.close()


def profile_sampler(workload, folder, rows):
    policy = Policy.load(types_pb2.ModelSpec(name=folder), local_device()).freeze()
    batcher, sampling = Batcher(policy, 8 << 30), Sampling(1.0, frozenset())
    prompts = random_prompts(workload, np.random.default_rng(0))

    def sample():
        for place, prompt in enumerate(prompts):
            group = Group(prompt, range(workload.samples), workload.new_tokens)
            batcher.add(SequenceGroup.split(0, place, group, sampling))
        while batcher.busy:
            batcher.step()

    report(f"{workload.name}, sampling", sample, rows)


def release_memory():
    gc.collect()
    if CUDA:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def main():
    built = [name for name, workload in WORKLOADS.items() if isinstance(workload.model, dict)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("workload", choices=built)
    parser.add_argument("--rows", type=int, default=20, help="how many kernels to list")
    parser.add_argument(
        "--trainer",
        nargs="*",
        default=["{}"],
        metavar="JSON",
        help="one update for each, with these fields of TrainerServiceLoadRequest",
    )
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    os.environ.update(service_environment({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}))
    select_kernels()
    with tempfile.TemporaryDirectory() as folder:
        build(workload.model, Path(folder))
        profile_sampler(workload, folder, options.rows)
        ranks = Ranks(RankInfo.first(1, ""))
        for settings in options.trainer:
            release_memory()
            profile_trainer(workload, folder, ranks, options.rows, settings)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

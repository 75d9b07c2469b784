"""The real coordinator under a synthetic load: 8,192 trajectories, and a tenth of that."""

import asyncio
import contextlib
import os
import secrets
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.systems import prepare, run_quartet
from benchmarks.workloads import TINY
from quartet_coordinator.cluster.launchers.env_vars import service_environment
from quartet_coordinator.cluster.launchers.process import ServiceProcess

PROMPT_TOKENS, TOKENS = 96, 4096
REPLICAS = 64


def main():
    os.environ["QUARTET_TOKEN"] = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, processes = Path(name), []
        for role in ("trainer", "reward", *["rollout"] * REPLICAS):
            command = [sys.executable, "-m", "benchmarks.synthetic", role]
            processes.append(
                ServiceProcess(role, command, service_environment(), folder / f"{role}.log")
            )
            stack.callback(processes[-1].stop)
        trainer, reward, *replicas = (asyncio.run(process.address()) for process in processes)
        services = [f"services.trainer={trainer}", f"services.reward={[reward]}"]
        load = replace(
            TINY,
            prompts=1024,
            prompt_tokens=PROMPT_TOKENS,
            new_tokens=TOKENS - PROMPT_TOKENS,
            kl_coef=0.04,
        )
        job = prepare(load, 6, folder / "job")
        print(f"\ncoordinator: GRPO with a reference, on trajectories of {TOKENS} tokens\n")
        print("| trajectories | replicas | step s | sync s | coordinator's CPU s | PSS GB |")
        print("| --- " * 6 + "|")
        for prompts, count in [(102, 1), (1024, 1), (1024, REPLICAS)]:
            overrides = [*services, f"services.rollout={replicas[:count]}"]
            result = run_quartet(
                job | {"prompts": prompts, "overrides": overrides},
                folder / f"{prompts}-{count}",
                memory_every=0.2,
            )
            print(
                f"| {prompts * load.samples} | {count} | {result.step:.2f} "
                f"| {result.median('time/sync'):.3f} | {result.cpu_per_step:.2f} "
                f"| {result.memory / 1e9:.2f} |"
            )


if __name__ == "__main__":
    main()

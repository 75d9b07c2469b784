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
from quartet_coordinator.launch.environment import service_environment
from quartet_coordinator.launch.process import ServiceProcess

PROMPT_TOKENS, TOKENS = 96, 4096


def main():
    os.environ["QUARTET_TOKEN"] = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, overrides = Path(name), []
        for role in ("rollout", "trainer", "reward"):
            command = [sys.executable, "-m", "benchmarks.synthetic", role]
            process = ServiceProcess(role, command, service_environment(), folder / f"{role}.log")
            stack.callback(process.stop)
            address = asyncio.run(process.address())
            overrides.append(f"services.{role}={address if role == 'trainer' else [address]}")
        load = replace(
            TINY,
            prompts=1024,
            prompt_tokens=PROMPT_TOKENS,
            new_tokens=TOKENS - PROMPT_TOKENS,
            kl_coef=0.04,
            overrides=overrides,
        )
        job = prepare(load, 6, folder / "job")
        print(f"\ncoordinator: GRPO with a reference, on trajectories of {TOKENS} tokens\n")
        print("| trajectories | step s | coordinator's CPU s | PSS GB |\n| --- | --- | --- | --- |")
        for prompts in (102, 1024):
            result = run_quartet(
                job | {"prompts": prompts}, folder / str(prompts), memory_every=0.2
            )
            print(
                f"| {prompts * load.samples} | {result.step:.2f} "
                f"| {result.cpu_per_step:.2f} | {result.memory / 1e9:.2f} |"
            )


if __name__ == "__main__":
    main()

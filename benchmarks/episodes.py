"""What it costs that 1,000 episodes each wait a second for a tool, on a tiny model."""

import asyncio
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

STEPS = 6


async def _play(episode, tool):
    chat = episode.chat()
    await chat.send(episode.prompt)
    await tool()
    await chat.send(" w1")


async def no_wait(episode):
    await _play(episode, lambda: asyncio.sleep(0))


async def async_tool(episode):
    await _play(episode, lambda: asyncio.sleep(1))


async def blocking_tool(episode):
    await _play(episode, lambda: asyncio.to_thread(time.sleep, 1))


def main():
    from benchmarks.systems import prepare, run_quartet
    from benchmarks.workloads import TINY

    print("\n| 1,000 episodes | step s |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        workload = replace(TINY, prompts=125, samples=8, new_tokens=4)
        job = prepare(workload, STEPS, Path(name, "job"))
        cases = {"one turn of as many tokens, no environment": "rollout.max_new_tokens=8"}
        for function in ("no_wait", "async_tool", "blocking_tool"):
            cases[function] = f"environment.function={__file__}:{function}"
        for number, (case, setting) in enumerate(cases.items()):
            rows = run_quartet(job | {"overrides": [setting]}, Path(name, str(number))).rows
            print(f"| {case} | {median(row['time/step'] for row in rows[1:]):.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""How long a report of 10,000 steps takes to write and to open. The run is a real one, repeated."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from shutil import copy

from quartet_coordinator.monitoring.report.page import write_report
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import read_lines
from tests.support.browser import browser_page

STEPS = 10_000


def stretch(run, folder):
    copy(run / "config.toml", folder)
    length = len(list(read_lines(run / "metrics.jsonl")))
    for name in ("metrics.jsonl", "samples.jsonl", "evaluations.jsonl"):
        rows = list(read_lines(run / name))
        with (folder / name).open("w") as file:
            for start in range(0, STEPS, length):
                later = (row | {"step": start + row["step"]} for row in rows)
                file.writelines(json.dumps(row) + "\n" for row in later if row["step"] <= STEPS)


async def opening(path):
    async with browser_page() as page:
        start = time.perf_counter()
        await page.goto(path.as_uri())
        await page.wait_for_selector("#curves .main-svg")
        await page.wait_for_selector("#transcripts .prompt")
        assert page.faults == []
        return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as name:
        stretch(Path(sys.argv[1]), Path(name))
        folder, start = RunFolder(Path(name)), time.perf_counter()
        write_report([folder], folder.report)
        print(f"{folder.report.stat().st_size:,} bytes in {time.perf_counter() - start:.1f} s")
        print("opened in", *(f"{asyncio.run(opening(folder.report)):.2f} s" for _ in range(3)))


if __name__ == "__main__":
    main()

import sys

import pytest

from tests.support.runs import Run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
# A child's peak starts at its parent's size, so its parent must be small.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_a_million_rows_need_only_an_index_more_than_a_tenth_of_them(tmp_path, tiny):
    peaks = []
    for count in (100_000, 1_000_000):
        run = Run(tmp_path / str(count), tiny())
        with (run.home / "prompts.jsonl").open("w") as file:
            row = '{"prompt": "the cat, number %d", "response": " sat on the mat and stayed"}\n'
            file.writelines(row % number for number in range(count))
        run.prefix = [sys.executable, "-c", MEASURED]
        run.train("algorithm=sft", "rewards=[]", "--dry-run")
        assert f"{count} examples" in run.stdout
        peaks.append(int(run.stdout.split()[-1]) * 1024)
    print(f"peaks of {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB")
    assert peaks[1] - peaks[0] < 900_000 * 128

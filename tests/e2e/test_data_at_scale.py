import os

import pytest

from tests.support.runs import Run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_million_rows_need_only_an_index_more_than_a_tenth_of_them(tmp_path, tiny):
    peaks = []
    for count in (100_000, 1_000_000):
        run = Run(tmp_path / str(count), tiny())
        with (run.home / "prompts.jsonl").open("w") as file:
            row = '{"prompt": "the cat, number %d", "response": " sat on the mat and stayed"}\n'
            file.writelines(row % number for number in range(count))
        process = run.start("algorithm=sft", "rewards=[]", "--dry-run")
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        assert f"{count} examples" in process.stdout.read()
        peaks.append(usage.ru_maxrss * 1024)
    print(f"peaks of {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB")
    assert peaks[1] - peaks[0] < 900_000 * 128

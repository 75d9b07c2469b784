"""Users' scoring functions, in the reward service's worker processes."""

import asyncio
import gc
import json
import sys
import textwrap

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet.functions import FunctionFile, Registry
from quartet.v1.reward_pb2 import Sample
from quartet_coordinator.scoring import scorers as scoring
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_reward import workers
from quartet_reward.function import FunctionScorer
from quartet_reward.scorer import Score
from quartet_reward.usage import CallCost
from tests.support.runs import alive, wait_until
from tests.support.services import TOKEN

HEADER = """
import asyncio, contextlib, functools, io, os, signal, subprocess, sys, threading, time
from pathlib import Path

HERE = Path(__file__).parent

def note(event):
    with open(HERE / event, "a") as file:
        print(os.getpid(), file=file)

def count(event):
    return len((HERE / event).read_text().split()) if (HERE / event).exists() else 0
"""
# It passes only once so many calls are under way at the same time.
MEETING = """
def score(prompt, response, label):
    time.sleep(0.5 if response == "warm up" else 0)
    if response != "warm up":
        note("arrived")
    while response != "warm up" and count("arrived") < int(response):
        time.sleep(0.05)
    return 1
"""


@pytest.fixture
def write(tmp_path):
    def write(source):
        (tmp_path / "grader.py").write_text(HEADER + textwrap.dedent(source))
        return FunctionFile.read(f"{tmp_path}/grader.py:score")

    return write


@pytest.fixture
def noted(tmp_path):
    """The ids of the processes that noted an event."""
    return lambda event: list(map(int, (tmp_path / event).read_text().split()))


def test_equal_files_with_other_neighbours_are_two_functions(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "f.py").write_text("from utils import score")
        (tmp_path / name / "utils.py").write_text(f"score = {name!r}")
    references = [f"{tmp_path}/{name}/f.py:score" for name in "ab"]
    for file in map(FunctionFile.read, references):
        assert Registry(references)[file.message] == file


async def scores(scorer, responses, timeout=60):
    calls = (scorer.score_one(Sample(response=str(response)), timeout) for response in responses)
    return [
        result.reward if isinstance(result, Score) else result.reason
        for result in await asyncio.gather(*calls)
    ]


async def test_a_function_may_capture_output_set_alarms_and_run_an_event_loop(write):
    source = """
        def score(prompt, response, label):
            try:
                signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
                signal.alarm(60)
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    asyncio.run(asyncio.sleep(0.005))
                    exec(f"print({response} * 2)")
                return int(output.getvalue())
            except Exception:
                return -1
    """
    assert await scores(FunctionScorer(write(source)), range(64)) == list(range(0, 128, 2))


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_sample_that_hangs_or_crashes_is_the_only_one_lost(write, noted, kind):
    source = f"""
        {kind} score(prompt, response, label):
            if response == "hang":
                child = subprocess.Popen(["sleep", "1000"])
                (HERE / "stuck").write_text(f"{{os.getpid()}} {{child.pid}}")
                9**9**9**9
            if response == "crash":
                os._exit(1)
            return next(iter(())) if response == "stop" else int(response)
    """
    found = await scores(FunctionScorer(write(source)), [1, "hang", 2, "crash", 3, "stop"], 1)
    assert found[::2] == [1, 2, 3]
    assert found[1] == "no answer within its timeout of 1 s"
    assert "process died" in found[3] and "StopIteration" in found[5]

    def is_gone(pid):
        return not (psutil.pid_exists(pid) and alive([psutil.Process(pid)]))

    wait_until(lambda: all(map(is_gone, noted("stuck"))), 20)


async def test_waiting_for_a_worker_does_not_use_a_samples_time(write):
    source = "def score(prompt, response, label):\n    time.sleep(0.05)\n    return os.getpid()"
    (worker,) = set(await scores(FunctionScorer(write(source), workers=1), range(25), timeout=1))
    assert isinstance(worker, float)


async def test_a_function_that_waits_gets_32_workers_which_share_its_model(write, noted):
    scorer = FunctionScorer(write(f"note('loaded')\nMODEL = b'1' * (100 << 20)\n{MEETING}"))
    assert await scores(scorer, ["warm up", *[32] * 32], timeout=20) == [1] * 33
    assert len(noted("loaded")) == 1
    processes = list(map(psutil.Process, noted("arrived") + noted("loaded")))
    del scorer
    gc.collect()
    wait_until(lambda: not alive(processes), 20)


async def test_async_calls_overlap_in_one_process(write):
    source = """
        everyone = asyncio.Barrier(200)

        async def score(prompt, response, label):
            await everyone.wait()
            return os.getpid()
    """
    (worker,) = set(await scores(FunctionScorer(write(source)), range(200), timeout=20))
    assert isinstance(worker, float)


@pytest.mark.parametrize("loading", ["", "threading.Thread(target=signal.pause).start(); model()"])
async def test_a_model_that_cannot_be_shared_is_loaded_once(write, noted, monkeypatch, loading):
    monkeypatch.setattr(workers, "MEMORY_BUDGET", 64 << 20)
    source = f"""
        @functools.cache
        def model():
            note("loaded")
            return b"1" * (48 << 20)

        {loading}

        def score(prompt, response, label):
            time.sleep(0.01)
            return model()[0]

        other = score
    """
    file = write(source)
    first = FunctionScorer(file, ["other"])
    second = FunctionScorer(FunctionFile(file.path, "other", file.source), ["score"])
    assert (
        await asyncio.gather(scores(first, range(16)), scores(second, range(16))) == [[49] * 16] * 2
    )
    assert len(noted("loaded")) == 1


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("loading", ["", "model()"], ids=["on-first-use", "on-import"])
async def test_a_model_on_a_gpu_is_loaded_once(write, noted, loading):
    source = f"""
        import torch

        @functools.cache
        def model():
            note("loaded")
            return torch.full([4], 7.0, device="cuda")

        {loading}

        def score(prompt, response, label):
            time.sleep(0.05)
            return model().sum()
    """
    assert await scores(FunctionScorer(write(source)), range(32)) == [28] * 32
    assert len(noted("loaded")) == 1


async def test_workers_never_share_a_connection_that_the_import_opened(write, noted):
    source = f"note('loaded')\nOWNER, PIPE = os.getpid(), os.pipe()\n{MEETING}"
    scorer = FunctionScorer(write(source.replace("return 1", "return OWNER == os.getpid()")))
    assert await scores(scorer, ["warm up", 3, 3, 3]) == [1] * 4
    assert set(noted("arrived")) <= set(noted("loaded"))


async def test_a_file_that_only_one_process_can_import_still_scores_everything(write):
    source = """
        LOCK = open(HERE / "lock", "x")

        def score(prompt, response, label):
            time.sleep(0.1)
            return 1
    """
    assert await scores(FunctionScorer(write(source)), range(6)) == [1] * 6


async def test_a_new_worker_does_not_score_by_an_edited_neighbour(write, tmp_path):
    (tmp_path / "rates.py").write_text("RATE = 1")
    source = """
        import rates
        PIPE = os.pipe()

        def score(prompt, response, label):
            return os._exit(1) if response == "crash" else rates.RATE
    """
    scorer = FunctionScorer(write(source))
    (tmp_path / "rates.py").write_text("RATE = -681")
    before, _, after = [(await scores(scorer, [response]))[0] for response in ("", "crash", "")]
    assert before == 1 and "rates.py has changed" in after


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("os._exit(1)", "died"),
        ("", "has no function score"),
        ("def score(text): ...", r"must take \(prompt, response, label\)"),
    ],
)
def test_a_file_that_cannot_score_is_refused_when_it_is_loaded(write, source, message):
    with pytest.raises(InputError, match=message):
        FunctionScorer(write(source))


def test_files_in_two_folders_each_import_their_own_neighbour(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    found = []
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        (folder / "own_helpers.py").write_text(f"def play(): return {name!r}")
        (folder / "game.py").write_text("from own_helpers import play")
        found.append(FunctionFile.read(f"{folder}/game.py:play").load()())
    assert found == ["first", "second"]


@given(st.integers(1, 128), st.floats(0.01, 100))
def test_concurrency_follows_the_share_of_time_spent_computing(cores, seconds):
    def concurrency(seconds, cpu_share):
        cost = CallCost()
        cost.add(seconds, seconds, is_first_in_process=True)
        for _ in range(4):
            cost.add(seconds, seconds * cpu_share, is_first_in_process=False)
        return cost.concurrency(cores)

    assert concurrency(seconds, 0.01) == 32
    assert concurrency(seconds, 1) == min(cores, 32)
    assert concurrency(seconds, cores) == 1
    assert concurrency(1e-4, 0.01) == 1


@pytest.fixture
async def served(write, services, monkeypatch):
    """Scores as a run does, by a function behind `quartet serve reward`."""
    source = """
        def score(prompt, response, label):
            time.sleep(float(response))
            return len(label)
    """
    monkeypatch.setattr(scoring, "_PAUSES", (0,))
    monkeypatch.setenv("THEIRS", TOKEN)
    address = await services.address("reward", f"--function={write(source).path}:score")

    async def rewards(responses, label, timeout):
        reward = RewardConfig(
            address=address, token_env="THEIRS", timeout=timeout, on_failure="drop"
        )
        host, label_json = scoring.custom_backend(reward), json.dumps(label)
        await host.connect(120)
        samples = [
            Sample(id=str(index), response=str(response), label_json=label_json)
            for index, response in enumerate(responses)
        ]
        results = await scoring.ScorerClient(reward, host).score(samples)
        await host.close()
        return [result and result.reward for result in results]

    yield rewards
    services.discard(address)


async def test_a_served_function_is_timed_by_the_sample(served):
    assert await served([0, 1000, 0], "ab", timeout=1.0) == [2, None, 2]


@pytest.mark.slow
async def test_labels_may_together_be_more_than_one_message_holds(served):
    assert await served([0] * 64, "x" * (5 << 20), timeout=60.0) == [5 << 20] * 64

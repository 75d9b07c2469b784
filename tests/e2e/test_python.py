"""`quartet.train` with dicts, data sets, callables, callbacks and state."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import datasets
import psutil
import pytest

import quartet
from tests.support import rewards
from tests.support.runs import PROMPTS, alive, timeless, wait_until
from tests.support.runs import quartet as command
from tests.support.services import TOKEN

slow = pytest.mark.slow


@pytest.fixture
def config(tiny, addresses, monkeypatch):
    monkeypatch.setenv("QUARTET_TOKEN", TOKEN)
    return {
        "model": {"name": tiny()},
        "data": {"train": PROMPTS},
        "rewards": [rewards.letters],
        "rollout": {"prompts_per_step": 3, "max_new_tokens": 8, "engine": "torch"},
        "train": {"steps": 4, "learning_rate": 3e-3},
        "services": addresses,
    }


def weights(run):
    return (run.model / "model.safetensors").read_bytes()


def stop_at(step):
    return lambda event: event.kind == "step" and event.step == step and event.stop()


def test_a_data_set_and_closures_train_as_files_do_and_resume_after_a_callback(config, run):
    run.train()
    processes, events = set(), []

    def letters(prompt, response, label):
        processes.add(os.getpid())
        return rewards.letters(prompt, response, label)

    data = datasets.Dataset.from_list(PROMPTS[::-1]).select([4, 3, 2, 1, 0])
    settings = {"data.train": data, "data.eval": PROMPTS[:2], "rewards.0.function": letters}
    settings["train.checkpoint_every"] = 1
    folder = run.home / "python"
    part = quartet.train(config, folder, settings, callbacks=[events.append, stop_at(2)])
    assert [(event.kind, event.step) for event in events] == [
        ("evaluation", 0),
        ("step", 1),
        ("checkpoint", 1),
        ("step", 2),
        ("checkpoint", 2),
        ("evaluation", 2),
    ]
    assert events[1].metrics["reward/mean"] == run.metrics[0]["reward/mean"]
    assert events[-1].metrics["eval/reward"] == part.metrics[-1]["eval/reward"]
    assert (events[-2].checkpoint / "manifest.json").exists() and weights(part) != run.weights
    whole = quartet.train(config, folder, settings)
    assert (weights(whole), whole.samples) == (run.weights, run.samples)
    assert processes == {os.getpid()}


@slow
def test_a_data_frame_gives_the_rows_that_it_was_made_from(config, tiny, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "tests": [1, 2], "note": "x"},
        {"prompt": [{"role": "user", "content": "b"}], "tests": [], "note": None},
    ]
    seen = []

    def noting(prompt, response, label, row):
        seen.append(row)
        return 0

    frame = datasets.Dataset.from_list(rows).to_pandas()
    settings = {"model.name": tiny(chat=True), "data.train": frame, "rewards": [noting]}
    quartet.train(config, tmp_path, settings | {"train.steps": 1})
    assert all(row in rows for row in seen) and all(row in seen for row in rows)


class Curriculum:
    """An environment that asks for more letters as it goes on."""

    def __init__(self):
        self.played = 0

    async def __call__(self, episode):
        self.played += 1
        chat = episode.chat()
        answer = await chat.send(episode.row["prompt"])
        chat.reward = rewards.letters("", answer, None)
        episode.log(played=self.played)

    def state_dict(self):
        return {"played": self.played}

    def load_state_dict(self, state):
        self.played = state["played"]


def test_state_is_as_of_the_checkpoint_when_an_interrupted_run_resumes(config, tmp_path):
    del config["rewards"]

    def train(interrupt_after):
        environment, seen = Curriculum(), {}

        def note(event):
            seen[event.step] = environment.played
            if event.kind == "step" and event.step == interrupt_after:
                raise ZeroDivisionError("the callback's own")

        given = {"environment.function": environment}
        quartet.train(config, tmp_path, given, callbacks=[note], state={"seen": seen})
        return seen

    with pytest.raises(ZeroDivisionError, match="callback's own"):
        train(interrupt_after=2)
    # The second of these finds the run finished.
    assert train(None) == train(None) == {step: 24 * step for step in (1, 2, 3, 4)}


@slow
def test_an_environment_in_a_file_keeps_its_state_across_a_kill(run):
    source = f"from {__name__} import Curriculum\nplay = Curriculum()\n"
    (run.home / "game.py").write_text(source)
    run.environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    settings = ["environment.function=game.py:play", "environment.workers=2", "train.steps=12"]
    process = run.start(*settings, "train.checkpoint_every=2")
    run.wait_for_step(process, 5)
    process.kill()
    process.communicate()
    assert "resuming after step" in run.train(*settings).stdout
    assert [row["reward/game/played"] for row in run.metrics] == [24 * n for n in range(1, 13)]


@slow
def test_async_functions_estimators_and_edits(config, tmp_path):
    running = most = 0

    async def patient(prompt, response, label):
        nonlocal running, most
        most = max(most, running := running + 1)
        await asyncio.sleep(0.05)
        running -= 1
        return len(response)

    shapes = []

    def estimator(experience):
        shapes.append(experience.rewards.shape)
        return experience.rewards - experience.rewards.mean()

    settings = {"rewards": [patient], "train.estimator": estimator, "train.steps": 2}
    run = quartet.train(config, tmp_path, settings)
    assert most >= 8 and shapes == [(24,)] * 2
    assert all(sample["reward"] == len(sample["response"]) for sample in run.samples)

    async def patient(prompt, response, label):
        return 1

    settings |= {"rewards": [patient], "train.steps": 3}
    with pytest.raises(quartet.InputError, match=r"function patient has changed.*changes=True"):
        quartet.train(config, tmp_path, settings)
    run = quartet.train(config, tmp_path, settings, accept_code_changes=True)
    assert run.metrics[-1]["reward/mean"] == 1
    # The command line cannot go on without the objects, but it can use the result.
    assert "given to quartet.train" in command("train", tmp_path / "config.toml", status=2)
    command("export", tmp_path, "--out", tmp_path.with_suffix(".exported"))


@slow
def test_a_semaphore_serves_rewards_and_environments_of_several_runs(config, tmp_path):
    limit = asyncio.Semaphore(2)

    async def judge(prompt, response, label):
        async with limit:
            await asyncio.sleep(0.01)
        return len(response)

    async def game(episode):
        await judge("", await episode.chat().send(episode.prompt), None)

    settings = {"rewards": [judge], "environment.function": game}
    for steps in (1, 2):
        run = quartet.train(config, tmp_path, settings | {"train.steps": steps})
    assert [row["dropped_episodes"] for row in run.metrics] == [0, 0]


@slow
def test_stages_and_runs_with_other_rewards(config, tmp_path, capsys):
    events, kept = [], {"n": 1}
    config["data"]["eval"] = PROMPTS[:3]
    config["train"]["steps"] = 1
    config["stages"] = {"one": {}, "two": {"rewards": [rewards.variety]}, "three": {}}

    def note(event):
        events.append(event.stage)
        if (event.stage, event.kind) == ("two", "step"):
            event.stop()

    quartet.train(config, tmp_path, callbacks=[note], state={"kept": kept})
    assert list(dict.fromkeys(events)) == ["one", "two"]
    assert "before the stage three" in capsys.readouterr().out
    quartet.train(config, tmp_path, {"stages.two.train.steps": 2}, state={"new": {}})
    shown = capsys.readouterr().out
    assert "state of kept, but nothing" in shown and "no state of new" in shown
    one, two, three = (tmp_path / name for name in config["stages"])
    assert command("compare", one, two, three).count("it has other rewards") == 1
    assert "have other rewards" in command("compare", one, two, "--gate=main", status=1)
    command("compare", one, three, "--gate=main")


@slow
def test_a_callable_that_raises_or_hangs_is_never_a_score(config, tmp_path):
    def broken(prompt, response, label):
        return {}["answer"]

    with pytest.raises(quartet.QuartetError, match=r"KeyError: 'answer' \(broken, line") as raised:
        quartet.train(config, tmp_path / "a", {"rewards": [broken]})
    assert isinstance(raised.value.__cause__, KeyError)

    hung = []

    def hangs(prompt, response, label):
        if not hung or hung == [response]:
            hung[:] = [response]
            time.sleep(1000)
        return len(response)

    table = {"function": hangs, "timeout": 0.2, "on_failure": "drop"}
    run = quartet.train(config, tmp_path / "b", {"rewards": [table], "train.steps": 1})
    assert run.metrics[0]["dropped_episodes"] >= 1
    assert hung[0] not in [sample["response"] for sample in run.samples]


@slow
def test_an_environment_that_blocks_its_thread_loses_only_that_episode(config, tmp_path):
    blocked = []

    async def game(episode):
        chat = episode.chat()
        chat.reward = len(await chat.send(episode.prompt))
        if not blocked:
            blocked.append(True)
            time.sleep(20)

    streams = sys.stdout, type(sys), signal.signal
    settings = {"environment": {"function": game, "timeout": 1}, "train.steps": 2}
    run = quartet.train(config, tmp_path, settings)
    assert [row["episodes/timed_out"] for row in run.metrics] == [1, 0]
    assert (sys.stdout, type(sys), signal.signal) == streams


@slow
def test_alerts_reach_callbacks(config, tmp_path):
    alerts = []
    settings = {"rewards": [rewards.constant], "train.steps": 30, "alerts.window": 2}

    def on_alert(event):
        if event.kind == "alert":
            alerts.append(event.alert)
            event.stop()

    run = quartet.train(config, tmp_path, settings, callbacks=[on_alert])
    assert json.loads(json.dumps(alerts)) == run.alerts and run.metrics[-1]["step"] < 30


SCRIPT = """
import json, sys, time, quartet

def letters(prompt, response, label):
    time.sleep(0.005)
    return sum("a" <= character <= "z" for character in response) / 8

quartet.train(json.loads(sys.argv[1]) | {"rewards": [letters]}, sys.argv[2])
"""


@slow
def test_a_script_that_is_interrupted_or_killed_resumes_to_the_same_model(config, tmp_path):
    config["train"]["steps"] = 30
    whole = quartet.train(config, tmp_path / "whole")
    (tmp_path / "script.py").write_text(SCRIPT)
    run = quartet.Run(tmp_path / "run")
    arguments = [sys.executable, tmp_path / "script.py", json.dumps(config | {"rewards": []})]
    for step, how in [(3, signal.SIGINT), (12, signal.SIGKILL)]:
        script = subprocess.Popen(
            [*arguments, run.folder],
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda step=step: len(run.metrics) >= step)
        children = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(how)
        script.wait()
        wait_until(lambda children=children: not alive(children))
        newest = max(path.name for path in (run.folder / "checkpoints").glob("step-*"))
        assert step <= int(newest.removeprefix("step-")) < 30
    subprocess.run([*arguments, run.folder], check=True)
    assert weights(run) == weights(whole) and timeless(run.metrics) == timeless(whole.metrics)


def test_a_jupyter_kernel_trains_and_shows_progress(config, tmp_path):
    import nbclient
    import nbformat

    setup = f"""
        import asyncio, quartet
        config = {config | {"rewards": []}!r}
        lengths = []

        def brevity(completions, **kwargs):
            lengths.extend(map(len, completions))
            return [-len(text) for text in completions]

        async def vowels(prompt, response, label):
            await asyncio.sleep(0)
            return response.count("e")
    """
    train = """
        config["rewards"] = [brevity, vowels]
        run = quartet.train(config, "run", callbacks=[lambda e: print("told of", e.kind, e.step)])
    """
    after = (
        "len(run.samples), sum(lengths[:96]) == -sum(s['scores']['brevity'] for s in run.samples)"
    )
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(text)) for text in (setup, train, after)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    home = {"metadata": {"path": str(tmp_path)}}
    client = nbclient.NotebookClient(notebook, timeout=300, resources=home)
    client.execute(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    shown = "".join(output["text"] for output in notebook.cells[1].outputs)
    assert re.search(r"\rstep 2/4 \[#{10}\.{10}\] reward", shown) and "told of step 4" in shown
    assert notebook.cells[2].outputs[0]["data"]["text/plain"] == "(96, True)"

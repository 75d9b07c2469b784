"""Rewards, services and environments that read the row, and the peers' functions and data."""

import importlib.util
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
import transformers

import quartet
from tests.support.runs import Run, read_lines, write_lines
from tests.support.runs import quartet as command
from tests.support.services import TOKEN

VERL = Path(__file__).parents[2] / ".venv-verl/verl/utils/reward_score/gsm8k.py"
FUNCTIONS = """
def native(prompt, response, label, level, **columns):
    return {"reward": level + len(response), "tag": str(columns["tag"])}

def reward_func(prompts, completions, level, completion_ids, trainer_state, **kwargs):
    assert len(completions) == 8 and trainer_state.max_steps == 2
    return [
        None if n == 2 else len(ids) + 100 * trainer_state.global_step
        for n, ids in zip(level, completion_ids)
    ]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(ground_truth) + extra_info["index"], "pred": data_source}

def misspelt(completions, levels, **kwargs): ...

def only_first(completions, level, **kwargs):
    return [len(text) if n == 1 else None for text, n in zip(completions, level)]

async def play(episode):
    chat = episode.chat()
    await chat.send(episode.prompt)
    chat.reward = episode.row["extra_info"]["index"]
"""
ROWS = [
    {
        "prompt": f"the {word}",
        "level": index + 1,
        "data_source": "words",
        "reward_model": {"style": "rule", "ground_truth": str(10 * index)},
        "extra_info": {"index": index},
        **({"tag": "only here"} if index == 0 else {}),
    }
    for index, word in enumerate(["cat", "dog", "sun"])
]


def tables(*names):
    return "rewards=[" + ", ".join(f"{{function='f.py:{name}'}}" for name in names) + "]"


@pytest.fixture
def project(tmp_path, tiny, addresses):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    services = {role: at for role, at in addresses.items() if role != "reward"}
    return Run(tmp_path, tiny(), services, ROWS)


def test_each_signature_gets_its_columns_and_each_score_is_logged(project):
    settings = tables("native", "reward_func", "compute_score"), "train.steps=2"
    for sample in project.train(*settings).samples:
        index, scores = sample["prompt_id"] - 1, sample["scores"]
        assert sample["label"] == str(10 * index)
        assert scores["native"] == index + 1 + len(sample["response"])
        assert scores["compute_score"] == 11 * index
        if index == 1:
            assert scores["reward_func"] is None
        else:
            assert 1 <= scores["reward_func"] - 100 * (sample["step"] - 1) <= 8
        assert sample["reward"] == sum(filter(None, scores.values()))
        tag = "None" if index else "only here"
        assert sample["notes"] == {"native/tag": tag, "compute_score/pred": "words"}
    applied = [s["scores"]["reward_func"] for s in project.samples[:24] if s["prompt_id"] != 2]
    assert project.metrics[0]["reward/reward_func"] == pytest.approx(sum(applied) / 16)
    refusal = project.train(tables("misspelt"), "run.dir=other", "--dry-run", status=2).stderr
    assert "takes 'levels', which is not a column" in refusal and "mean level?" in refusal


@pytest.mark.slow
def test_a_run_refuses_a_function_before_it_samples_and_a_column_that_was_edited(project):
    assert "takes 'levels'" in project.train(tables("misspelt"), status=2).stderr
    assert not project.step
    project.train(tables("native"), "train.steps=1")
    write_lines(project.home / "prompts.jsonl", [row | {"level": 9} for row in ROWS])
    assert "a column of" in project.train(tables("native"), status=2).stderr
    project.train(tables("native"), "--accept-code-changes")


@pytest.mark.slow
def test_episodes_to_which_nothing_applies_are_left_out_and_counted(project):
    settings = tables("only_first"), "rollout.prompts_per_step=1", "data.eval=prompts.jsonl"
    project.train(*settings, "data.shuffle=false", "train.steps=3")
    assert {sample["prompt_id"] for sample in project.samples} == {1}
    assert [row.get("unscored_episodes", 0) for row in project.metrics] == [0, 16, 16]
    assert not any(row["dropped_episodes"] for row in project.metrics)
    assert project.metrics[-1]["eval/ungraded"] == 0
    assert "2 episodes have no reward that applies" in project.stdout
    write_lines(project.home / "given.jsonl", [row | {"response": "abc"} for row in ROWS])
    arguments = "--data=given.jsonl", "--responses=given.jsonl", "--reward=f.py:only_first"
    shown = command("eval", "--suite=reward", *arguments, "--out=o.json", cwd=project.home)
    assert "3.0000" in shown and "2 responses have no reward that applies" in shown
    write_lines(project.home / "prompts.jsonl", ROWS[1:])
    assert "no reward applies" in project.train(settings[0], "run.dir=none", status=1).stderr


@pytest.mark.slow
def test_environments_services_and_the_score_command_get_the_row(project):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"rewards": 1}')

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"url='http://127.0.0.1:{server.server_port}'"
        both = f"rewards=[{{{url}, name='all'}}, {{{url}, name='some', columns=['level']}}]"
        command("check-reward", url[5:-1], '--row={"level": 7}')
        assert received[0]["rows"][0]["level"] == 7
        received.clear()
        project.train(both, "train.steps=1")
        server.shutdown()
    expected = [*({"tag": None} | row for row in ROWS), *({"level": n} for n in (1, 2, 3))]
    # Each prompt has eight samples, and one more that is shown when the run ends.
    assert [sum(body["rows"] == [row] for body in received) for row in expected] == [9] * 6

    project.train("environment.function=f.py:play", "rewards=[]", "run.dir=played")
    for sample in read_lines(project.home / "played/samples.jsonl"):
        assert sample["reward"] == sample["prompt_id"] - 1

    write_lines(project.home / "given.jsonl", [row | {"response": "x"} for row in ROWS])
    command("score", "f.py:compute_score", "given.jsonl", "--out", "o.jsonl", cwd=project.home)
    assert [row["score"] for row in read_lines(project.home / "o.jsonl")] == [0, 11, 22]


RESPONSES = [
    "<think>6 x 3</think> \\boxed{18} #### 18",
    "<think>no</think> \\boxed{17} #### 17",
    "so so so so so so \\boxed{\\frac{1}{2}}",
    "#### 1,234",
]


@pytest.fixture(scope="module")
def parrot(tiny, addresses, tmp_path_factory):
    """A model that answers with any of RESPONSES, and now and then with noise."""
    chats = [
        {"prompt": [{"role": "user", "content": f"q{n}"}], "completion": response}
        for n in range(4)
        for response in RESPONSES
    ]
    config = {
        "algorithm": "sft",
        "model": {"name": tiny(chat=True)},
        "data": {"train": chats},
        "train": {"steps": 120, "learning_rate": 1e-2},
        "services": addresses,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUARTET_TOKEN", TOKEN)
        return str(quartet.train(config, tmp_path_factory.mktemp("parrot")).model)


TRL_FUNCTIONS = """
from trl import rewards
from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward

cosine = rewards.get_cosine_scaled_reward(max_len=64)
repetition = rewards.get_repetition_penalty_reward()
overlong = rewards.get_soft_overlong_punishment(48, 24)

def ids(completion_ids, log_extra, **kwargs):
    log_extra("ids", [str(ids) for ids in completion_ids])
    return [0] * len(completion_ids)
"""


@pytest.mark.slow
@pytest.mark.parametrize("as_callables", [False, True])
def test_trls_functions_score_as_when_called_directly(
    parrot, addresses, tmp_path, monkeypatch, as_callables
):
    import trl.rewards

    monkeypatch.setenv("QUARTET_TOKEN", TOKEN)
    (tmp_path / "f.py").write_text(TRL_FUNCTIONS)
    exec(TRL_FUNCTIONS, scope := {})
    names = [name for name, value in scope.items() if callable(value)]
    assert len(names) - 1 == len(
        [name for name in dir(trl.rewards) if name.endswith(("_reward", "_punishment"))]
    )
    solutions = ["$18$", "$\\frac{1}{2}$", "$17$", ""]
    rows = [
        {"prompt": [{"role": "user", "content": f"q{n}"}], "solution": solution}
        for n, solution in enumerate(solutions)
    ]
    config = {
        "model": {"name": parrot},
        "data": {"train": datasets.Dataset.from_list(rows)},
        "rewards": [
            {"function": scope[n] if as_callables else f"{tmp_path}/f.py:{n}", "name": n}
            for n in names
        ],
        "rollout": {"prompts_per_step": 4, "max_new_tokens": 64, "engine": "torch"},
        "train": {"steps": 2},
        "services": {role: at for role, at in addresses.items() if role != "reward"},
    }
    samples = quartet.train(config, tmp_path / "run").samples
    ids = [json.loads(sample["notes"]["ids/ids"]) for sample in samples]
    texts = transformers.AutoTokenizer.from_pretrained(parrot).batch_decode(
        ids, skip_special_tokens=True
    )
    arguments = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": ids,
        "solution": [solutions[sample["prompt_id"] - 1] for sample in samples],
    }
    for name in set(names) - {"ids"}:
        expected = scope[name](**arguments)
        assert [sample["scores"][name] for sample in samples] == expected, name
        assert len(set(expected)) > 1, name
    assert {sample["scores"]["accuracy_reward"] for sample in samples} == {0, 1, None}


@pytest.mark.slow
@pytest.mark.skipif(not VERL.exists(), reason="needs `make .venv-verl/installed`")
def test_verls_parquet_and_gsm8k_scorer_score_as_when_called_directly(parrot, addresses, tmp_path):
    truths = ["18", "17", "1234", "5"]
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"q{n}"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"split": "train", "index": n},
        }
        for n, truth in enumerate(truths)
    ]
    run = Run(tmp_path, parrot, {role: at for role, at in addresses.items() if role != "reward"})
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "train.parquet")
    rewards = f"rewards=[{{function='{VERL}:compute_score'}}, {{rule='math'}}]"
    run.train("data.train=train.parquet", rewards, "rollout.max_new_tokens=64")
    spec = importlib.util.spec_from_file_location("gsm8k", VERL)
    spec.loader.exec_module(gsm8k := importlib.util.module_from_spec(spec))
    expected = [
        gsm8k.compute_score(sample["response"], truths[sample["prompt_id"] - 1])
        for sample in run.samples
    ]
    assert [sample["scores"]["compute_score"] for sample in run.samples] == expected
    assert set(expected) == {0, 1} == {sample["scores"]["math"] for sample in run.samples}


def test_a_dry_run_leaves_a_file_that_only_the_reward_service_can_import(run):
    source = "import only_over_there\ndef score(prompt, response, label): ..."
    (run.home / "f.py").write_text(source)
    assert "unchecked score, since importing" in run.train(tables("score"), "--dry-run").stdout

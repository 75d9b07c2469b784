"""How a function's parameters are filled, for each of the three signatures."""

import asyncio
import functools
import inspect
import json
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.rewards.calling import reward_function, score
from quartet.rewards.function import BadCall
from quartet.rewards.inputs import packed
from quartet.v1.reward_pb2 import Sample
from quartet_coordinator.scoring.grpc import split_into_calls
from quartet_coordinator.scoring.needs import ScoredData
from quartet_reward.function import FunctionScorer
from quartet_reward.scorer import Failure

ROW = {"prompt": "P", "answer": "A", "level": 3, "gap": None, "odd name": 1}
VERL = {
    "prompt": [{"role": "user", "content": "P"}],
    "data_source": "gsm8k",
    "reward_model": {"style": "rule", "ground_truth": "18"},
    "extra_info": {"index": 7},
}


def sample(row=ROW, label="L", response="R", **fields):
    texts = {"label_json": json.dumps(label), "row_json": json.dumps(row)}
    return Sample(prompt="P", response=response, **texts, **fields)


def call(function, *samples):
    reward = reward_function(function, "f")
    outcomes = score(reward, json.loads(json.dumps(packed(samples, reward.inputs))))
    return asyncio.run(outcomes) if inspect.isawaitable(outcomes) else outcomes


def received(parameters, *samples, returns="0"):
    """The arguments that a function with these parameters gets."""
    scope = {"seen": (seen := {})}
    exec(f"def f({parameters}):\n    seen.update(locals())\n    return {returns}", scope)
    call(scope["f"], *(samples or [sample()]))
    return seen


BASE = {"prompt": "P", "response": "R", "label": "L"}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("prompt, response, label", BASE),
        ("a, b, c, /", {"a": "P", "b": "R", "c": "L"}),
        ("*args", {"args": ("P", "R", "L")}),
        ("prompt, response, answer", {"prompt": "P", "response": "R", "answer": "L"}),
        ("prompt, response", {"prompt": "P", "response": "R"}),
        ("response, prompt, label", BASE),
        ("response, answer", {"response": "R", "answer": "A"}),
        ("prompt, response, *, label", BASE),
        ("prompt, response, label, level, gap", BASE | {"level": 3, "gap": None}),
        ("prompt, response, label, level=1, gap=2, x=4", BASE | {"level": 3, "gap": 2, "x": 4}),
        ("prompt, response, label, row", BASE | {"row": ROW}),
        (
            "prompt, response, label, level, **others",
            BASE | {"level": 3, "others": {"answer": "A", "gap": None, "odd name": 1}},
        ),
        (
            "prompt, response, messages",
            {"prompt": "P", "response": "R", "messages": [{"role": "user", "content": "P"}]},
        ),
    ],
)
def test_parameters_are_filled_by_position_and_by_name(parameters, expected):
    assert received(parameters) == expected


def test_without_a_label_the_third_parameter_gets_its_column():
    assert received("prompt, response, answer", sample(label=None))["answer"] == "A"
    assert received("prompt, response, row", sample(label=None))["row"] == ROW
    assert received("prompt, response, other", sample(label=None))["other"] is None


def test_a_header_may_be_spelled_as_a_spreadsheet_has_it():
    given = sample({"Prompt": "P", " Level ": "3", "DATA_SOURCE": "s"}, messages=[{"role": "user"}])
    assert received("prompt, response, label, level=0", given)["level"] == "3"
    seen = received("completions, level", given, returns="[0]")
    assert seen == {"completions": ["R"], "level": ["3"]}
    assert received("data_source, solution_str", given)["data_source"] == "s"
    ScoredData([" Level "], False, 1).check("f", ["row"], ["level"])


values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from([*BASE, "row", "messages", "self"]) | st.text(), values))
def test_any_column_arrives_as_it_is_and_never_replaces_an_argument(row):
    seen = received("prompt, response, label, **columns", sample(row))
    assert seen == BASE | {"columns": {k: v for k, v in row.items() if k not in BASE}}


def test_trls_function_gets_lists_in_the_form_of_the_datas_prompt():
    chat = [{"role": "user", "content": "P"}]
    samples = [
        sample({"prompt": "P", "n": 1}, token_ids=[5, 1], step=3, steps=9),
        sample({"prompt": chat, "m": 2}, response="a<s>b", plain_response="ab", token_ids=[6]),
    ]
    seen = received("completions, **kwargs", *samples, returns="[0, 0]")
    assert seen["completions"] == ["R", [{"role": "assistant", "content": "ab"}]]
    kwargs = seen["kwargs"]
    state = kwargs.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (3, 9)
    assert callable(kwargs.pop("log_extra")) and callable(kwargs.pop("log_metric"))
    columns = {"n": [1, None], "m": [None, 2]}
    assert kwargs == {"prompts": ["P", chat], "completion_ids": [[5, 1], [6]], **columns}
    assert received("completions, level", returns="[0]") == {"completions": ["R"], "level": [3]}
    assert "completions" in received("**kwargs", returns="[0]")["kwargs"]


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, torch.tensor, lambda x: [*torch.tensor(x)]]
)
def test_trls_function_may_return_any_kind_of_list(form):
    outcomes = call(lambda completions: form([0.5, float("nan")]), sample(), sample())
    assert (outcomes[0]["reward"], outcomes[1]["not_applicable"]) == (0.5, True)


def test_trls_function_may_be_async_log_and_not_apply():
    async def reward_func(completions, log_extra, log_metric, scale):
        log_extra("parsed", ["x", "y"])
        log_metric("mean", 0.25)
        return [scale, None]

    first, second = call(functools.partial(reward_func, scale=2), sample(), sample())
    assert first == {"reward": 2, "details": {"mean": 0.25}, "notes": {"parsed": "x"}}
    assert second == {"not_applicable": True, "details": {"mean": 0.25}, "notes": {"parsed": "y"}}


def test_a_decorator_need_not_say_what_it_wraps():
    def doubled(function, log=print):
        def wrapper(*args, **kwargs):
            log("called")
            value = function(*args, **kwargs)
            return [2 * item for item in value] if isinstance(value, list) else 2 * value

        return wrapper

    functions = [
        doubled(doubled(lambda completions, level, **kwargs: level)),
        doubled(lambda prompt, response, label, level: level),
        doubled(lambda solution_str, ground_truth: len(ground_truth)),
        doubled(lambda a, b, c: len(a + b + c)),
    ]
    assert [call(function, sample())[0]["reward"] for function in functions] == [12, 6, 2, 6]


def test_verls_function_gets_its_four_arguments_by_name():
    given = sample(VERL, response="a<s>b", plain_response="ab")
    expected = {"data_source": "gsm8k", "solution_str": "ab", "ground_truth": "18"}
    seen = received("ground_truth, extra_info, solution_str, data_source", given)
    assert seen == expected | {"extra_info": {"index": 7}}
    assert seen["extra_info"]["num_turns"] is None
    # A column must not replace a default, as the GSM8K scorer's `score` would be.
    seen = received("solution_str, ground_truth, score=1.0", sample({"score": 9}))
    assert seen == {"solution_str": "R", "ground_truth": "L", "score": 1.0}
    batch = received("data_sources, solution_strs, ground_truths", given, given, returns="[0, 0]")
    assert batch == {f"{name}s": [value] * 2 for name, value in expected.items()}


def test_verls_score_is_the_reward_and_the_rest_is_logged():
    (outcome,) = call(lambda solution_str: {"score": -1, "acc": False, "pred": "7"}, sample())
    assert outcome == {"reward": -1, "details": {"acc": 0}, "notes": {"pred": "7"}}
    assert call(lambda solution_str: (True, "why"), sample())[0]["reward"] == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text: 0, r"must take \(prompt, response, label\)"),
        (lambda predict_str, ground_truth: 0, "it takes \\(predict_str, ground_truth\\)"),
        (lambda data_source, response, ground_truth: 0, "nothing gives it 'response'"),
        (lambda solution_str, tolerance: 0, "nothing gives it 'tolerance'"),
        (lambda completions, /: 0, "by name"),
    ],
)
def test_a_signature_that_no_data_could_meet_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        reward_function(function, "f")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, solutions, **_: 0, "'solutions', which is not a .* mean solution"),
        (lambda prompt, response, label, zzz: 0, "'zzz', which is not a column"),
        (lambda data_source, solution_str: 0, "'data_source', which is not a column"),
        (lambda solution_str, ground_truth: 0, "takes a label, and no row has one"),
    ],
)
def test_a_signature_that_the_data_does_not_meet_is_refused(function, message):
    reward, data = reward_function(function, "f"), ScoredData(["prompt", "solution"], False, 1)
    with pytest.raises(InputError, match=message):
        data.check("f", reward.inputs, reward.columns)


def test_held_out_data_needs_the_columns_too():
    data = ScoredData(["a"], False, 1, eval_columns=["b"], watched=["watcher"])
    data.check("watcher", ["row"], ["b"])
    for name, setting in (("a", "data.eval"), ("b", "data.train")):
        with pytest.raises(InputError, match=f"not a column of {setting}"):
            data.check("f", ["row"], [name])


def test_in_an_environment_trls_completion_has_every_turn_after_the_prompt():
    turns = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "tool")]
    seen = received("completions", sample({"prompt": turns[1:2]}, messages=turns), returns="[0]")
    assert seen["completions"] == [[*turns[2:], {"role": "assistant", "content": "R"}]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: 1.0, "not a list of 1 rewards"),
        (lambda completions: [1, 2], "not a list of 1 rewards"),
        (lambda completions: ["1"], "not a number or None"),
        (lambda completions: [float("inf")], "it returned inf"),
        (lambda completions, absent: [0], "no such column"),
        (lambda completion_ids: [0], "no policy's tokenizer"),
        (lambda solution_str: {"reward": 1}, 'dict with a "score"'),
        (lambda prompt, response, label: None, "it returned None"),
    ],
)
def test_what_is_no_score_is_a_failure(function, message):
    with pytest.raises(BadCall, match=message):
        call(function, sample())


async def test_a_batch_is_one_whole_group_and_fails_as_one(tmp_path):
    source = """
        def reward_func(completions, **kwargs):
            numbers = list(map(int, completions))
            return [number - sum(numbers) / len(numbers) for number in numbers]
    """
    (tmp_path / "f.py").write_text(textwrap.dedent(source))
    scorer = FunctionScorer(FunctionFile.read(f"{tmp_path}/f.py:reward_func"))
    groups = [["1", "3"], ["10", "x"], ["5", "5", "8"]]
    results = await scorer.score(
        [sample(response=text, group=at) for at, texts in enumerate(groups) for text in texts]
    )
    assert [r.reward for r in results if not isinstance(r, Failure)] == [-1, 1, -1, -1, 2]
    assert all("ValueError" in failure.reason for failure in results[2:4])


def test_large_rows_do_not_divide_a_group():
    samples = [sample({"tests": "x" * (1 << 20)}, group=at // 6) for at in range(12)]
    assert list(map(len, split_into_calls(samples, whole_groups=True))) == [6, 6]
    assert list(map(len, split_into_calls(samples))) == [3] * 4

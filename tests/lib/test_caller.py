"""What `quartet.train` does with Python objects before a run starts."""

import functools
import io
import json
import math
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig

import quartet
from quartet.caller import state
from quartet.caller.objects import Objects
from quartet.caller.progress import Progress
from quartet.caller.source import source_digests
from tests.support import own, rewards

keys = st.integers() | st.text() | st.tuples(st.integers(), st.text())
states = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.sets(keys, max_size=3)
        | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=8,
)


@given(st.dictionaries(keys, states, max_size=4))
def test_state_comes_back_with_its_types(kept):
    restored = {"stale": 1}
    state.restore({"x": restored}, json.loads(json.dumps(state.saved({"x": kept}))))
    assert restored == kept and list(restored) == list(kept)


def test_collections_keep_their_behaviour():
    kept = {"a": defaultdict(list, x=[1]), "b": Counter("aab"), "c": deque([1, (2,)], maxlen=2)}
    restored, counts = {}, Counter(stale=1)
    state.restore({"x": restored, "n": counts}, state.saved({"x": kept, "n": Counter(a=2)}))
    assert repr(restored) == repr(kept) and counts == {"a": 2}
    with pytest.raises(quartet.InputError, match="holds a defaultdict of <lambda>"):
        state.saved({"x": {"a": defaultdict(lambda: 3)}})


def test_state_is_found_behind_a_method_and_a_partial():
    kept = type("Kept", (), dict.fromkeys(["state_dict", "load_state_dict"], lambda self: {}))()
    assert state.holder_of(functools.partial(kept.state_dict)) is kept
    assert state.holder_of(functools.partial(len)) is None


def test_a_random_generator_and_numpys_numbers_can_be_kept():
    generator, restored = random.Random(3), {}
    kept = {"random": generator.getstate(), "best": -math.inf, "mean": np.float32(0.5)}
    state.restore({"x": restored}, state.saved({"x": kept}))
    (other := random.Random()).setstate(restored["random"])
    assert other.random() == generator.random() and restored == kept


def test_a_data_set_in_the_settings_replaces_the_configs():
    objects, newer = Objects(), [{"prompt": "newer"}]
    reference = objects.plain({"data.train": newer})["data.train"]
    objects.plain({"data": {"train": [{"prompt": "older"}]}})
    assert objects.data_sets == {reference: newer}


def test_objects_become_references_and_the_rest_plain_values():
    objects, rows = Objects(), [{"prompt": "a"}]
    one, other = (lambda completions: []), (lambda completions: [])
    config = {
        "data": {"train": rows, "blend": ({"train": Path("b.jsonl"), "weight": np.float64(2)},)},
        "rewards": [one, {"function": other}, functools.partial(rewards.letters), "org/model"],
        "eval.rewards.0.function": one,
    }
    assert objects.plain(config) == {
        "data": {"train": "python:data.train", "blend": [{"train": "b.jsonl", "weight": 2}]},
        "rewards": [{"function": f"python:{n}"} for n in ("lambda", "lambda_2", "letters")]
        + [{"model": "org/model"}],
        "eval.rewards.0.function": "python:lambda",
    }
    assert objects.functions["python:lambda_2"] is other
    loss = next(value for value in vars(own).values() if callable(value))
    assert objects.plain(loss, "train.loss") == f"{own.__file__}:{loss.__name__}"


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"data": {"train": datasets.DatasetDict(train=None)}}, {}, "give one split"),
        ({"data": {"train": 3}}, {}, "must be a Dataset, a list of dicts or a path"),
        ({"train": {"steps": len}}, {}, "train.steps cannot be a callable"),
        ({"reward_funcs": [len]}, {}, "TRL's reward_funcs is one table in rewards"),
        ({"peft_config": LoraConfig()}, {}, "TRL's peft_config is model.lora_rank"),
        ({"train": {"loss": lambda: 0}}, {}, "runs on the trainer"),
        ({"environment": {"function": len}}, {}, "must be an `async def`"),
        ({}, {"callbacks": [object()]}, "takes a quartet.Event"),
        ({}, {"state": {"level": 3}}, "restored in place"),
        ({}, {"state": {"x": {"file": io.BytesIO()}}}, "it holds a BytesIO"),
        (3, {}, "a TOML file or a dict"),
    ],
)
def test_what_cannot_be_used_is_refused_at_once(tmp_path, config, options, message):
    with pytest.raises(quartet.InputError, match=message):
        quartet.train(config, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def digests(source):
    exec(source, scope := {"__name__": "__main__", "functools": functools})
    return source_digests(scope["f"])


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda x: x + 1",
        "def helper(): return 1\ndef f(): return [helper() for _ in ()]",
        "def make():\n def inner(): return 1\n return lambda: inner()\nf = make()",
        "class A:\n def part(self): return 1\n def __call__(self): ...\nf = A()",
        "class A:\n def part(self): return 1\n def score(self): ...\nf = A().score",
        "f = functools.partial(lambda a, b: 1, 2)",
        "f = functools.partial(max, key=1)",
        "@functools.cache\ndef f(): return 1",
    ],
)
def test_an_edit_to_a_callable_or_to_what_it_calls_changes_its_digest(source):
    assert digests(source) == digests(f"\n\n{source}") != digests(source.replace("1", "5"))


def test_values_that_change_in_a_run_are_not_part_of_the_digest():
    source = "calls = 1\ndef f(): return calls"
    assert digests(source) == digests(source.replace("1", "5"))


def test_in_a_terminal_the_steps_share_a_line():
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    progress = Progress(terminal)
    for line in ("step 1/4  reward 1.000\n", "step 2/4  loss 1\n", "step 2: note\n"):
        progress.show(line)
    first, second = (
        "step 1/4 [#####...............] reward 1.000",
        "step 2/4 [##########..........] loss 1",
    )
    assert terminal.getvalue() == f"\r{first}\r{second:{len(first)}}\nstep 2: note\n"

"""A TRL reward function, which takes a batch's completions and columns as lists."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from quartet.errors import InputError
from quartet.rewards.function import (
    BadCall,
    Call,
    Outcome,
    Parameter,
    RewardFunction,
    one_for_each,
    outcome_of,
    parameters_of,
)
from quartet.rewards.inputs import Inputs

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_SYSTEM = ("system", "developer")
_NOT_COLUMNS = ("prompt", "completion")


@dataclass(frozen=True)
class TrainerState:
    global_step: int
    max_steps: int


def is_for_trl(function: Callable[..., Any], name: str) -> bool:
    parameters = parameters_of(function, name)
    if "response" in parameters:
        return False
    named = {p.name for p in parameters.values() if p.kind is not p.VAR_KEYWORD}
    # With `**kwargs`, it may pick the completions from there.
    is_open = len(named) < len(parameters) and named <= {*_GIVEN}
    return is_open or bool(named & {"completions", "completion_ids"})


def _prompt(sample: Inputs, row: Inputs) -> Any:
    """Returns text or messages, whichever the data has. The completion takes the same form."""
    if isinstance(given := row.get("prompt"), str | list):
        return given
    return sample["messages"] if sample["is_chat"] else sample["prompt"]


def _completion(sample: Inputs, prompt: Any) -> Any:
    """In an environment, it has all the turns after the prompt."""
    if isinstance(prompt, str):
        return sample["plain_response"]
    asked = sum(turn.get("role") not in _SYSTEM for turn in prompt if isinstance(turn, dict))
    later = [turn for turn in sample["messages"] if turn["role"] not in _SYSTEM][asked:]
    has_answered = later and later[0]["role"] == "assistant" and later[-1]["role"] != "assistant"
    return [*(later if has_answered else []), sample["response_message"]]


def _reward(value: object) -> float | None:
    if value is not None and not isinstance(value, SupportsFloat):
        raise BadCall(f"it returned {value!r:.80} for a completion, not a number or None")
    return None if value is None or math.isnan(value) else float(value)


class TrlReward(RewardFunction):
    batched = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        if any(p.kind is Parameter.POSITIONAL_ONLY for p in self.parameters.values()):
            raise InputError(f"{name} gets its arguments by name, so it cannot have a `/`")
        self.columns = [name for name in self.required if name not in _GIVEN]
        self.inputs = ["prompt", "row", "messages", "is_chat", "plain_response", "response_message"]
        self.inputs += ["token_ids", "progress"]

    def call_for(self, samples: Sequence[Inputs]) -> Call:
        logged: list[dict[str, Any]] = [{} for _ in samples]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for entries, value in zip(logged, values, strict=False):
                entries[column] = value

        def read(values: Any) -> list[Outcome]:
            rewards = map(_reward, one_for_each(values, len(samples)))
            return list(map(outcome_of, rewards, logged))

        if "completion_ids" in self.required and not any(s["token_ids"] for s in samples):
            raise BadCall("it takes completion_ids, and here no policy's tokenizer could give them")
        step, steps = samples[0]["progress"]
        rows = [self.row_of(sample, "prompt") for sample in samples]
        prompts = list(map(_prompt, samples, rows))
        names = dict.fromkeys(name for row in rows for name in row)
        kwargs: dict[str, Any] = {
            name: [row.get(name) for row in rows]
            for name in names
            if name not in _NOT_COLUMNS or name in self.parameters
        }
        kwargs |= {
            "prompts": prompts,
            "completions": list(map(_completion, samples, prompts)),
            "completion_ids": [sample["token_ids"] for sample in samples],
            # Outside a run there are no steps, but a function may divide by their number.
            "trainer_state": TrainerState(step, steps or 1),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [float(value)] * len(samples)),
        }
        return Call(read, self.accepted(kwargs))

"""A verl `compute_score`, for one response or, as under verl's batch manager, for several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from quartet.errors import InputError
from quartet.rewards.function import (
    Call,
    Outcome,
    RewardFunction,
    one_for_each,
    parameters_of,
    single_outcome,
)
from quartet.rewards.inputs import Inputs

_GIVEN = ("data_source", "solution_str", "ground_truth", "extra_info")


class _ExtraInfo(dict[str, Any]):
    """This is the row's `extra_info`. verl adds two entries, which a function may index."""

    def __missing__(self, key: str) -> Any:
        added: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}
        return added[key]


def _arguments(sample: Inputs, row: Inputs) -> tuple[Any, ...]:
    table, extra = row.get("reward_model"), row.get("extra_info") or {}
    truth = table.get("ground_truth") if isinstance(table, Mapping) else None
    return (
        row.get("data_source"),
        sample["plain_response"],
        sample["label"] if truth is None else truth,
        _ExtraInfo(extra) if isinstance(extra, Mapping) else extra,
    )


def _outcome(value: Any) -> Outcome:
    # Several of verl's scorers return the score and then their evidence.
    return single_outcome(value[0] if isinstance(value, tuple) and value else value, "score")


class VerlReward(RewardFunction):
    keywords: ClassVar[Sequence[str]] = _GIVEN
    inputs = ("row", "label", "plain_response")

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        source, _, truth, _ = self.keywords
        parameters = self.parameters
        unmet = [n for n in self.required if n not in self.keywords]
        unmet += [n for n, p in parameters.items() if p.kind is p.POSITIONAL_ONLY]
        if unmet:
            raise InputError(
                f"{name} gets {', '.join(self.keywords)} by name, as in verl, so nothing gives it "
                f"{unmet[0]!r}; rename that, give it a default, or bind it with functools.partial"
            )
        needs = {source: "data_source", truth: "label"}
        self.columns = [column for keyword, column in needs.items() if keyword in self.required]

    def _values(self, sample: Inputs) -> tuple[Any, ...]:
        return _arguments(sample, self.row_of(sample, "data_source", "extra_info"))

    def _keywords(self, values: Sequence[Any]) -> dict[str, Any]:
        given = zip(self.keywords, values, strict=True)
        return {k: v for k, v in given if self.takes_any_keyword or k in self.parameters}

    def call_for(self, samples: Sequence[Inputs]) -> Call:
        return Call(lambda value: [_outcome(value)], self._keywords(self._values(*samples)))


class VerlBatchReward(VerlReward):
    batched = True
    keywords = tuple(f"{name}s" for name in _GIVEN)

    def call_for(self, samples: Sequence[Inputs]) -> Call:
        def read(values: Any) -> list[Outcome]:
            return list(map(_outcome, one_for_each(values, len(samples))))

        columns = zip(*map(self._values, samples), strict=True)
        return Call(read, self._keywords(list(map(list, columns))))


def verl_reward(function: Callable[..., Any], name: str) -> VerlReward | None:
    parameters = list(parameters_of(function, name))
    # By position, a first `data_source` would get the prompt.
    is_ours = "solution_str" in parameters and "response" not in parameters
    if is_ours or (parameters[:1] == ["data_source"] and "prompt" not in parameters):
        return VerlReward(function, name)
    return VerlBatchReward(function, name) if "solution_strs" in parameters else None

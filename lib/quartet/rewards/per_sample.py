"""Quartet's signature for a reward function: `(prompt, response, label, ...)`."""

from collections.abc import Callable, Sequence
from typing import Any

from quartet.errors import InputError
from quartet.rewards.function import Call, Parameter, RewardFunction, parameters_of, single_outcome
from quartet.rewards.inputs import Inputs

_LEADING = ("prompt", "response", "label")
_BY_NAME = (*_LEADING, "row", "messages", "tools", "rendered_prompt", "rendered_response")


class PerSample(RewardFunction):
    """The first three parameters may have any names, unless one is named as another of them."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        kinds = {p.name: p.kind for p in parameters_of(function, name).values()}
        leading = [n for n in self.parameters if kinds[n] is not Parameter.KEYWORD_ONLY][:3]
        is_misplaced = any(
            known in self.parameters and leading[at : at + 1] != [known]
            for at, known in enumerate(_LEADING)
        )
        if leading[2:] and leading[2] in _BY_NAME[4:]:
            leading.pop()
        self._positions = len(leading)
        if is_misplaced:
            leading, self._positions = [], 0
        elif Parameter.VAR_POSITIONAL in kinds.values():
            self._positions = 3
            # A bare `(*args, **kwargs)` is a wrapper, and what it wraps may take no columns.
            self.takes_any_keyword &= bool(self.parameters)
        self._leading = leading
        self._named = [n for n in self.parameters if n not in leading]
        has_response = "response" in self.parameters or self._positions == 3
        if not has_response or Parameter.POSITIONAL_ONLY in map(kinds.get, self._named):
            raise InputError(
                f"{name} must take (prompt, response, label), TRL's `completions` or verl's "
                f"`solution_str`, and it takes ({', '.join(kinds)})"
            )
        self.columns = [n for n in self.required if n in self._named and n not in _BY_NAME]
        self._label_column = next((n for n in leading[2:] if n != "label"), None)
        reads_row = self.takes_any_keyword or self._label_column or set(self._named) - {*_BY_NAME}
        wanted = {*_LEADING[: self._positions], *self._named, "row" if reads_row else ""}
        self.inputs = [known for known in _BY_NAME if known in wanted]

    def call_for(self, samples: Sequence[Inputs]) -> Call:
        (sample,) = samples
        row, args = self.row_of(sample), [sample[n] for n in _LEADING[: self._positions]]
        if self._label_column and args[2] is None:
            args[2] = row.get(self._label_column, row if self._label_column == "row" else None)
        optional = self.parameters.keys() - self.required
        kwargs = {
            name: value
            for name, value in row.items()
            if name not in self._leading and not (value is None and name in optional)
            if name not in _LEADING[: self._positions]
        }
        kwargs |= {name: sample[name] for name in self._named if name in _BY_NAME}
        return Call(lambda value: [single_outcome(value, "reward")], self.accepted(kwargs), args)

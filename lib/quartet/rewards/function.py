"""How a reward function is called. A subclass knows one kind of signature."""

import abc
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, SupportsFloat, TypedDict

from quartet.errors import InputError
from quartet.rewards.inputs import Inputs

Parameter = inspect.Parameter
_MOST_NOTE_CHARACTERS = 1024


class Outcome(TypedDict, total=False):
    """It has the fields of a `ScoreResult`, without the id."""

    reward: float
    error: str
    not_applicable: bool
    details: dict[str, float]
    notes: dict[str, str]


class Description(TypedDict):
    inputs: list[str]
    columns: list[str]
    batched: bool
    is_async: bool


class BadCall(Exception):
    """The function cannot be given these samples, or what it returned is no score."""


@dataclass(frozen=True)
class Call:
    read: Callable[[Any], list[Outcome]]  # It gets what the function returned.
    kwargs: Mapping[str, Any]
    args: Sequence[Any] = field(default=())


def folded(name: str) -> str:
    """A column's name is the same in any letter case, and with spaces around it."""
    return name.strip().casefold()


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def outcome_of(reward: SupportsFloat | None, logged: Mapping[Any, Any] = {}) -> Outcome:
    """Without a reward, the function does not apply. Logged numbers become metrics."""
    outcome: Outcome = {"not_applicable": True} if reward is None else {"reward": float(reward)}
    outcome["details"], outcome["notes"] = {}, {}
    for name, value in logged.items():
        if isinstance(value, SupportsFloat) and not isinstance(value, str):
            outcome["details"][str(name)] = float(value)
        elif isinstance(value, str):
            text = value[:_MOST_NOTE_CHARACTERS].encode(errors="replace").decode()
            outcome["notes"][str(name)] = text
    return outcome


def single_outcome(value: object, key: str) -> Outcome:
    """Reads a number, or a dict that has the number under `key`."""
    logged = dict(value) if isinstance(value, Mapping) else {key: value}
    if not isinstance(reward := logged.pop(key, None), SupportsFloat):
        raise BadCall(f'it returned {value!r:.80}, not a number or a dict with a "{key}"')
    return outcome_of(reward, logged)


def one_for_each(values: Any, count: int) -> list[Any]:
    """Reads the list, array or tensor that a function returned for a batch."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not (isinstance(values, list | tuple) and len(values) == count):
        raise BadCall(f"it returned {values!r:.80}, not a list of {count} rewards")
    return list(values)


class RewardFunction(abc.ABC):
    batched: ClassVar[bool] = False  # If not, each call is for one sample.
    inputs: Sequence[str]  # the parts of a sample that it reads
    columns: Sequence[str] = ()  # those that the data must have

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        """Raises InputError for a signature that no data could meet."""
        self.function, self.name = function, name
        parameters = parameters_of(function, name).values()
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self.parameters = {p.name: p for p in parameters if p.kind not in variadic}
        self.required = [p.name for p in self.parameters.values() if p.default is p.empty]
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)

    @abc.abstractmethod
    def call_for(self, samples: Sequence[Inputs]) -> Call:
        """Returns the arguments for these samples, or raises BadCall."""

    def row_of(self, sample: Inputs, *names: str) -> dict[str, Any]:
        """Returns the row, with its columns spelled as the parameters and `names` spell them."""
        row: dict[str, Any] = sample.get("row", {})
        wanted = {folded(name): name for name in (*self.parameters, *names) if name not in row}
        exact = self.parameters.keys() & row.keys()
        return {k if k in exact else wanted.get(folded(k), k): v for k, v in row.items()}

    def accepted(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Leaves out the keywords that the function does not take, and checks for the others."""
        if lacking := next((name for name in self.columns if name not in kwargs), None):
            raise BadCall(f"it takes {lacking!r}, and the row has no such column")
        return {k: v for k, v in kwargs.items() if self.takes_any_keyword or k in self.parameters}

    @property
    def description(self) -> Description:
        return Description(
            inputs=list(self.inputs),
            columns=list(self.columns),
            batched=self.batched,
            is_async=is_async(self.function),
        )


def parameters_of(function: Callable[..., Any], name: str) -> Mapping[str, Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must take (prompt, response, label): {error}") from None

"""An evaluation prompt by prompt, as it is stored, summed up and compared."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from quartet.errors import InputError
from quartet_coordinator.statistics import Interval, mean_interval, paired_change, pass_at

FORMAT_VERSION = 1


class Marks(BaseModel, frozen=True, allow_inf_nan=False):
    """Of one response, or the mean of a prompt's."""

    scores: dict[str, float]
    weights: dict[str, float] = {}  # in the mean over prompts, where that is not 1

    def weight(self, name: str) -> float:
        return self.weights.get(name, 1)


class Answered(Marks, frozen=True):
    id: str  # from the prompt alone
    prompt: str = ""
    responses: list[str] = []  # the first sample's, turn by turn

    @classmethod
    def of(
        cls, identity: str, prompt: str, responses: Sequence[str], samples: Sequence[Marks]
    ) -> Self:
        scores, weights = {}, {}
        for name in dict.fromkeys(name for sample in samples for name in sample.scores):
            own = [sample for sample in samples if name in sample.scores]
            weights[name] = sum(sample.weight(name) for sample in own)
            scores[name] = sum(s.scores[name] * s.weight(name) for s in own) / weights[name]
        weights = {name: weight for name, weight in weights.items() if weight != 1}
        return cls(
            id=identity, prompt=prompt, responses=list(responses), scores=scores, weights=weights
        )


def finite(scores: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def identities(prompts: Iterable[str]) -> list[str]:
    """A prompt that comes again is numbered."""
    seen, found = Counter[str](), []
    for prompt in prompts:
        key = hashlib.sha256(prompt.encode(errors="replace")).hexdigest()[:16]
        found.append(f"{key}-{seen[key]}" if seen[key] else key)
        seen[key] += 1
    return found


def with_passes(marks: Sequence[Sequence[Marks]], name: str) -> list[Sequence[Marks]]:
    """If that score is a pass or fail: with pass@k, at powers of two and at all the samples."""
    most = max(map(len, marks))
    if most < 2 or any(sample.scores.get(name) not in (0, 1) for own in marks for sample in own):
        return list(marks)
    ks = sorted({*(1 << power for power in range(most.bit_length())), most})
    extended: list[Sequence[Marks]] = []
    for own in marks:
        passed = sum(sample.scores[name] == 1 for sample in own)
        passes = {f"pass@{k}": pass_at(k, len(own), passed) for k in ks if k <= len(own)}
        extended.append([*own, Marks(scores=passes)])
    return extended


class Result(BaseModel, frozen=True):
    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    suite: str
    main: str  # the figure that a verdict rests on
    costs: list[str] = []  # the figures of which less is better
    shares: list[str] = []  # those that lie between 0 and 1, although a prompt's value may not
    ungraded: int = 0  # responses, which are left out
    prompts: list[Answered] = Field(min_length=1)

    def _column(self, name: str, prompts: Sequence[Answered]) -> tuple[list[float], list[float]]:
        return [own.scores[name] for own in prompts], [own.weight(name) for own in prompts]

    @cached_property
    def figures(self) -> dict[str, Interval]:
        figures = {}
        for name in dict.fromkeys(name for own in self.prompts for name in own.scores):
            column = self._column(name, [own for own in self.prompts if name in own.scores])
            found = figures[name] = mean_interval(*column)
            if name in self.shares:
                figures[name] = Interval(found.value, max(0, found.low), min(1, found.high))
        return figures

    def metrics(self, prefix: str) -> dict[str, float]:
        return {
            f"{prefix}/{name}{end}": value
            for name, own in self.figures.items()
            for end, value in (("", own.value), ("/low", own.low), ("/high", own.high))
        }

    def record(self, texts: int | None = None) -> dict[str, Any]:
        """For JSON, with the text of only so many prompts."""
        bounds = {name: (own.low, own.high) for name, own in self.figures.items()}
        return {
            **self.model_dump(exclude={"prompts"}),
            "metrics": {name: own.value for name, own in self.figures.items()},
            "intervals": {k: v if math.isfinite(v[0]) else None for k, v in bounds.items()},
            "prompts": [
                own.model_dump(
                    exclude_defaults=True,
                    exclude=None if texts is None or number < texts else {"prompt", "responses"},
                )
                for number, own in enumerate(self.prompts)
            ],
        }

    def changes(self, later: "Result") -> Mapping[str, "Change"]:
        """Of each figure that both have, over the prompts that both have."""
        theirs, changes = {own.id: own for own in later.prompts}, {}
        pairs = [(own, theirs[own.id]) for own in self.prompts if own.id in theirs]
        if not pairs:
            raise InputError("the two evaluations have no prompt in common")
        for name in self.figures:
            if both := [pair for pair in pairs if all(name in own.scores for own in pair)]:
                old, new = (self._column(name, side) for side in zip(*both, strict=True))
                signs = np.sign(np.subtract(new[0], old[0]).round(12)).tolist()
                before = mean_interval(*old).value
                change = paired_change(old, new)
                changes[name] = Change(before, change, len(both), signs.count(1), signs.count(-1))
        return changes


@dataclass(frozen=True)
class Change:
    before: float
    by: Interval
    prompts: int
    rose: int
    fell: int

    @property
    def direction(self) -> int:
        """0 unless the interval leaves out 0."""
        return (self.by.low > 0) - (self.by.high < 0)

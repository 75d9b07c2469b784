"""An evaluation prompt by prompt, as it is stored, summed up and compared."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from quartet.errors import InputError
from quartet_coordinator.metrics.statistics import (
    Interval,
    mean_interval,
    narrowest_paired_change,
    paired_change,
    pass_at,
)
from quartet_coordinator.settings.rewards import RewardConfig

FORMAT_VERSION = 1
# Maps each metric to its lowest and highest value.
Ranges = Mapping[str, tuple[float, float]]
# Holds one metric's values over some prompts, and their weights.
_Column = tuple[list[float], list[float]]


class Scores(BaseModel, frozen=True, allow_inf_nan=False):
    """Holds one response's scores, or their means over a prompt's responses."""

    scores: dict[str, float]
    weights: dict[str, float] = {}  # each score's weight in the mean over prompts, unless 1

    def weight(self, name: str) -> float:
        return self.weights.get(name, 1)


class PromptResult(Scores, frozen=True):
    id: str  # depends on the prompt alone
    prompt: str = ""
    responses: list[str] = []  # the first sample's, turn by turn
    ungraded: int = 0  # samples that count as the result's `ungraded_as`

    @classmethod
    def of(
        cls,
        identity: str,
        prompt: str,
        responses: Sequence[str],
        samples: Sequence[Scores],
        ungraded: int = 0,
    ) -> Self:
        scores, weights = {}, {}
        for name in dict.fromkeys(name for sample in samples for name in sample.scores):
            scored = [sample for sample in samples if name in sample.scores]
            weights[name] = sum(sample.weight(name) for sample in scored)
            scores[name] = sum(s.scores[name] * s.weight(name) for s in scored) / weights[name]
        weights = {name: weight for name, weight in weights.items() if weight != 1}
        return cls(
            id=identity,
            prompt=prompt,
            responses=list(responses),
            scores=scores,
            weights=weights,
            ungraded=ungraded,
        )


def finite(scores: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def identities(prompts: Iterable[str]) -> list[str]:
    """Returns an id for each prompt: its hash, with a number if the prompt is repeated."""
    seen, ids = Counter[str](), []
    for prompt in prompts:
        key = hashlib.sha256(prompt.encode(errors="replace")).hexdigest()[:16]
        ids.append(f"{key}-{seen[key]}" if seen[key] else key)
        seen[key] += 1
    return ids


def pass_at_k_scores(by_prompt: Sequence[Sequence[Scores]], name: str) -> list[Scores]:
    """Returns each prompt's pass@k, for each power of two and for the number of samples.

    The scores are empty unless every prompt has several samples, and `name` is always 0 or 1. k
    goes up to the fewest samples that any prompt has, so that each metric covers all prompts.
    """
    fewest = min(map(len, by_prompt))
    values = {sample.scores.get(name) for samples in by_prompt for sample in samples}
    if fewest < 2 or not values <= {0, 1}:
        return [Scores(scores={})] * len(by_prompt)
    ks = sorted({*(1 << power for power in range(fewest.bit_length())), fewest})
    passes = []
    for samples in by_prompt:
        passed = sum(sample.scores[name] == 1 for sample in samples)
        passes.append(Scores(scores={f"pass@{k}": pass_at(k, len(samples), passed) for k in ks}))
    return passes


def score_ranges(samples: Iterable[Scores], known: Ranges) -> Ranges:
    """Returns each metric's `known` range, or else 0 to 1, widened to hold all the samples."""
    ranges = dict(known)
    for sample in samples:
        for name, value in sample.scores.items():
            low, high = ranges.get(name, (0.0, 1.0))
            ranges[name] = min(low, value), max(high, value)
    return ranges


def is_cost(metric: str, scorers: Iterable[RewardConfig]) -> bool:
    """Returns whether lower is better, as it is for a scorer with a negative weight."""
    return any(s.weight < 0 and f"{metric}/".startswith(f"{s.title}/") for s in scorers)


def worst_scores(graded: Sequence[Scores], earlier: Ranges, costs: Collection[str]) -> Scores:
    """Returns what an ungraded response counts as: the worst end of each metric's range.

    Failures tend to fall on the worst responses, so leaving them out would flatter the model.
    """
    ranges = score_ranges(graded, earlier)
    names = dict.fromkeys(name for sample in graded for name in sample.scores)
    return Scores(scores={name: (max if name in costs else min)(ranges[name]) for name in names})


class Result(BaseModel, frozen=True):
    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    suite: str
    main: str  # the metric that a verdict rests on
    judge: str = ""  # the model that graded
    note: str = ""  # a caveat to show with the metrics
    costs: list[str] = []  # the metrics for which lower is better
    shares: list[str] = []  # metrics whose mean is in [0, 1], though a prompt's value may not be
    attempted: int = 0  # responses, graded or not
    ungraded: int = 0  # responses that failed, or could not be graded
    ungraded_as: Scores = Scores(scores={})  # what each of those counts as
    truncated: int = 0  # responses that reached the token limit
    prompts: list[PromptResult] = Field(min_length=1)

    def _column(self, name: str, prompts: Sequence[PromptResult]) -> _Column:
        return [p.scores[name] for p in prompts], [p.weight(name) for p in prompts]

    def _column_assuming(self, name: str, prompts: Sequence[PromptResult], value: float) -> _Column:
        """Returns the column as it would be if each ungraded response had scored `value`."""
        values, weights = self._column(name, prompts)
        for index, prompt in enumerate(prompts):
            if prompt.ungraded and name in self.ungraded_as.scores:
                share = prompt.ungraded * self.ungraded_as.weight(name) / weights[index]
                values[index] += share * (value - self.ungraded_as.scores[name])
            elif prompt.ungraded and name.startswith("pass@"):
                values[index] = max(values[index], value)
        return values, weights

    def _range(self, later: "Result", name: str) -> tuple[float, float]:
        samples = [*self.prompts, *later.prompts, self.ungraded_as, later.ungraded_as]
        values = [sample.scores[name] for sample in samples if name in sample.scores]
        return (0, 1) if name in self.shares else (min(0, *values), max(1, *values))

    @property
    def ungraded_share(self) -> float:
        return self.ungraded / (self.attempted or len(self.prompts) + self.ungraded)

    def caveats(self) -> list[str]:
        lines = []
        if self.ungraded and self.attempted:
            share = f"{self.ungraded} of {self.attempted}"
            lines.append(f"{share} responses could not be graded, and count as the worst score.")
        elif self.ungraded:
            lines.append(f"{self.ungraded} responses could not be graded, and are left out.")
        if self.truncated:
            lines.append(
                f"{self.truncated} of {self.attempted} responses were cut off at the token limit."
            )
        return [*lines, self.note] if self.note else lines

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        intervals = {}
        for name in dict.fromkeys(name for p in self.prompts for name in p.scores):
            column = self._column(name, [p for p in self.prompts if name in p.scores])
            mean = intervals[name] = mean_interval(*column)
            if name in self.shares:
                intervals[name] = Interval(mean.value, max(0, mean.low), min(1, mean.high))
        return intervals

    def metrics(self, prefix: str) -> dict[str, float]:
        return {
            f"{prefix}/{name}{end}": value
            for name, mean in self.intervals.items()
            for end, value in (("", mean.value), ("/low", mean.low), ("/high", mean.high))
        }

    def record(self, texts: int | None = None) -> dict[str, Any]:
        """Returns the result for JSON. Only the first `texts` prompts keep their text."""
        bounds = {name: (interval.low, interval.high) for name, interval in self.intervals.items()}
        return {
            **self.model_dump(exclude={"prompts"}),
            "metrics": {name: interval.value for name, interval in self.intervals.items()},
            "intervals": {k: v if math.isfinite(v[0]) else None for k, v in bounds.items()},
            "prompts": [
                prompt.model_dump(
                    exclude_defaults=True,
                    exclude=None if texts is None or number < texts else {"prompt", "responses"},
                )
                for number, prompt in enumerate(self.prompts)
            ],
        }

    def changes(self, later: "Result") -> Mapping[str, "Change"]:
        """Returns the change in each metric that both results have, over their common prompts.

        An interval allows for the ungraded responses having had any score in the metric's range.
        """
        later_by_id, changes = {p.id: p for p in later.prompts}, {}
        pairs = [(p, later_by_id[p.id]) for p in self.prompts if p.id in later_by_id]
        if not pairs:
            raise InputError("the two evaluations have no prompt in common")
        for name in self.intervals:
            if both := [pair for pair in pairs if all(name in p.scores for p in pair)]:
                old_prompts, new_prompts = zip(*both, strict=True)
                old, new = self._column(name, old_prompts), later._column(name, new_prompts)
                signs = np.sign(np.subtract(new[0], old[0]).round(12)).tolist()
                low, high = self._range(later, name)
                change = paired_change(old, new)
                bounds = [change] + [
                    paired_change(
                        self._column_assuming(name, old_prompts, first),
                        later._column_assuming(name, new_prompts, second),
                    )
                    for first, second in ((high, low), (low, high))
                ]
                by = Interval(change.value, min(b.low for b in bounds), max(b.high for b in bounds))
                before = mean_interval(*old).value
                changes[name] = Change(before, by, len(both), signs.count(1), signs.count(-1))
        return changes

    def worst_change(self, later: "Result", name: str, *, is_cost: bool) -> Interval:
        """Returns the change if all that is unknown went against `later`.

        Its ungraded responses and the prompts that it lacks take the worst score, and this
        result's ungraded responses take the best.
        """
        low, high = self._range(later, name)
        worst, best = (high, low) if is_cost else (low, high)
        old = [p for p in self.prompts if name in p.scores]
        by_id = {p.id: p for p in later.prompts if name in p.scores}
        lacking = {"scores": {name: worst}, "ungraded": 0}
        new = [by_id.get(p.id) or p.model_copy(update=lacking) for p in old]
        known = [p.id in by_id and not (p.ungraded or by_id[p.id].ungraded) for p in old]
        return narrowest_paired_change(
            self._column_assuming(name, old, best), later._column_assuming(name, new, worst), known
        )


@dataclass(frozen=True)
class Change:
    before: float
    by: Interval
    prompts: int
    rose: int
    fell: int

    @property
    def direction(self) -> int:
        """Returns the sign of the change, or 0 if its interval includes 0."""
        return (self.by.low > 0) - (self.by.high < 0)

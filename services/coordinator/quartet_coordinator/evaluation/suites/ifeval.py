"""IFEval (arXiv 2311.07911): the prompts, and the single instructions, that are followed."""

import json
from collections.abc import Callable, Sequence

from quartet.graders import ifeval
from quartet_coordinator.data.rows import Row
from quartet_coordinator.evaluation.suites.base import Benchmark, by_rule
from quartet_coordinator.metrics.results import Scores

Checks = Sequence[Callable[[str], bool]]


def _label(row: Row) -> Checks:
    row.check_label("ifeval")
    return ifeval.instructions(json.loads(row.label_json))


def _score(checks: Checks, response: str) -> Scores:
    weights = dict.fromkeys(("instruction_strict", "instruction_loose"), float(len(checks)))
    return Scores(scores=ifeval.grade(checks, response), weights=weights)


IFEVAL = Benchmark("prompt_strict", by_rule(_score), _label)

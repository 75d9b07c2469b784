"""ROUGE's F1, without stemming, against the row's label or response, or the best of a list."""

from importlib.util import find_spec

from quartet.errors import BadRow
from quartet.graders.rouge import rouge
from quartet_coordinator.data.rows import Row
from quartet_coordinator.evaluation.suites.base import Benchmark, by_rule
from quartet_coordinator.metrics.results import Scores


def _label(row: Row) -> list[str]:
    if find_spec("rouge_score") is None:
        raise BadRow("ROUGE needs Quartet's `rouge` extra")
    key, given = row.field("label_key" if row.has(row.source.label_key) else "response_key")
    texts = given if isinstance(given, list) else [given]
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise BadRow(f"{key!r} must be text, or a list of texts")
    return texts


def _score(texts: list[str], response: str) -> Scores:
    return Scores(scores=rouge(texts, response))


ROUGE = Benchmark("rougeL", by_rule(_score), _label)

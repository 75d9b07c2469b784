"""ROUGE's F1 by rouge-score, without stemming, and on words of any script."""

import functools
import re
from collections.abc import Sequence
from typing import Any

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")


class _Words:
    """Splits ASCII as rouge-score's tokenizer does, but keeps the letters that it would drop."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL", "rouge1", "rouge2"], tokenizer=_Words())


def rouge(references: Sequence[str], response: str) -> dict[str, float]:
    """Returns each ROUGE variant's F1 against the reference that scores best on it."""
    scores = _scorer().score_multi(references, response)
    return {name: float(score.fmeasure) for name, score in scores.items()}

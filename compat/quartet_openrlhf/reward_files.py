"""A `reward_func(queries, prompts, labels)` as a scorer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def number(value: Any) -> float:
    """Returns the float in a number, or in a list, an array or a tensor of one element."""
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0].tolist() if hasattr(value[0], "tolist") else value[0]
    return float(value)


def logged_metrics(result: Mapping[str, Any], reward: float) -> dict[str, float]:
    """Returns the result's `scores`, and those of its `extra_logs` that are numbers."""
    metrics: dict[str, float] = {}
    for name, value in (result.get("extra_logs") or {}).items():
        try:
            metrics[str(name)] = number(value)
        except (TypeError, ValueError):
            continue
    metrics["scores"] = reward if result.get("scores") is None else number(result["scores"])
    return metrics


def as_scorer(function: Callable[..., Any]) -> Callable[..., Any]:
    # A function that was written for Quartet may also be called `reward_func`.
    if "response" in inspect.signature(function).parameters:
        return function

    def score(
        prompt: str, response: str, label: Any, rendered_prompt: str, rendered_response: str
    ) -> dict[str, float]:
        query = rendered_prompt + rendered_response
        result = function([query], [rendered_prompt], ["" if label is None else label])
        result = result if isinstance(result, Mapping) else {"rewards": result}
        reward = number(result["rewards"])
        return logged_metrics(result, reward) | {"reward": reward}

    return score

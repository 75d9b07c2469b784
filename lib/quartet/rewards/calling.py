"""Calling a user's reward function, in whichever process holds it."""

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from quartet.dialects import adapted, dialects
from quartet.rewards.function import (
    BadCall,
    Call,
    Outcome,
    Parameter,
    RewardFunction,
    parameters_of,
)
from quartet.rewards.inputs import Inputs, unpacked
from quartet.rewards.per_sample import PerSample


def _known(function: Callable[..., Any], name: str) -> RewardFunction | None:
    return next(filter(None, (dialect.reward(function, name) for dialect in dialects())), None)


def _decorated(function: Callable[..., Any], name: str) -> RewardFunction | None:
    """Looks inside a `(*args, **kwargs)` wrapper that does not say what it wraps."""
    kinds = [parameter.kind for parameter in parameters_of(function, name).values()]
    is_opaque = kinds == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]
    if not (is_opaque and inspect.isfunction(function)):
        return None
    for inner in inspect.getclosurevars(function).nonlocals.values():
        is_candidate = callable(inner) and inner is not function and not inspect.isbuiltin(inner)
        if is_candidate and not inspect.isclass(inner):
            reward = _decorated(inner, name) or _known(inner, name)
            if not reward and "response" in parameters_of(inner, name):
                reward = PerSample(inner, name)
            if reward:
                reward.function = function
                return reward
    return None


def reward_function(function: Callable[..., Any], name: str) -> RewardFunction:
    """Tells from its parameters how to call the function. Raises InputError if nothing could."""
    reward = _decorated(function, name) or _known(function, name)
    return reward or PerSample(adapted(function, name), name)


def score(
    reward: RewardFunction, samples: Sequence[Inputs]
) -> list[Outcome] | Awaitable[list[Outcome]]:
    """Calls the function once, on `packed` samples. A call fails for all of them or for none."""
    call = reward.call_for(list(map(unpacked, samples)))
    value = reward.function(*call.args, **call.kwargs)

    async def finish() -> list[Outcome]:
        return _checked(call, await value)

    return finish() if inspect.isawaitable(value) else _checked(call, value)


def _checked(call: Call, value: object) -> list[Outcome]:
    for outcome in (outcomes := call.read(value)):
        if not math.isfinite(outcome.get("reward", 0)):
            raise BadCall(f"it returned {outcome['reward']}")
    return outcomes


def cause_of(error: BaseException, describe: Callable[[BaseException], str]) -> str:
    return str(error) if isinstance(error, BadCall) else f"it raised {describe(error)}"

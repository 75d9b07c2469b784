"""A user's state as text for a checkpoint. Reading it back never runs code."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

from quartet.errors import InputError, summary

_PLAIN = (dict, list, tuple, set, Counter, OrderedDict)
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in _PLAIN},
    "Counter": lambda pairs: Counter(dict(pairs)),
    **{
        f"defaultdict of {factory.__name__}": partial(defaultdict, factory)
        for factory in (*_PLAIN, int, float, str, bool)
    },
    "deque": lambda arguments: deque(*arguments),
}


def has_state(holder: object) -> bool:
    """A torch module has these methods too, but its weights are no state to keep."""
    is_module = hasattr(holder, "named_parameters")
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict") and not is_module


def holder_of(function: Any) -> object | None:
    """Returns the object with state behind a callable, its method or a partial of either."""
    while isinstance(function, partial):
        function = function.func
    holder = getattr(function, "__self__", function)
    return holder if has_state(holder) else None


def _tagged(value: Any) -> Any:
    """JSON alone would turn a tuple into a list, and a key such as 3 into text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if getattr(value, "ndim", None) == 0:
        return value.item()
    kind = type(value).__name__
    if isinstance(value, defaultdict):
        kind += f" of {getattr(value.default_factory, '__name__', 'nothing')}"
    if kind not in _CONTAINERS:
        raise TypeError(f"it holds a {kind}; use numbers, text, lists and dicts")
    if isinstance(value, Mapping):
        return {kind: [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    items = list(map(_tagged, value))
    return items if kind == "list" else {kind: [items, value.maxlen] if kind == "deque" else items}


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, items),) = tagged.items()
    return _CONTAINERS[kind](items)


def saved(holders: Mapping[str, Any]) -> dict[str, str]:
    """Each holder is a dict, or has `state_dict` and `load_state_dict`."""
    texts = {}
    for name, holder in holders.items():
        try:
            state = holder.state_dict() if has_state(holder) else dict(holder)
            texts[name] = json.dumps(_tagged(state))
        except Exception as error:
            raise InputError(f"the state of {name} cannot be saved: {summary(error)}") from error
    return texts


def restore(holders: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    """A holder that has no text stays as it is."""
    for name, holder in holders.items():
        if name not in texts:
            continue
        try:
            state = json.loads(texts[name], object_hook=_untagged)
            if has_state(holder) or not isinstance(holder, MutableMapping):
                holder.load_state_dict(state)
            else:
                holder.clear()
                # A Counter's `update` would count.
                for key, value in state.items():
                    holder[key] = value
        except Exception as error:
            raise InputError(f"the state of {name} cannot be restored: {summary(error)}") from error

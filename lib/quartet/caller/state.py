"""A user's state as text for a checkpoint. Reading it back never runs code."""

import json
from collections.abc import Mapping, MutableMapping
from typing import Any

from quartet.errors import InputError, summary

_CONTAINERS = {"tuple": tuple, "set": set, "dict": dict}


def has_state(holder: object) -> bool:
    """A torch module has these methods too, but its weights are no state to keep."""
    is_module = hasattr(holder, "named_parameters")
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict") and not is_module


def _tagged(value: Any) -> Any:
    """JSON alone would turn a tuple into a list, and a key such as 3 into text."""
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, tuple | set):
        return {"set" if isinstance(value, set) else "tuple": list(map(_tagged, value))}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if getattr(value, "ndim", None) == 0:
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}; use numbers, text, lists and dicts")


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, items),) = tagged.items()
    return _CONTAINERS[kind](items)


def saved(holders: Mapping[str, Any]) -> dict[str, str]:
    """Each holder is a dict, or has `state_dict` and `load_state_dict`."""
    texts = {}
    for name, holder in holders.items():
        try:
            texts[name] = json.dumps(_tagged(holder.state_dict() if has_state(holder) else holder))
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
                holder.update(state)
        except Exception as error:
            raise InputError(f"the state of {name} cannot be restored: {summary(error)}") from error

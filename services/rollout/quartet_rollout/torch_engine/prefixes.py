"""The keys, values and recurrent states of conversations that are between two turns."""

from dataclasses import dataclass

from torch import Tensor, nn

from quartet.batch import Ints

# Each layer has keys and values of shape [tokens, heads, head size], or one recurrent state.
States = dict[nn.Module, list[Tensor]]


@dataclass
class _Prefix:
    states: States
    slots: int
    users: int = 0


class PrefixCache:
    """Keeps a prefix until every sequence that left it has continued, or newer ones evict it."""

    def __init__(self, max_slots: int, state_slots: int) -> None:
        """A prefix takes a slot for every token, and `state_slots` for its recurrent states."""
        self._room, self._state_slots = max_slots, state_slots
        self._kept: dict[bytes, _Prefix] = {}

    def put(self, ids: Ints, states: States) -> None:
        key = ids.tobytes()
        if key not in self._kept:
            self._kept[key] = _Prefix(states, len(ids) + self._state_slots)
            self._room -= self._kept[key].slots
        self._kept[key].users += 1
        while self._room < 0:
            self._drop(next(iter(self._kept)))

    def __contains__(self, ids: Ints) -> bool:
        return ids.tobytes() in self._kept

    def take(self, ids: Ints, users: int) -> States:
        prefix = self._kept[key := ids.tobytes()]
        prefix.users -= users
        if prefix.users <= 0:
            self._drop(key)
        return prefix.states

    def clear(self) -> None:
        for key in list(self._kept):
            self._drop(key)

    def _drop(self, key: bytes) -> None:
        self._room += self._kept.pop(key).slots

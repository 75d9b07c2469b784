"""What a user may have meant by a key: a setting of Quartet's, or another system's name for one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from quartet.dialects import dialects

# These words say nothing without their table.
_VAGUE = {"enable", "enabled", "key", "kl", "mode", "name", "path", "target", "type", "url"}
# The least similarity of a misspelt name: in the right table, elsewhere, and to another system's.
_IN_ITS_TABLE, _ELSEWHERE, _FOREIGN = 0.75, 0.88, 0.9


class _Match(NamedTuple):
    """Another system's name that fits a key."""

    fit: tuple[bool, int, int]  # whether the whole dotted key fits, its last parts, its tables
    system: str
    term: str  # the parts of the key that fit
    meaning: str


def leaves(key: str, value: object) -> Iterator[str]:
    """Yields the dotted keys within a table, or the key itself if its value is not one."""
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from leaves(f"{key}.{name}", item)
    else:
        yield key


def hint(key: str, known: Sequence[str]) -> str:
    """Returns advice for a key that is not among the `known` ones."""
    # Hydra's overrides may start with +, and flags with --.
    key = key.lstrip("+-").replace("-", "_").lower()
    name, matches = key.rpartition(".")[2], _matches(key)
    best = [match for match in matches if match.fit == max(other.fit for other in matches)]
    own = _closest(key, known)
    is_misplaced = own and any(other.rpartition(".")[2] == name for other in known)
    if best and (best[0].fit[1] > 1 or not is_misplaced):
        return _sentence(best)
    if own:
        return f"did you mean {own}? {other_meanings(own) if is_misplaced else ''}".rstrip()
    endings = {other.rpartition(".")[2] for dialect in dialects() for other in dialect.settings()}
    close = get_close_matches(name, endings, n=1, cutoff=_FOREIGN)
    return _sentence(_matches(close[0]) if close else []) or "see docs/config.md"


def other_meanings(key: str) -> str:
    """Returns what other systems mean by the name of one of Quartet's keys, if that differs."""
    # A meaning that does not name the key is that of an unrelated setting.
    return _sentence(m for m in _matches(key) if key in m.meaning and key != m.meaning)


def _similarity(first: str, second: str, least: float) -> float:
    ratio = SequenceMatcher(None, first, second).ratio()
    return ratio if ratio >= least else 0


def _closest(key: str, known: Sequence[str]) -> str | None:
    """Returns the known key of which this is a misspelling, or a copy in the wrong table."""
    table, _, name = key.rpartition(".")

    def closeness(other: str) -> tuple[float, bool]:
        other_table, _, other_name = other.rpartition(".")
        nearness = _similarity(table, other_table, _IN_ITS_TABLE)
        if name in _VAGUE and table and not nearness:
            return 0, False
        spelling = _similarity(name, other_name, _IN_ITS_TABLE if nearness else _ELSEWHERE)
        return spelling * (1 + nearness / 4), other_table in ("rollout", "train")

    closest = max(known, key=closeness)
    return closest if closeness(closest)[0] else None


def _match(key: str, system: str, name: str, meaning: str) -> _Match | None:
    """`name` may be a pattern. A dotted one has to fit the whole key."""
    parts, others = key.split("."), name.split(".")
    if len(others) > 1 and fnmatchcase(key, name):
        return _Match((True, len(others), "*" not in name), system, key, meaning)
    if "*" in name and len(others) > 1:
        return None
    pairs = list(zip(reversed(parts), reversed(others), strict=False))
    count = next((at for at, pair in enumerate(pairs) if not fnmatchcase(*pair)), len(pairs))
    if count < (2 if parts[-1] in _VAGUE else 1):
        return None
    tables = [part for part in parts[:-1] if part in others[:-1]]
    return _Match((False, count, len(tables)), system, ".".join([*tables, parts[-1]]), meaning)


def _matches(key: str) -> list[_Match]:
    """Returns the name that fits best of each system that has one."""
    best = []
    for dialect in dialects():
        tried = (_match(key, dialect.name, *row) for row in dialect.settings().items())
        if matches := list(filter(None, tried)):
            best.append(max(matches, key=lambda match: match.fit))
    return best


def _sentence(matches: Iterable[_Match]) -> str:
    systems: dict[str, list[str]] = {}
    for match in matches:
        systems.setdefault(f"{match.term} is {match.meaning}", []).append(f"{match.system}'s")
    return ". ".join(f"{' and '.join(names)} {text}" for text, names in systems.items())

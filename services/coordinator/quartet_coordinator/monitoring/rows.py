"""A step's metrics, as a row of `metrics.jsonl`."""

from collections.abc import Mapping

Row = Mapping[str, float | None]


def with_interval(row: Row, key: str) -> tuple[float | None, float | None, float | None]:
    """Returns a metric's value, and the low and the high end of its 95% interval."""
    return row.get(key), row.get(f"{key}/low"), row.get(f"{key}/high")

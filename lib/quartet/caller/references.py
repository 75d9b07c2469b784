"""How a config names a function or a data set that is an object in the caller's process."""

PREFIX = "python:"


def is_in_caller(reference: str | None) -> bool:
    return bool(reference and reference.startswith(PREFIX))

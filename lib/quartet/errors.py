"""Failures with a known cause. Their messages are shown to the user as they are."""


class QuartetError(Exception):
    """The command exits with status 1."""


class InputError(QuartetError):
    """Bad config, data or request. The command exits with status 2."""


class StateError(QuartetError):
    """The request is sound, but the service is not in the state that it needs."""


class NotLoadedError(QuartetError):
    """The request names something that the service does not hold."""


class ForbiddenError(QuartetError):
    """The request reaches outside what the service was started with."""


class LimitError(QuartetError):
    """The request is larger than the service takes."""


class DamagedError(QuartetError):
    """Stored or received data is not what was written or sent."""


def summary(error: BaseException) -> str:
    """An exception's type and the start of its message, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__

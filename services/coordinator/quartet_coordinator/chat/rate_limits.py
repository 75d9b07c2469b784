"""Backoff for an HTTP service that says it has had too many requests."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from quartet_coordinator.chat.http import Reply

# Limits are usually per minute, so a service that refuses everything for this long will not relent.
PATIENCE_SECONDS = 300
_MOST_TRIES = 64  # This limits one request that is refused while others pass.
_LONGEST_BACKOFF_SECONDS = 30
_SHORTEST_PAUSE_SECONDS = 0.05


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Returns the seconds that `Retry-After` (RFC 9110) or OpenAI's `retry-after-ms` asks for."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
    return None


def is_out_of_credit(reply: Reply) -> bool:
    """OpenAI reports this with the status of a rate limit, but waiting does not help."""
    return reply.status == 429 and b"insufficient_quota" in reply.body


class RateLimit:
    """All requests to one service share one of these."""

    def __init__(self) -> None:
        # These are the times of the first and the last refusal in the present series.
        self._first_refusal = self._last_refusal = -math.inf

    async def send(self, request: Callable[[], Awaitable[Reply]]) -> Reply:
        """Returns the first reply that does not ask to wait, or the last if waiting is futile."""
        for tries in range(1, _MOST_TRIES + 1):
            reply = await request()
            asked = retry_after(reply.headers, time.time()) if reply.status >= 400 else None
            is_refusal = reply.status == 429 or (reply.status >= 500 and asked is not None)
            if not is_refusal or is_out_of_credit(reply):
                self._last_refusal = -math.inf
                break
            now = time.monotonic()
            if now - self._last_refusal > PATIENCE_SECONDS:
                self._first_refusal = now
            self._last_refusal = now
            pause = min(2 ** (tries - 1), _LONGEST_BACKOFF_SECONDS) if asked is None else asked
            # A service that keeps asking for a short wait must not use up the tries in seconds.
            pause = max(pause, min(_SHORTEST_PAUSE_SECONDS * 1.5**tries, _LONGEST_BACKOFF_SECONDS))
            if now + pause - self._first_refusal > PATIENCE_SECONDS:
                break
            # The jitter keeps the requests from all coming back at once.
            await asyncio.sleep(pause * random.uniform(1, 1.1))
        return reply

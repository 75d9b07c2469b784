"""Quartet beside its peers, on the same work. See docs/performance.md."""

import os

# The developer's own `quartet up` would shorten the times, and hide its processes' memory.
os.environ["QUARTET_WARM"] = "off"

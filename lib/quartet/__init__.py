"""What Quartet's services share, and what users import."""

from importlib import import_module
from typing import TYPE_CHECKING

from quartet.environment.episode import Chat, Endpoint, Episode, LimitReached
from quartet.environment.tools import Tool, mcp_tools
from quartet.errors import InputError, QuartetError
from quartet.run import Run

if TYPE_CHECKING:
    from quartet.caller.events import Event
    from quartet.caller.training import train
    from quartet.client.remote import AsyncSession, Session, connect, connect_async
    from quartet.client.samples import Sample

# These need NumPy and gRPC, which every import of this package would otherwise wait for.
_LAZY = dict.fromkeys(["AsyncSession", "Session", "connect", "connect_async"], "client.remote")
_LAZY |= {"Sample": "client.samples", "Event": "caller.events", "train": "caller.training"}

__all__ = [
    "AsyncSession",
    "Chat",
    "Endpoint",
    "Episode",
    "Event",
    "InputError",
    "LimitReached",
    "QuartetError",
    "Run",
    "Sample",
    "Session",
    "Tool",
    "connect",
    "connect_async",
    "mcp_tools",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'quartet' has no attribute {name!r}")
        return getattr(import_module(f"quartet.{_LAZY[name]}"), name)

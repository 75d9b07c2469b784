"""What Quartet's services share, and what users import."""

from quartet.environment.episode import Chat, Endpoint, Episode, LimitReached
from quartet.environment.tools import Tool, mcp_tools
from quartet.notebook import Run, train

__all__ = ["Chat", "Endpoint", "Episode", "LimitReached", "Run", "Tool", "mcp_tools", "train"]

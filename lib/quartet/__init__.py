"""What Quartet's services share, and what an environment imports."""

from quartet.environment.episode import Chat, Endpoint, Episode, LimitReached
from quartet.environment.tools import Tool, mcp_tools

__all__ = ["Chat", "Endpoint", "Episode", "LimitReached", "Tool", "mcp_tools"]

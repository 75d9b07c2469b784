from mcp.server import MCPServer

server = MCPServer("words")


@server.tool()
def shout(text: str) -> str:
    """Write it in capitals."""
    return text.upper()


server.run()

"""Calling a tool of an MCP server, and turning its result into text for the model."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

# Servers refuse a tool's name or its arguments with this JSON-RPC code.
_INVALID_PARAMS = -32602


def _text_of(block: Any) -> str:
    if block.type == "text":
        return str(block.text)
    if block.type == "resource":
        return str(getattr(block.resource, "text", f"[binary resource {block.resource.uri}]"))
    return f"[resource {block.uri}]" if block.type == "resource_link" else f"[{block.type}]"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _repeats(text: str, structured: Any) -> bool:
    """Returns whether the text repeats the structured result. Some servers only summarise it."""
    return bool(text) and all(
        str(leaf) in text
        or any(json.dumps(leaf, ensure_ascii=escaped) in text for escaped in (True, False))
        for leaf in _leaves(structured)
    )


async def call_mcp_tool(client: Any, name: str, arguments: Mapping[str, Any]) -> str:
    """Raises ValueError for what the model should be told, as any tool does."""
    try:
        result = await client.call_tool(name, dict(arguments))
    except Exception as error:
        refusal: Any = getattr(error, "error", None)
        if getattr(refusal, "code", None) != _INVALID_PARAMS:
            raise
        details = f": {json.dumps(refusal.data, ensure_ascii=False)}" if refusal.data else ""
        raise ValueError(refusal.message + details) from error
    blocks, structured = list(map(_text_of, result.content)), result.structured_content
    if structured is not None and not _repeats("\n".join(blocks), structured):
        blocks.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(filter(None, blocks))
    if result.is_error:
        raise ValueError(text)
    return text

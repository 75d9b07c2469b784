"""Tools: typed Python functions, or those of an MCP server."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from quartet.environment.main_thread import call_plain_tool
from quartet.environment.mcp_calls import call_mcp_tool


@dataclass(frozen=True)
class Tool:
    """A ValueError from `call` is the model's fault, and goes back to it as a message."""

    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    call: Callable[[Mapping[str, Any]], Awaitable[object]]

    @property
    def schema(self) -> dict[str, Any]:
        fields = {"name": self.name, "description": self.description}
        return {"type": "function", "function": fields | {"parameters": self.parameters}}

    @staticmethod
    def of(function: "Tool | Callable[..., Any]") -> "Tool":
        if isinstance(function, Tool):
            return function
        # A function that each episode defines anew still has the same signature.
        schema, check = _checker(_Signature(inspect.signature(function, eval_str=True)))

        async def call(arguments: Mapping[str, Any]) -> object:
            if inspect.iscoroutinefunction(function):
                return await function(**check(arguments))
            result = await call_plain_tool(function, check(arguments))
            return await result if inspect.isawaitable(result) else result

        return Tool(function.__name__, inspect.getdoc(function) or "", schema, call)


class _Signature(str):
    """Hashes a signature by its text, since a default value may have no hash."""

    parameters: Mapping[str, inspect.Parameter]

    def __new__(cls, signature: inspect.Signature) -> "_Signature":
        types = [id(parameter.annotation) for parameter in signature.parameters.values()]
        key = super().__new__(cls, f"{signature}{types}")
        key.parameters = signature.parameters
        return key


@lru_cache(maxsize=256)
def _checker(
    signature: _Signature,
) -> tuple[dict[str, Any], Callable[[Mapping[str, Any]], dict[str, Any]]]:
    from pydantic import ConfigDict, Field, ValidationError, create_model

    fields: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        if parameter.annotation is parameter.empty or parameter.kind is parameter.VAR_KEYWORD:
            raise TypeError(f"a tool's parameters need names and type annotations, unlike {name}")
        default = ... if parameter.default is parameter.empty else parameter.default
        # The name is an alias, since it could clash with a pydantic attribute such as `schema`.
        fields[f"field_{len(fields)}"] = parameter.annotation, Field(default, alias=name)
    model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    schema = model.model_json_schema()
    del schema["title"], schema["additionalProperties"]
    for field in schema["properties"].values():
        field.pop("title", None)

    def check(arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            values = dict(model.model_validate(arguments)).values()
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError("; ".join(faults)) from None
        return dict(zip(signature.parameters, values, strict=True))

    return schema, check


async def mcp_tools(client: Any) -> list[Tool]:
    call = partial(call_mcp_tool, client)
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [
        Tool(tool.name, tool.description or "", tool.input_schema, partial(call, tool.name))
        for page in pages
        for tool in page.tools
    ]


async def answer_call(call: Mapping[str, Any], tools: Mapping[str, Tool]) -> dict[str, Any]:
    """Runs a tool call and returns its result as a message. An unreadable call has an `error`."""
    name = call["name"]
    try:
        if call["error"]:
            raise ValueError(call["error"])
        if name not in tools:
            raise ValueError(f"there is no tool {name!r:.80}, only {', '.join(tools)}")
        result = await tools[name].call(call["arguments"])
    except ValueError as error:
        result = f"Error: {error}"
    if not isinstance(result, str):
        result = json.dumps(result, ensure_ascii=False, default=str)
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}

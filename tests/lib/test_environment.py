"""MCP tools, in the forms that the specification allows, and messages to environment workers."""

import json

import pytest

from quartet import mcp_tools
from quartet.environment.tools import answer_call
from quartet.environment.worker import as_lines

mcp, mcp_server = pytest.importorskip("mcp"), pytest.importorskip("mcp.server")

FORECAST = {"city": "Brest", "degrees": 11.5}
RESULTS = {
    "structured": {"content": [], "structured_content": FORECAST},
    "summary": {"content": [{"type": "text", "text": "Done."}], "structured_content": FORECAST},
    "repeated": {
        "content": [{"type": "text", "text": "HI"}],
        "structured_content": {"result": "HI"},
    },
    "mixed": {
        "content": [
            {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "rain"}},
            {"type": "resource_link", "uri": "file:///b.txt", "name": "b"},
            {"type": "image", "data": "", "mime_type": "image/png"},
        ]
    },
}
ERRORS = {"refused": mcp.types.INVALID_PARAMS, "broken": mcp.types.INTERNAL_ERROR}


async def list_tools(context, parameters):
    tools = [
        mcp.types.Tool(name=name, input_schema={"type": "object"}) for name in [*RESULTS, *ERRORS]
    ]
    return mcp.types.ListToolsResult(tools=tools)


async def call_tool(context, parameters):
    if parameters.name in ERRORS:
        raise mcp.MCPError(ERRORS[parameters.name], "Invalid params", "city is missing")
    return mcp.types.CallToolResult(**RESULTS[parameters.name])


async def test_results_and_refusals_reach_the_model():
    async with mcp.Client(
        mcp_server.Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    ) as client:
        tools = {tool.name: tool for tool in await mcp_tools(client)}

        async def result(name):
            call = {"id": "1", "name": name, "arguments": {}, "error": ""}
            return (await answer_call(call, tools))["content"]

        assert json.loads(await result("structured")) == FORECAST
        assert await result("summary") == f"Done.\n{json.dumps(FORECAST)}"
        assert await result("repeated") == "HI"
        assert await result("mixed") == "rain\n[resource file:///b.txt]\n[image]"
        assert await result("refused") == 'Error: Invalid params: "city is missing"'
        # The server's own failure is not the model's, and loses the episode.
        with pytest.raises(mcp.MCPError):
            await result("broken")


def test_episodes_with_large_labels_reach_their_worker_in_several_lines():
    labels = [str(number) * (5 << 20) for number in range(10)]
    lines = list(as_lines(list(map(json.dumps, labels))))
    assert len(lines) == 2
    assert [label for line in lines for label in json.loads(line)] == labels

"""The forms in which models write tool calls, as transformers' response templates."""

from typing import Any


def _form(thought: tuple[str, str] = ("<think>", "</think>"), **calls: Any) -> dict[str, Any]:
    text = {"content": "text", "repeats": True, "join": " "}
    reasoning = {"open": thought[0], "close": thought[1], **text}
    fields = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {"start_anchor": "\0", "fields": fields}


def _named(content: str, **calls: Any) -> dict[str, Any]:
    """Returns a form in which each call opens with the tool's name, and holds its arguments."""
    function = {"name": "{name}", "arguments": "{content}"}
    return _form(content=content, repeats=True, transform={"function": function}, **calls)


def _deepseek(name: str) -> str:
    return rf"<\uff5ctool\u2581{name}\uff5c>"


_NAME = r"(?P<name>[\w.-]+)"
_BEGIN, _SEPARATOR, _END = map(_deepseek, [r"call\u2581begin", "sep", r"call\u2581end"])
_BEGIN_ALL, _END_ALL = map(_deepseek, [r"calls\u2581begin", r"calls\u2581end"])

# Each key names a model family. A model uses the first form that reads its chat template's calls.
CALL_FORMS = {
    "tagged": _form(
        open="<tool_call>",
        close="</tool_call>",
        repeats=True,
        content="json",
        transform={"function": "{content}"},
    ),
    "qwen3.5": _named(
        "xml-inline",
        open_pattern=r"<tool_call>\s*<function=(?P<name>[^>]*)>",
        close="</tool_call>",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>]*)>\n?(?P<value>.*?)\n?</parameter>"},
    ),
    "glm": _named(
        "xml-inline",
        open_pattern=f"<tool_call>{_NAME}",
        close="</tool_call>",
        content_args={
            "tag_pattern": r"<arg_key>(?P<key>[^<]*)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)</arg_value>"
        },
    ),
    "mistral": _form(open="[TOOL_CALLS]", content="json"),
    "magistral": _named(
        "json",
        thought=("[THINK]", "[/THINK]"),
        open_pattern=rf"\[TOOL_CALLS]{_NAME}\[ARGS]",
        close_pattern=r"(?=\[TOOL_CALLS])",
    ),
    "llama": _form(
        open_pattern=r'(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"))',
        content="json",
    ),
    "deepseek": _named(
        "json",
        open_pattern=(
            rf"(?:{_BEGIN_ALL})?{_BEGIN}(?:function{_SEPARATOR})?{_NAME}(?:{_SEPARATOR}|\n```json\n)"
        ),
        close_pattern=rf"(?:\n```)?{_END}\s*(?:{_END_ALL})?",
    ),
    "gpt-oss": _named(
        "json",
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        open_pattern=(
            r"(?:<\|start\|>assistant)?(?:<\|channel\|>commentary)? ?"
            rf"to=functions\.{_NAME}[^{{]{{0,64}}?<\|message\|>"
        ),
    ),
    "gemma": _named(
        "json",
        thought=("<|channel>thought", "<channel|>"),
        open_pattern=rf"<\|tool_call>call:{_NAME}",
        close="<tool_call|>",
        content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
    ),
}

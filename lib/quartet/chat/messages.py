"""One form for messages and tool schemas, read from the forms that data sets and clients have.

The form is OpenAI's, with a call's arguments as an object and reasoning in `reasoning_content`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from quartet.errors import BadRow

Message = Mapping[str, Any]
Messages = Sequence[Message]
Schemas = Sequence[Mapping[str, Any]]

# This marks where an image goes, in a data set that has images.
IMAGE = "<image>"
REASONING = "reasoning_content"
ROLES = ("system", "user", "assistant", "tool")
FIELDS = ("role", "content", REASONING, "tool_calls", "tool_call_id", "weight")

_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "model", "chatgpt", "bard", "bing", "bot", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
    "developer": "system",
}
# The text of such a turn is a call, as JSON.
_CALL_ROLES = ("function_call", "tool_call")
_REASONING_FIELDS = (REASONING, "thinking", "reasoning")
_WEIGHT_FIELDS = ("weight", "loss_weight", "loss", "train", "training")
# Gemini's and LangChain's calls have `args`, and Anthropic's `input`.
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url")


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Messages = ()
    tools: Schemas = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    # For a vision-language model, this divides each message's text where its images go.
    in_parts: Callable[[Messages], Messages] | None = None

    def of(self, messages: Messages) -> Self:
        return replace(self, messages=messages)

    def plus(self, *messages: Message) -> Self:
        return self.of([*self.messages, *messages])


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def is_begun(messages: Messages) -> bool:
    """Returns whether the messages end with a partial answer, which the next answer continues."""
    return (
        bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    )


def with_answer(messages: Messages, answer: Message) -> Messages:
    if not (is_begun(messages) and answer["role"] == "assistant"):
        return [*messages, answer]
    *earlier, begun = messages
    return [*earlier, {**begun, **answer, "content": begun["content"] + answer["content"]}]


def from_json(value: Any, name: str) -> Any:
    """Parses a value if it is text, since many data sets hold nested values as JSON."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value) if value.strip() else None
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{name} is text, but not JSON ({error})") from None
    return value


def _as_list(value: Any, name: str) -> list[Any]:
    value = from_json(value, name)
    return value if isinstance(value, list) else [] if value is None else [value]


def read_tools(value: Any, key: str) -> Schemas:
    """Returns each tool as `{"type": "function", "function": ...}`, which ShareGPT leaves out."""
    tools = []
    for number, given in enumerate(_as_list(value, repr(key)), 1):
        tool = from_json(given, f"tool {number} of {key!r}")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"tool {number} of {key!r} must be a JSON schema with a 'name'")
        if "function" not in tool:
            fields = {"parameters" if k == "input_schema" else k: v for k, v in tool.items()}
            fields.pop("type", None)
            tool = {"type": "function", "function": fields}
        tools.append(tool)
    return tools


def _read_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for given in _as_list(value, "its call"):
        given = from_json(given, "its call")
        function = given.get("function", given) if isinstance(given, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow("a call needs a 'name'")
        arguments = next((function[key] for key in _ARGUMENT_FIELDS if key in function), None)
        others = function.keys() - {"name", "id", "type", "index", *_ARGUMENT_FIELDS}
        if arguments is None and others:
            raise BadRow(f"its call has {min(others)!r:.40}, but no 'arguments'")
        arguments = from_json(arguments, "its call's 'arguments'")
        if not isinstance(arguments := {} if arguments is None else arguments, dict):
            raise BadRow("its call's 'arguments' must be a JSON object")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(({"id": str(given["id"])} if given.get("id") else {}) | call)
    return calls


def _read_parts(parts: list[Any], has_images: bool) -> tuple[str, str, list[dict[str, Any]]]:
    """Returns the text, the reasoning and the tool calls in a list of typed content parts."""
    text, reasoning, calls = "", "", []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        values = [part[key] for key in ("text", "thinking", "value") if kind and key in part]
        value = values[0] if values and isinstance(values[0], str) else None
        if kind in _IMAGE_PARTS:
            if not has_images:
                raise BadRow("it has an image; name the field that holds it in data.images_key")
            text += IMAGE
        elif kind in _TEXT_PARTS and value is not None:
            text += value
        elif kind in _REASONING_FIELDS and value is not None:
            reasoning += value
        elif kind in ("tool_call", "tool_use"):
            calls += _read_calls(value or part)
        else:
            raise BadRow(f"its 'content' has a part of type {kind!r:.40} that holds no text")
    return text, reasoning, calls


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_IMAGE_PARTS)
        for part in content or [None]
    )


def _read_message(given: Any, has_images: bool) -> dict[str, Any]:
    fields = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if "from" in fields and "role" not in fields:
        fields |= {"role": fields.pop("from"), "content": fields.pop("value", None)}
    if not isinstance(role := fields.pop("role", None), str):
        raise BadRow("it needs a 'role' and a 'content', as text")
    role, content = role.strip().lower(), fields.pop("content", None)
    calls = _read_calls(fields.pop("tool_calls", None))
    calls += _read_calls(fields.pop("function_call", None))
    if role in _CALL_ROLES:
        role, content, calls = "assistant", None, calls + _read_calls(content)
        if not calls:
            raise BadRow("its role is that of a call, but it holds none")
    role = _ROLES.get(role, role)

    thoughts = [fields.pop(name, "") for name in _REASONING_FIELDS]
    if role == "tool" and not (isinstance(content, str | None) or _is_parts(content)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, int | float):
        content = json.dumps(content)
    elif isinstance(content, list):
        content, thought, more = _read_parts(content, has_images)
        thoughts, calls = [*thoughts, thought], calls + more
    if not all(isinstance(thought, str) for thought in thoughts):
        raise BadRow("its reasoning must be text")
    if len(reasoning := {thought for thought in thoughts if thought.strip()}) > 1:
        raise BadRow(f"its {' and '.join(map(repr, _REASONING_FIELDS))} differ; keep one")
    if not isinstance(content := "" if content is None and (calls or reasoning) else content, str):
        raise BadRow("it needs a 'role' and a 'content', as text")

    weights = [fields.pop(name) for name in _WEIGHT_FIELDS if name in fields]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRow(f"its weight must be 0 or 1, not {weights[0]!r:.40}")
    if role != "assistant" and (calls or reasoning or any(weights)):
        has = "tool calls" if calls else "reasoning" if reasoning else "a weight of 1"
        raise BadRow(f"it has {has}, but its role is {role!r:.40} and not the assistant's")
    message = {"role": role, "content": content, **fields}
    message |= {REASONING: reasoning.pop()} if reasoning else {}
    message |= {"tool_calls": calls} if calls else {}
    return message | ({"weight": 0} if role == "assistant" and not all(weights) else {})


def _role_given(given: Mapping[str, Any]) -> str:
    return str(given.get("role") or given["from"]).strip().lower()


def read_messages(value: Sequence[Any], key: str, *, has_images: bool = False) -> Messages:
    messages: list[dict[str, Any]] = []
    for number, given in enumerate(value, 1):
        try:
            message = _read_message(given, has_images)
        except BadRow as error:
            raise BadRow(f"message {number} of {key!r}: {error}") from None
        last = messages[-1] if messages and messages[-1]["role"] == message["role"] else None
        # Some formats give a turn's text and each of its calls a message of their own.
        is_only_calls = message.keys() - {"weight"} == {"role", "content", "tool_calls"}
        is_only_calls &= not message["content"]
        if last and is_only_calls and last.get("weight") == message.get("weight"):
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        elif last and _role_given(given) == "developer":
            last["content"] += f"\n\n{message['content']}"
        else:
            messages.append(message)
    return messages


def with_linked_results(messages: Messages) -> Messages:
    """Gives each call an id, and each result its call's id and name, for templates to look up."""
    linked: list[Message] = []
    waiting: list[Any] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [{"id": call_id(number, at), **call} for at, call in enumerate(calls)]
            message = {**message, "tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            waiting.remove(call := (by_id or by_name or waiting)[0])
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        linked.append(message)
    return linked


def call_id(turn: int, number: int) -> str:
    """Returns an id of nine letters and digits, which Mistral's templates insist on."""
    return f"c{turn % 10**5:05}{number % 1000:03}"


def with_whole_numbers(messages: Messages, tools: Schemas) -> Messages:
    """Restores the arguments that a tool's schema calls integers. Parquet may store 2 as 2.0."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def typed(value: Any, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return value
        if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
            return {key: typed(item, properties.get(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [typed(item, schema.get("items")) for item in value]
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and schema.get("type") == "integer" else value

    def typed_arguments(call: Mapping[str, Any]) -> Any:
        return typed(call["arguments"], parameters.get(call["name"]))

    return [with_arguments(message, typed_arguments) for message in messages]


def with_arguments(message: Message, arguments: Callable[[Mapping[str, Any]], Any]) -> Message:
    """Replaces each call's arguments by `arguments(call)`, given the call's name and arguments."""
    calls = [
        {**call, "function": {**call["function"], "arguments": arguments(call["function"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message

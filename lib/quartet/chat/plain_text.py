"""Tools, calls and reasoning as plain text, for readers that have no form of their own for them."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from quartet.chat.messages import REASONING, Message, Messages, Schemas

CALL_TAG = "<tool_call>"
TAGS = {CALL_TAG, "</tool_call>", "<tool_response>", "</tool_response>"}


def _json(function: Mapping[str, Any]) -> str:
    return json.dumps(function, ensure_ascii=False, default=str)


def with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    text = "".join(f"{CALL_TAG}{_json(call['function'])}</tool_call>" for call in calls)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message["content"] + text}


def with_results_as_user_turns(messages: Messages) -> Messages:
    turns: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            texts = (f"<tool_response>{result['content']}</tool_response>" for result in run)
            turns.append({"role": "user", "content": "\n".join(texts)})
        else:
            turns += run
    return turns


def with_schemas_as_text(messages: Messages, tools: Schemas, *, explain_calls: bool) -> Messages:
    """Writes the tools' schemas at the start of the first message."""
    text = "You can call these tools:\n" + "".join(f"{_json(t['function'])}\n" for t in tools)
    if explain_calls:
        text += f'To call one, write {CALL_TAG}{{"name": ..., "arguments": {{...}}}}</tool_call>\n'
    first, *rest = messages
    return [{**first, "content": f"{text}\n{first['content']}"}, *rest]


def with_reasoning_as_text(message: Message) -> Message:
    if REASONING not in message:
        return message
    rest = {key: value for key, value in message.items() if key != REASONING}
    return rest | {"content": f"<think>\n{message[REASONING]}\n</think>\n\n{message['content']}"}


def as_text(message: Message) -> str:
    return str(with_calls_as_text(with_reasoning_as_text(message))["content"])

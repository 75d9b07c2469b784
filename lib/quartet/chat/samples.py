"""A conversation and its response as a scorer's `Sample`, and back."""

import json
from typing import Any

from quartet.chat.messages import Conversation, Message, Messages
from quartet.chat.plain_text import as_text
from quartet.v1 import reward_pb2 as pb


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if value else ""


def chat_message(message: Message) -> pb.ChatMessage:
    others = {k: v for k, v in message.items() if k not in ("role", "content", "weight")}
    return pb.ChatMessage(
        role=message["role"], content=message["content"], fields_json=_json(others)
    )


def message_of(given: pb.ChatMessage) -> Message:
    others = json.loads(given.fields_json) if given.fields_json else {}
    return {"role": given.role, "content": given.content, **others}


def sample_of(before: Conversation, response: str | Message, **fields: Any) -> pb.Sample:
    """Builds the sample for a response to a conversation. `fields` sets its other fields."""
    whole = None if isinstance(response, str) else chat_message(response)
    return pb.Sample(
        messages=list(map(chat_message, before.messages)),
        tools_json=_json(list(before.tools)),
        chat_template_kwargs_json=_json(dict(before.variables)),
        response=response if isinstance(response, str) else as_text(response),
        response_message=whole if whole and whole.fields_json else None,
        **fields,
    )


def messages_of(sample: pb.Sample) -> Messages:
    """Returns the turns before the response. A plain prompt is a single user turn."""
    return list(map(message_of, sample.messages)) or [{"role": "user", "content": sample.prompt}]


def conversation_of(sample: pb.Sample) -> Conversation:
    tools, variables = sample.tools_json or "[]", sample.chat_template_kwargs_json or "{}"
    return Conversation(messages_of(sample), json.loads(tools), json.loads(variables))


def response_of(sample: pb.Sample) -> Message:
    if sample.HasField("response_message"):
        return message_of(sample.response_message)
    return {"role": "assistant", "content": sample.response}

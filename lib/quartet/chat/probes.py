"""Stand-in messages, by which to find out what a template writes, and where."""

import secrets
from collections.abc import Iterator

from quartet.chat.messages import Conversation, Message, call_id, with_arguments

_NONCE = secrets.token_hex(8)


def placeholder(name: object) -> str:
    """A word that no data holds."""
    return f"p{_NONCE}{name}x"


QUESTION, ANSWER, THOUGHT, ARGUMENT, RESULT, DESCRIPTION = map(placeholder, "qatgrd")
ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
RETURNING: Message = {
    "role": "tool",
    "name": "probe",
    "tool_call_id": call_id(0, 0),
    "content": RESULT,
}
_TEXT = {"type": "string", "description": "Any text."}
TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": DESCRIPTION,
        "parameters": {"type": "object", "properties": {"text": _TEXT}, "required": ["text"]},
    },
}


def calling(result: Message = RETURNING, text: str = ARGUMENT) -> Message:
    """An answer that the tool's `result` can follow."""
    function = {"name": result.get("name") or "tool", "arguments": {"text": text}}
    call = {"id": result.get("tool_call_id", ""), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def shape_of(conversation: Conversation) -> tuple[object, ...]:
    """Conversations of one shape have the same parts shown."""
    turns = [
        (own["role"], bool(own["content"].strip()), len(own.get("tool_calls", ())))
        for own in conversation.messages
    ]
    return *turns, bool(conversation.tools), repr(conversation.variables)


def skeleton(conversation: Conversation) -> Conversation:
    """With a placeholder of its own for each text and each call's arguments."""

    def hollowed(number: int, message: Message) -> Message:
        counter = iter(range(len(message.get("tool_calls", ()))))
        message = with_arguments(
            message, lambda _: {"text": placeholder(f"{number}c{next(counter)}")}
        )
        return {**message, "content": placeholder(number) * bool(message["content"].strip())}

    return conversation.of([hollowed(*own) for own in enumerate(conversation.messages)])


def parts_of(message: Message, *, text_beside_calls: bool) -> Iterator[tuple[str, str]]:
    """Of a skeleton's message, each placeholder, and the name of what it stands for."""
    calls = message.get("tool_calls", ())
    if message["content"] and not calls:
        yield message["content"], f"a message of the role {message['role']!r:.40}"
    elif message["content"] and text_beside_calls:
        yield message["content"], "the text beside a tool call"
    for number, call in enumerate(calls):
        name = "a turn's further tool calls" if number else "a tool call"
        yield call["function"]["arguments"]["text"], name

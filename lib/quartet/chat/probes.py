"""Stand-in messages, by which to find out what a template writes, and where."""

import secrets
from collections.abc import Iterator

from quartet.chat.messages import Conversation, Message, call_id, with_arguments

_NONCE = secrets.token_hex(8)


def placeholder(name: object) -> str:
    """Returns a word that occurs in no data."""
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
    """Returns an assistant's tool call that `result` can answer."""
    function = {"name": result.get("name") or "tool", "arguments": {"text": text}}
    call = {"id": result.get("tool_call_id", ""), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def shape_of(conversation: Conversation) -> tuple[object, ...]:
    """Returns a key that is equal for conversations of which a template shows the same parts."""
    turns = [
        (turn["role"], bool(turn["content"].strip()), len(turn.get("tool_calls", ())))
        for turn in conversation.messages
    ]
    return *turns, bool(conversation.tools), repr(conversation.variables)


def skeleton(conversation: Conversation) -> Conversation:
    """Replaces each text and each call's arguments by a distinct placeholder."""

    def with_placeholders(number: int, message: Message) -> Message:
        counter = iter(range(len(message.get("tool_calls", ()))))
        message = with_arguments(
            message, lambda _: {"text": placeholder(f"{number}c{next(counter)}")}
        )
        return {**message, "content": placeholder(number) if message["content"].strip() else ""}

    return conversation.of([with_placeholders(*turn) for turn in enumerate(conversation.messages)])


def parts_of(message: Message, *, text_beside_calls: bool) -> Iterator[tuple[str, str]]:
    """Yields each placeholder in a skeleton's message, with a name for what it replaces."""
    calls = message.get("tool_calls", ())
    if message["content"] and not calls:
        yield message["content"], f"a message of the role {message['role']!r:.40}"
    elif message["content"] and text_beside_calls:
        yield message["content"], "the text beside a tool call"
    for number, call in enumerate(calls):
        name = "a turn's further tool calls" if number else "a tool call"
        yield call["function"]["arguments"]["text"], name

"""The fields beside a row's messages that its conversation takes: system, tools and variables."""

from collections.abc import Iterator

from quartet.chat.messages import (
    FIELDS,
    Conversation,
    Messages,
    from_json,
    read_tools,
    with_linked_results,
    with_whole_numbers,
)
from quartet.chat.template import ChatTemplate
from quartet.errors import BadRow
from quartet_coordinator.data.rows import EMPTY, Content, Row

VARIABLES = "chat_template_kwargs"


def _key_if_given(row: Row, setting: str) -> str:
    """Returns the field's name, or "" if the field is empty or is already part of the prompt."""
    key = row.key(setting)
    is_given = key and row.peek(key) not in EMPTY
    return key if is_given and key.casefold() not in row.source.prompt_fields else ""


def context_fields(row: Row) -> list[str]:
    """Returns the names of the row's fields that only a chat template can render."""
    keys = [_key_if_given(row, setting) for setting in ("system_key", "tools_key")]
    return list(filter(None, [*keys, VARIABLES if row.peek(VARIABLES) else ""]))


def context_of(row: Row) -> Conversation:
    """Returns a conversation with only the row's system message, tools and template variables."""
    system_key, tools_key = (_key_if_given(row, setting) for setting in ("system_key", "tools_key"))
    system = row.get(system_key) if system_key else ""
    if not isinstance(system, str):
        raise BadRow(f'{system_key!r} must be text; to leave it unread, set data.system_key = ""')
    try:
        tools = read_tools(row.get(tools_key), tools_key) if tools_key else ()
    except BadRow as error:
        raise BadRow(f'{error}; to leave it unread, set data.tools_key = ""') from None
    variables = from_json(row.get(VARIABLES), repr(VARIABLES)) or {}
    if not isinstance(variables, dict):
        raise BadRow(f"{VARIABLES!r} must be an object")
    messages = [{"role": "system", "content": system}] if system.strip() else []
    return Conversation(messages, tools, {k: v for k, v in variables.items() if v is not None})


def as_turns(content: Content, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def within(context: Conversation, content: Content, default_system: str | None) -> Conversation:
    """Returns the whole conversation, with `default_system` if it has no system message."""
    messages, system, tools = list(as_turns(content, "user")), context.messages, context.tools
    if not (messages and messages[0]["role"] == "system"):
        messages[:0] = system or (as_turns(default_system, "system") if default_system else [])
    elif system and system[0]["content"].strip() != messages[0]["content"].strip():
        raise BadRow(
            "it has a system field and a system message, which differ; drop one, or set "
            'data.system_key = ""'
        )
    typed = with_whole_numbers(messages, tools) if tools else messages
    return context.of(with_linked_results(typed))


def scored_conversation(row: Row, prompt: Content) -> Conversation:
    """Returns what a scorer gets, which is empty for a plain prompt with no context fields."""
    if isinstance(prompt, str) and not context_fields(row):
        return Conversation()
    return within(context_of(row), prompt, None)


def unread_parts(conversation: Conversation, template: ChatTemplate) -> Iterator[str]:
    """Yields the variables and message fields that the template never reads."""
    unread = (name for name in conversation.variables if not template.reads(name))
    yield from (f"{VARIABLES}.{name}" for name in unread)
    for message in conversation.messages:
        for name in message.keys() - FIELDS:
            is_a_tools_name = (name, message["role"]) == ("name", "tool")
            if message[name] not in EMPTY and not (is_a_tools_name or template.reads_field(name)):
                yield f"a message's {name}"

"""Finding the prompt and the responses in a row, whichever way it holds them."""

import itertools
import re

from quartet.chat.messages import REASONING, Messages, is_begun, read_messages
from quartet.errors import BadRow
from quartet_coordinator.data.context import as_turns
from quartet_coordinator.data.rows import Content, Row, Skip
from quartet_coordinator.data.tokens import Encoder

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def _common_length(one: Content, other: Content) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def split_transcripts(one: Content, other: Content) -> tuple[Content, Content, Content]:
    """Returns the common start of two transcripts, up to a turn or a word, and each one's rest."""
    common = _common_length(one, other)
    if isinstance(one, str):
        turn, header, _ = one[:common].rpartition("\n\nAssistant:")
        common = len(turn + header) if header else max(0, one.rfind(" ", 0, common))
    else:
        # A response would otherwise be taken to continue the answer before it.
        sides = one, as_turns(other, "assistant")
        while is_begun(one[:common]) and any(
            turn["role"] == "assistant" for side in sides for turn in side[common : common + 1]
        ):
            common -= 1
    return one[:common], one[common:], other[common:]


def _split_templated(one: str, other: str, encoder: Encoder) -> tuple[str, str, str]:
    """Splits two templated texts at the start of the last answer within their common prefix."""
    starts = encoder.templated.answer_starts(one[: _common_length(one, other)])
    if not starts:
        raise BadRow("its two texts are templated, and differ before their first answer")
    return one[: starts[-1]], one[starts[-1] :], other[starts[-1] :]


def as_conversation(transcript: Content, key: str) -> Messages:
    """Returns messages as they are, and parses text with `Human:` and `Assistant:` turns."""
    if not isinstance(transcript, str):
        return transcript
    before, *parts = _SPEAKER.split(transcript)
    if before or not parts:
        raise BadRow(
            f"{key!r} is text, not a conversation; give a prompt, or set data.chat = false"
        )
    turns = zip(parts[::2], parts[1::2], strict=True)
    return read_messages([{"role": role, "content": text} for role, text in turns], key)


def at_last_answer(conversation: Content) -> tuple[Messages, Messages]:
    messages = as_conversation(conversation, "the conversation")
    end = len(messages) - (messages[-1]["role"] == "assistant")
    return messages[:end], messages[end:]


def is_transcript(response: Content, row: Row) -> bool:
    """Returns whether a response is a whole conversation, and not just what follows the prompt."""
    if isinstance(response, str) or response[0]["role"] == "assistant":
        return False
    if response[0]["role"] == "tool":
        return not (row.has_prompt or row.holds("messages_key"))
    if not isinstance(row.peek(row.source.prompt_key), list) or row.source.prompt_template:
        return True
    prompt = as_turns(row.prompt(), "user")
    return response[0] in prompt or prompt[-1]["role"] == "user"


def may_lack(row: Row, setting: str) -> bool:
    """Returns whether the field is absent and not configured, so that another may stand in."""
    return not (row.source.is_set(setting) or row.holds(setting))


def _before_first_answer(messages: Messages) -> Messages:
    return list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))


def check_answer(response: Content) -> None:
    turns = as_turns(response, "assistant")
    has_more = any("tool_calls" in turn or REASONING in turn for turn in turns)
    if not (has_more or (turns and turns[-1]["content"].strip())):
        raise Skip("an empty response")


def _prompt_of(row: Row, encoder: Encoder) -> Content:
    """Returns the row's prompt or, if it has none, its conversation up to any last answer."""
    if row.has_prompt or not row.holds("messages_key"):
        return encoder.fitted_prompt(row)
    encoder.check_prompt(prompt := at_last_answer(row.content("messages_key"))[0])
    return prompt


def exchange_of(row: Row, encoder: Encoder) -> tuple[Content, Content]:
    """Returns a prompt and its response, or an empty prompt and a whole conversation."""
    if may_lack(row, "response_key"):
        key = "messages_key" if not may_lack(row, "messages_key") else "prompt_key"
        whole = row.peek(row.key(key))
        if key == "messages_key" or (isinstance(whole, list) and whole):
            turns = as_conversation(row.content(key), row.key(key))
            if key == "messages_key" or turns[-1]["role"] == "assistant":
                encoder.check_prompt(_before_first_answer(turns))
                return [], turns
    response = row.content("response_key")
    if is_transcript(response, row):
        return [], response
    return _prompt_of(row, encoder), response


def last_exchange_of(row: Row, encoder: Encoder) -> tuple[Content, Content]:
    """Returns a prompt and its response, and splits a whole conversation before its last answer."""
    prompt, response = exchange_of(row, encoder)
    return (prompt, response) if prompt else at_last_answer(response)


def identifying_prompt(prompt: Content, response: Content) -> object:
    """Returns the prompt, or for a whole conversation all that comes before its first answer."""
    return prompt if prompt or isinstance(response, str) else _before_first_answer(response)


def pair_of(row: Row, encoder: Encoder) -> tuple[Content, Content, Content]:
    """Returns the prompt, the better response and the worse response."""
    source = row.source
    better, worse = row.content("chosen_key"), row.content("rejected_key")
    if source.choice_key:
        choice = str(row.field("choice_key")[1]).strip().casefold().removesuffix(".0")
        first, second = (str(value).casefold() for value in source.choices)
        if choice not in (first, second):
            raise Skip(f"a tie, or at least neither {first} nor {second} as its choice")
        better, worse = (better, worse) if choice == first else (worse, better)
    if better == worse:
        raise Skip("two equal responses")
    is_whole = is_transcript(better, row) or encoder.is_templated(better)
    in_messages = bool(source.prompt_key) and encoder.chat and row.holds("messages_key")
    if (row.has_prompt or in_messages) and not is_whole:
        return _prompt_of(row, encoder), better, worse
    if source.prompt_key and source.is_set("prompt_key") and not row.has_prompt:
        row.field("prompt_key")
    parts: tuple[Content, Content, Content]
    if encoder.is_templated(better) and encoder.is_templated(worse):
        parts = _split_templated(str(better), str(worse), encoder)
    elif encoder.chat or (encoder.is_bidirectional and not isinstance(better, str)):
        better = as_conversation(better, row.key("chosen_key"))
        parts = split_transcripts(better, as_conversation(worse, row.key("rejected_key")))
    else:
        parts = split_transcripts(*encoder.check_plain(better, worse))
    encoder.check_prompt(parts[0])
    return parts

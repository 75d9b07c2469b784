"""Parsing of an answer's tool calls, by transformers' response templates."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing.response_parser import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from quartet.chat.messages import Message, Schemas, call_id
from quartet.errors import InputError, summary
from quartet_coordinator.chat.call_forms import CALL_FORMS

_MOST_CALLS = 64


@dataclass(frozen=True)
class Call:
    id: str
    name: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    error: str = ""  # This says why the call could not be read.


def call_of(identity: str, given: Any) -> Call:
    function = given.get("function", given) if isinstance(given, dict) else None
    if isinstance(function, dict) and isinstance(name := function.get("name"), str):
        arguments = function.get("arguments", function.get("parameters", {}))
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            return Call(identity, name, error=f"the arguments are not JSON ({error})")
        if isinstance(arguments, dict):
            return Call(identity, name, arguments)
    return Call(identity, error='a call needs a "name", and its "arguments" as an object')


def assistant_message(text: str, calls: list[Call]) -> Message:
    made = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
        if not c.error
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})


class CallReader:
    def __init__(self, sample: str, builtin: Mapping[str, Any] | None, file: str | None) -> None:
        """`sample` is a call of `probe` as the chat template writes it, or empty if it writes none.
        `builtin` is the tokenizer's response template, and `file` holds the user's.
        """
        try:
            given = json.loads(Path(file).read_bytes()) if file else builtin
            form = load_response_template(dict(given or CALL_FORMS["tagged"]))
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"cannot use the response template: {summary(error)}") from error
        self._form, self._is_guessed, self._needs_end_tag = form, not given, False
        self.can_read = bool(given)
        if given:
            return
        for name, known in CALL_FORMS.items():
            self._form, self._needs_end_tag = load_response_template(known), name == "qwen3.5"
            calls = [(call.name, call.arguments) for call in self.read(sample, "", [], 0)[1]]
            if calls == [("probe", {"text": "x"})]:
                self.can_read = True
                return
        self._form, self._needs_end_tag = form, False

    def read(self, text: str, before: str, tools: Schemas, turn: int) -> tuple[str, list[Call]]:
        """Returns the other text and the calls. If any call is malformed, the text stays whole."""
        identities = (call_id(turn, number) for number in range(_MOST_CALLS))
        try:
            prefix = "" if self._is_guessed else before
            parsed = parse_response(text, self._form, prefix=prefix, tools=list(map(dict, tools)))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = summary(error.__cause__ or error).partition(": ")[2]
            return text, [Call(next(identities), error=f"the call cannot be read ({cause:.200})")]
        given = parsed.get("tool_calls") or []
        given = given if isinstance(given, list) else [given]
        if len(given) > _MOST_CALLS:
            return text, [Call(next(identities), error=f"make at most {_MOST_CALLS} calls at once")]
        # The parser would leave out the arguments that such a call never finished.
        if given and self._needs_end_tag and text.rfind("<function=") > text.rfind("</function>"):
            return text, [Call(next(identities), error="the call ends before its </function>")]
        calls = list(map(call_of, identities, given))
        clean = calls and not any(call.error for call in calls)
        return str(parsed.get("content", "")).strip() if clean else text, calls

"""A chat's token ids, which only ever grow: its opening, and what lies between two answers."""

import contextlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from quartet_coordinator.data.rows import BadRow
from quartet_coordinator.data.tokens import Encoder, continuation

Message = Mapping[str, Any]
Schemas = Sequence[Mapping[str, Any]]

# Stands for an answer, whose real ids are never rendered again.
_ANSWER = f"answer{secrets.token_hex(8)}"
_SOME_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _ANSWER,
        "parameters": {"type": "object", "properties": {}},
    },
}


def _spelled_out(messages: Sequence[Message], tools: Schemas) -> list[Message]:
    """For a template that knows no tools: their schemas, calls and results as plain turns."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        calls = (json.dumps(call["function"]) for call in message.get("tool_calls", ()))
        text = message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        if message["role"] != "tool":
            turns.append({"role": message["role"], "content": text})
        elif before.get("role") == "tool":
            turns[-1]["content"] += f"\n<tool_response>{text}</tool_response>"
        else:
            turns.append({"role": "user", "content": f"<tool_response>{text}</tool_response>"})
    if tools:
        turns[0]["content"] = (
            "You can call these tools:\n"
            + "".join(json.dumps(tool["function"]) + "\n" for tool in tools)
            + 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>\n\n'
            + turns[0]["content"]
        )
    return list(turns)


class Template:
    """A control token that a message spells out stays text."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, tokenizer = encoder, encoder.tokenizer
        self.source = str(tokenizer.get_chat_template(tools=[_SOME_TOOL])) if encoder.chat else ""
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in self.source)
        ]
        longest_first = map(re.escape, sorted(controls, key=len, reverse=True))
        self._mark = partial(
            mark_control_tokens, control_tokens_re=re.compile("|".join(longest_first) or "(?!)")
        )
        # A group's openings are alike, and so are many bridges.
        self._ids = lru_cache(64)(self._encode)
        try:
            question = [{"role": "user", "content": "?"}]
            shown = encoder.render(question, to_answer=True, tools=[_SOME_TOOL])
            self.knows_tools = encoder.chat and _ANSWER in shown
        except BadRow:
            self.knows_tools = False

    def _encode(self, text: str) -> list[int]:
        ids = encode_marked_chat(self._encoder.tokenizer, text)
        if ids and max(ids) >= self._encoder.vocab_size:
            raise BadRow("it has a token that the tokenizer knows, but the model lacks")
        return ids

    def _render(self, messages: Sequence[Message], tools: Schemas) -> str:
        messages, tools = self._mark(self._encoder.conversation(messages)), self._mark(tools)
        if not self.knows_tools:
            messages, tools = _spelled_out(messages, tools), ()
        if not self._encoder.chat:
            return "".join(message["content"] for message in messages)
        return self._encoder.render(messages, to_answer=True, tools=tools)

    def opening(self, messages: Sequence[Message], tools: Schemas = ()) -> list[int]:
        start = [] if self._encoder.chat else self._encoder.opening
        return start + self._ids(self._render(messages, tools))

    def bridge(
        self, history: Sequence[Message], new: Sequence[Message], tools: Schemas, last_id: int
    ) -> list[int]:
        """From the end of the answer that ends `history`, whose last token is `last_id`, to the
        start of the next. What the template would change before that is left as it was.
        """
        stops = self._encoder.stop_texts
        ids = continuation(self._ids, _ANSWER, self._after_answer(history, new, tools))
        if last_id in stops:
            for place, own in enumerate(ids):
                if own in stops or own == self._closer:
                    # The model has ended its turn itself.
                    return ids[place + 1 :]
                if self._encoder.decode([own]).strip():
                    break
        return list(ids)

    @cached_property
    def _closer(self) -> int | None:
        """The control token that ends a user's turn, and so perhaps any but the last."""
        after = self._render([{"role": "user", "content": _ANSWER}], ()).rpartition(_ANSWER)[2]
        added = self._encoder.tokenizer.added_tokens_decoder
        return next((own for own in self._ids(after)[:1] if own in added), None)

    def _after_answer(
        self, history: Sequence[Message], new: Sequence[Message], tools: Schemas
    ) -> str:
        # A template may take a result only after a call, and only one call at a time.
        earlier = [
            _calling(after, "") if after["role"] == "tool" != own["role"] else own
            for own, after in itertools.pairwise(history)
        ]
        if self.knows_tools and new[0]["role"] == "tool":
            with contextlib.suppress(BadRow):
                text = self._render([*earlier, _calling(new[0], _ANSWER), *new], tools)
                _, found, after = text.rpartition(_ANSWER)
                stops = self._encoder.stop_texts.values()
                if found and (ends := [after.index(own) for own in stops if own in after]):
                    return after[min(ends) :]
        text = self._render([*earlier, {"role": "assistant", "content": _ANSWER}, *new], tools)
        if _ANSWER not in text:
            raise BadRow("the chat template leaves out an earlier answer")
        return text.rpartition(_ANSWER)[2]

    def sample_exchange(self) -> tuple[str, str]:
        """A call of `probe` as the template writes it, and what follows for a result of `42!`."""
        asked = [{"role": "user", "content": "?"}]
        result = {"role": "tool", "name": "probe", "tool_call_id": "c00000000", "content": "42!"}
        history, tools = [*asked, _calling(result, "x")], [_SOME_TOOL]
        whole = self._encoder.render(history, to_answer=False, tools=tools)
        call = whole[len(os.path.commonprefix([self._render(asked, tools), whole])) :]  # noqa: RUF071
        for stop in self._encoder.stop_texts.values():
            call = call.partition(stop)[0]
        return call, self._after_answer(history, [result], tools)


def _calling(result: Message, text: str) -> Message:
    """An answer that the tool's `result` can follow."""
    function = {"name": result.get("name") or "tool", "arguments": {"text": text}}
    call = {"id": result.get("tool_call_id"), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}

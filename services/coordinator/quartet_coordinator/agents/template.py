"""A chat's token ids, which only ever grow: its opening, and what lies between two answers."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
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
        "name": _ANSWER,
        "description": "",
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
                if own in stops:
                    # The model has ended its turn itself.
                    return ids[place + 1 :]
                if self._encoder.decode([own]).strip():
                    break
        return list(ids)

    def _after_answer(
        self, history: Sequence[Message], new: Sequence[Message], tools: Schemas
    ) -> str:
        bare = [{k: v for k, v in own.items() if k != "tool_calls"} for own in history[:-1]]
        try:
            text = self._render([*bare, {"role": "assistant", "content": _ANSWER}, *new], tools)
            if _ANSWER in text:
                return text.rpartition(_ANSWER)[2]
        except BadRow:
            if not new or new[0]["role"] != "tool":
                raise
        # It takes a tool's result only after a call, whose own text then has to be passed over.
        function = {"name": new[0].get("name") or "tool", "arguments": {"text": _ANSWER}}
        call = {"id": new[0].get("tool_call_id"), "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        _, found, after = self._render([*history[:-1], answer, *new], tools).rpartition(_ANSWER)
        ends = [after.index(stop) for stop in self._encoder.stop_texts.values() if stop in after]
        if not (found and ends):
            raise BadRow("the chat template leaves out an earlier answer, or does not end it")
        return after[min(ends) :]

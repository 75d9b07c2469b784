"""What the model is to write for an assistant's turn: from the end of its prompt to a stop token.

A template says how a turn looks once it is past, which may differ from how it is sampled. It may
drop the reasoning, open the reasoning only in a prompt, or end a turn only when the next begins.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from quartet.chat import probes
from quartet.chat.control_tokens import MARKED, any_of, unmarked
from quartet.chat.messages import REASONING, Conversation, Message, with_answer
from quartet.chat.template import ChatTemplate, common_start
from quartet.errors import BadRow, TemplateError
from quartet.reasoning import REASONING_FORMS

_OPENING, _CLOSING = (any_of(form[side].strip() for form in REASONING_FORMS) for side in (0, 1))
_OPENS = re.compile(rf"\A\s*(?:{_OPENING})\n?")
_ENDS_OPEN, _ENDS_CLOSED = (re.compile(rf"({tag})\s*\Z") for tag in (_OPENING, _CLOSING))
_THOUGHT = re.compile(rf"(\s*(?:{_OPENING}))?(.*?)({_CLOSING})\s*", re.S)
_EMPTY_THOUGHT = re.compile(rf"\s*(?:(?:{_OPENING})\s*)?(?:{_CLOSING})\s*")
# No reasoning tag, with the white space after it, has more characters than this.
_TAIL = 64


@dataclass(frozen=True, slots=True)
class Answer:
    prompt: str
    text: str  # it ends with a stop token
    after: str  # what the template writes after that, such as a line break


def _contains(written: str, text: str) -> bool:
    """Returns whether `written` contains `text`, ignoring white space."""
    if text.strip() in written:
        return True
    return "".join(unmarked(text).split()) in "".join(unmarked(written).split())


def ends_with_stop(text: str, stops: Iterable[str]) -> bool:
    return text.rstrip().endswith(tuple(filter(None, stops)))


def _open_tag(prompt: str) -> str:
    """Returns the opening tag of reasoning that the prompt ends with, or an empty string."""
    return match[1] if (match := _ENDS_OPEN.search(prompt[-_TAIL:])) else ""


class AnswerWriter:
    def __init__(self, template: ChatTemplate, stops: Iterable[str], fallback: str | None) -> None:
        """`fallback` ends a turn if the template ends it with no token at all."""
        self._template, self.stops = template, list(stops)
        thinking = {**probes.ANSWERING, REASONING: probes.THOUGHT}
        self._end_of_answer = self._find_end(thinking, probes.ASKING) or fallback
        self._end_of_call = self._find_end(probes.calling(), probes.RETURNING)
        self._stop = re.compile(f"{MARKED}|({any_of(self.stops)})")
        known = (form for form in REASONING_FORMS if form[0].strip() in template.source)
        self._form = next(known, REASONING_FORMS[0])

    def _find_end(self, turn: Message, following: Message) -> str | None:
        """Returns the token that ends such a turn, and adds it to the stop tokens if need be."""
        calls = "tool_calls" in turn
        last, tools = (probes.ARGUMENT, [probes.TOOL]) if calls else (probes.ANSWER, [])
        render = partial(self._template.try_render, tools=tools)
        alone = render([probes.ASKING, turn], to_answer=False)
        followed = render([probes.ASKING, turn, following], to_answer=True)
        before, is_shown, tail = alone.rpartition(last)
        if not is_shown:
            return None
        stop = re.compile(any_of(self.stops))
        if end := stop.search(tail) or stop.match(followed.rpartition(last)[2].removeprefix(tail)):
            return end[0]
        # A base model's EOS is often not its template's. One that ends reasoning is no stop token.
        within = before.partition(probes.THOUGHT)[2]
        controls = re.findall(any_of(self._template.control_tokens), tail)
        if not (ends := [token for token in controls if token not in within]):
            return None
        self.stops.append(ends[-1 if calls else 0])
        return self.stops[-1]

    def ended(self, text: str) -> str:
        """Makes text that is already templated end with a stop token."""
        return text.rstrip() if ends_with_stop(text, self.stops) else text + self._ending({})

    def _ending(self, turn: Message) -> str:
        if end := ("tool_calls" in turn and self._end_of_call) or self._end_of_answer:
            return end
        raise BadRow(
            "data.chat_template ends an answer with no special token, so the model could not "
            "learn to stop; add {{ eos_token }} there, or name its own in model.special_tokens"
        )

    def write(self, before: Conversation, turn: Message, new: int, *, continues: bool) -> Answer:
        """Renders `turn` as it would be sampled after `before`.

        The template must show all messages from index `new` on. With `continues`, the turn goes on
        with an answer that the last message began.
        """
        prompt = self._template.render(before, to_answer=True, afresh=not continues)
        if continues:
            if REASONING in turn:
                raise BadRow("its response has reasoning, but continues an answer that has begun")
            render = partial(self._trained_text, continues=True)
            self._template.check_shown(before.plus(turn), render, new)
            return self._answer(prompt, self._continued(prompt, before, turn), turn)
        opened = _open_tag(prompt)
        thought = None if REASONING in turn else _THOUGHT.match(turn["content"])
        plain = {key: value for key, value in turn.items() if key != REASONING}
        if thought and (thought[1] or opened):
            plain["content"] = turn["content"][thought.end() :]
        else:
            thought = None
        self._template.check_shown(before.plus(plain), self._trained_text, new)
        reasoning = thought[2].strip("\n") if thought else turn.get(REASONING)
        if reasoning is None and not opened:
            written = self._with_text(prompt, before, plain)
        else:
            written = self._with_reasoning(prompt, before, plain, reasoning, thought)
        answer = self._answer(prompt, written, turn)
        if not all(_contains(answer.text, part) for part in (plain["content"], reasoning or "")):
            raise TemplateError("the chat template leaves out part of an answer")
        return answer

    def _answer(self, prompt: str, written: str, turn: Message) -> Answer:
        for match in self._stop.finditer(written):
            if match[1]:
                return Answer(prompt, written[: match.end()], written[match.end() :])
        return Answer(prompt, written + self._ending(turn), "")

    def _trained_text(self, conversation: Conversation, *, continues: bool = False) -> str:
        *earlier, turn = conversation.messages
        before = conversation.of(earlier)
        prompt = self._template.render(before, to_answer=True, afresh=not continues)
        written = (self._continued if continues else self._rendered)(prompt, before, turn)
        return prompt + self._answer(prompt, written, turn).text

    def _rendered(self, prompt: str, before: Conversation, turn: Message) -> str:
        """Returns the turn as the template writes it, from where its prompt ends."""
        whole = self._template.render(before.plus(turn), to_answer=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The turn changes what comes before it, so it is taken from after a single question.
        alone = before.of([probes.ASKING])
        asked, answered = (
            self._template.render(chat, to_answer=chat is alone).partition(probes.QUESTION)[2]
            for chat in (alone, alone.plus(turn))
        )
        start = common_start(asked, answered)
        opened = _ENDS_OPEN.search(asked[:start])
        # Unlike that question's prompt, this one may leave it to the model to open its reasoning.
        return answered[opened.start() if opened and not _open_tag(prompt) else start :]

    def _with_text(self, prompt: str, before: Conversation, turn: Message) -> str:
        """Renders the turn, and restores any text that the template dropped as reasoning."""
        written, text = self._rendered(prompt, before, turn), turn["content"]
        if _contains(written, text):
            return written
        with_placeholder = {**turn, "content": text.replace(text.strip(), probes.ANSWER, 1)}
        written = self._rendered(prompt, before, with_placeholder)
        return written.replace(probes.ANSWER, self._template.mark(text.strip()))

    def _with_reasoning(
        self,
        prompt: str,
        before: Conversation,
        turn: Message,
        reasoning: str | None,
        inline: re.Match[str] | None,
    ) -> str:
        """Renders the turn, with its reasoning in the template's field or else between tags."""
        core, opened = (reasoning or "").strip(), _open_tag(prompt)
        if _ENDS_CLOSED.search(prompt[-_TAIL:]):
            if not core:
                return self._with_text(prompt, before, turn)
            raise TemplateError(
                "it has reasoning, but the chat template closes the reasoning in the prompt; turn "
                "thinking on in data.chat_template_kwargs, as in {enable_thinking = true}"
            )
        written = ""
        if reasoning is not None:
            with_placeholder = reasoning.replace(core, probes.THOUGHT, 1)
            written = self._with_text(prompt, before, {**turn, REASONING: with_placeholder})
        has_field = probes.THOUGHT in written
        if has_field and core:
            written = written.replace(probes.THOUGHT, self._template.mark(core))
        else:
            written = self._with_text(prompt, before, turn)
            written = self._with_tags(written, core, None if has_field else inline, opened)
        return _OPENS.sub("", written) if opened else written

    def _with_tags(
        self, written: str, reasoning: str, inline: re.Match[str] | None, opened: str
    ) -> str:
        """Puts the reasoning between tags before the text, in place of any empty block."""
        mark, empty = self._template.mark, _EMPTY_THOUGHT.match(written)
        if not (reasoning or inline) and (empty or not opened):
            return written
        forms = (form for form in REASONING_FORMS if form[0].strip() == opened)
        opening, closing = next(forms, self._form)
        thought = f"{opening}{mark(reasoning)}{closing}"
        if inline and (not opened or inline[3] == closing.strip()):
            thought = mark(inline[0])
        indent = "" if opened else written.removesuffix(written.lstrip())
        return indent + thought + (written[empty.end() :] if empty else written.lstrip())

    def _continued(self, prompt: str, before: Conversation, turn: Message) -> str:
        joined = before.of(with_answer(before.messages, turn))
        whole = self._template.render(joined, to_answer=False)
        if whole.startswith(prompt) and _contains(whole[len(prompt) :], turn["content"]):
            return whole[len(prompt) :]
        earlier = before.of(before.messages[:-1])
        asked = self._template.render(earlier, to_answer=True, afresh=True)
        written = self._rendered(asked, earlier, {**turn, "content": probes.ANSWER})
        return str(self._template.mark(turn["content"]) + written.partition(probes.ANSWER)[2])

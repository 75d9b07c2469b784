"""A model's chat template, given each conversation in the form that it takes.

Templates differ in what they take and what they silently leave out. Rendering stand-in messages
shows which is which, so nothing here is specific to one model.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from quartet.chat import plain_text, probes
from quartet.chat.control_tokens import Marker, special_tokens, unescaped
from quartet.chat.dates import dated
from quartet.chat.messages import (
    REASONING,
    Conversation,
    Message,
    Messages,
    Schemas,
    is_begun,
    with_arguments,
)
from quartet.errors import BadRow, TemplateError, summary
from quartet.reasoning import REASONING_TAGS

# These would change how a template is applied, and are no variables of it.
_RESERVED = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
} - {"documents"}
# A tag such as <tool_call> in the data is meant as markup, and stays a token.
_TAG = re.compile(r"</?[a-z_]+>")
_FIELD_ACCESS = re.compile(r"""(?:\w\.|]\.|\[['"]|get\(['"])(\w+)""")
_MOST_SHAPES = 4096
# This matches a control token, a tag, a word, or any other character.
_UNIT = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}]|\w+|.", re.S)


def common_start(one: str, other: str) -> int:
    """Returns the length of the texts' common prefix, without any partial token or word."""
    end = 0
    for unit, other_unit in zip(_UNIT.finditer(one), _UNIT.finditer(other), strict=False):
        if unit[0] != other_unit[0]:
            break
        end = unit.end()
    return end


def _in_text_parts(messages: Messages) -> Messages:
    return [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]


def _with_arguments_as_text(message: Message) -> Message:
    return with_arguments(message, lambda call: json.dumps(call["arguments"], ensure_ascii=False))


def _with_short_ids(message: Message) -> Message:
    def short(identity: str) -> str:
        is_short = len(identity) == 9 and identity.isalnum()
        return identity if is_short else hashlib.sha256(identity.encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**c, "id": short(c.get("id", ""))} for c in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": short(str(message.get("tool_call_id", "")))}
    return message


class ChatTemplate:
    """Renders conversations, and marks any control token that a message spells out."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        variables: Mapping[str, Any] = {},
        date: datetime | None = None,
        markup: Collection[str] = (),
    ) -> None:
        """`markup` lists special tokens that messages may use, unless they delimit turns."""
        self.tokenizer, self._variables, self._date = tokenizer, variables, date or datetime.now()
        self.source = str(tokenizer.get_chat_template(tools=[probes.TOOL]))
        self._source_words = set(re.findall(r"\w+", self.source))
        self._message_fields = set(_FIELD_ACCESS.findall(self.source))
        self._shapes_shown: set[object] = set()
        self._needs_parts = False
        if probes.QUESTION not in self._try([probes.ASKING]):
            self._needs_parts = probes.QUESTION in self._try(_in_text_parts([probes.ASKING]))
        self._find_tool_support()
        self._find_control_tokens(markup)

    def _find_tool_support(self) -> None:
        offered = self._try([probes.ASKING], [probes.TOOL])
        self.shows_schemas = probes.DESCRIPTION in offered

        def shows(*changes: Callable[[Message], Message], identity: str = "") -> bool:
            result = {**probes.RETURNING, "tool_call_id": identity or "c00000000"}
            turns = [probes.ASKING, probes.calling(result), result]
            for change in changes:
                turns = list(map(change, turns))
            return probes.ARGUMENT in self._try(turns, [probes.TOOL])

        self._adaptations: list[Callable[[Message], Message]] = []
        if not shows() and shows(_with_arguments_as_text):
            self._adaptations.append(_with_arguments_as_text)
        self.shows_calls = shows(*self._adaptations)
        if self.shows_calls and not shows(*self._adaptations, identity="call_1"):
            self._adaptations.append(_with_short_ids)
        # A template that shows the schemas may also ask for calls in a format of its own.
        takes_text = not self.shows_schemas or plain_text.CALL_TAG in offered
        self.writes_calls_as_text = takes_text and not self.shows_calls
        if self.writes_calls_as_text:
            self._adaptations.append(plain_text.with_calls_as_text)

    def _find_control_tokens(self, markup: Collection[str]) -> None:
        turns = [probes.ASKING, probes.ANSWERING, probes.ASKING]
        frames = self._try(turns) + self._try([{"role": "system", "content": "."}, *turns])
        frames += self._try(turns[:2], to_answer=False)
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        special = special_tokens(self.tokenizer)
        framing = {token for token in added if token.strip() and token in frames}
        written = {token for token in added if token.strip() and token in self.source}
        tags = {token for token in written - special if _TAG.fullmatch(token)}
        every = special | written | framing | set(self.tokenizer.chat_control_tokens or ())
        self.control_tokens = (every - tags - set(markup) | framing) - REASONING_TAGS
        self.mark = Marker(self.control_tokens)
        # What a tool is given or returns is data, in which even markup is only text.
        self._mark_data = Marker(every | ((plain_text.TAGS | REASONING_TAGS) & set(added)))

    def _apply(self, conversation: Conversation, *, to_answer: bool, afresh: bool = False) -> str:
        messages, tools = conversation.messages, list(conversation.tools) or None
        begun = to_answer and is_begun(messages) and not afresh
        if conversation.in_parts or self._needs_parts:
            messages = (conversation.in_parts or _in_text_parts)(messages)
        try:
            template = dated(self.tokenizer.get_chat_template(tools=tools), self._date)  # type: ignore[arg-type]
            text = self.tokenizer.apply_chat_template(
                list(map(dict, messages)),
                tools=tools,  # type: ignore[arg-type]
                tokenize=False,
                add_generation_prompt=to_answer and not begun,
                continue_final_message=begun,
                **{"chat_template": template, **self._variables, **conversation.variables},
            )
        except Exception as error:
            raise TemplateError(f"the chat template refuses it: {summary(error)}") from error
        return unescaped(str(text))

    def _try(self, messages: Messages, tools: Schemas = (), *, to_answer: bool = True) -> str:
        try:
            return self._apply(Conversation(messages, tools), to_answer=to_answer)
        except TemplateError:
            return ""

    def _marked(self, message: Message) -> Message:
        if message["role"] == "tool":
            return dict(self._mark_data(dict(message)))
        return {
            key: (self._mark_data if key == "tool_calls" else self.mark)(value)
            for key, value in message.items()
        }

    def render(self, conversation: Conversation, *, to_answer: bool, afresh: bool = False) -> str:
        """Applies the template. With `to_answer`, the text is the prompt for an answer.

        If the last message is the assistant's, the answer continues it, unless `afresh` is set.
        """
        if reserved := sorted(_RESERVED & conversation.variables.keys()):
            raise BadRow(f"its chat_template_kwargs cannot set {reserved[0]!r}")
        messages: Messages = list(map(self._marked, conversation.messages))
        tools = self._mark_data(list(conversation.tools))
        for adapt in self._adaptations:
            messages = list(map(adapt, messages))
        if not (self.shows_schemas or self.shows_calls):
            messages = plain_text.with_results_as_user_turns(messages)
        if tools and messages and not self.shows_schemas:
            explain = not self.shows_calls
            messages = plain_text.with_schemas_as_text(messages, tools, explain_calls=explain)
            tools = ()
        variables = self.mark(dict(conversation.variables))
        adapted = Conversation(messages, tools, variables, conversation.in_parts)
        return self._apply(adapted, to_answer=to_answer, afresh=afresh)

    def try_render(self, messages: Messages, tools: Schemas = (), *, to_answer: bool) -> str:
        """Renders the messages, or returns "" if the template refuses them."""
        try:
            return self.render(Conversation(messages, tools), to_answer=to_answer)
        except TemplateError:
            return ""

    def check_shown(
        self, conversation: Conversation, render: Callable[[Conversation], str], start: int = 0
    ) -> None:
        """Refuses a conversation if `render` leaves out any of its messages from `start` on."""
        key = probes.shape_of(conversation), render, start
        if key in self._shapes_shown:
            return
        skeleton = probes.skeleton(conversation)
        text, last = render(skeleton), skeleton.messages[-1]
        for message in skeleton.messages[start:]:
            # Some templates take the text beside an earlier call for reasoning, and drop it.
            for placeholder, name in probes.parts_of(message, text_beside_calls=message is last):
                if placeholder not in text:
                    raise TemplateError(f"the chat template leaves out {name}")
        if len(self._shapes_shown) < _MOST_SHAPES:
            self._shapes_shown.add(key)

    def _render_prompt(self, conversation: Conversation) -> str:
        return self.render(conversation, to_answer=True)

    def _render_whole(self, conversation: Conversation) -> str:
        return self.render(conversation, to_answer=False)

    def prompt(self, conversation: Conversation) -> str:
        """Renders the text that sampling starts from, and checks that it shows every message."""
        text = self._render_prompt(conversation)
        self.check_shown(conversation, self._render_prompt)
        return text

    def whole(self, conversation: Conversation) -> str:
        """Renders a finished conversation, and checks that the text shows every message."""
        text = self._render_whole(conversation)
        self.check_shown(conversation, self._render_whole)
        *earlier, last = conversation.messages
        if REASONING in last and self.mark(last[REASONING].strip()) not in text:
            # A sampled response would have its reasoning there too.
            inline = plain_text.with_reasoning_as_text(last)
            return self._render_whole(conversation.of([*earlier, inline]))
        return text

    def reads(self, variable: str) -> bool:
        return variable in self._source_words

    def reads_field(self, name: str) -> bool:
        return name in self._message_fields

"""The encoder, which turns prompts and conversations into the model's token ids."""

import bisect
import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from quartet.chat.control_tokens import encode, framing_ids, text_marker, unmarked
from quartet.chat.messages import IMAGE, Conversation
from quartet.chat.scored_text import joined_messages
from quartet.chat.template import ChatTemplate
from quartet.chat.templated import TemplatedText
from quartet.client.types import Prompt
from quartet.errors import BadRow, InputError, summary
from quartet.images import Processor, image_token_of
from quartet.pretrained import (
    context_length,
    generation_stop_ids,
    is_encoder,
    load_config,
    load_tokenizer,
    opening_ids,
    pin_revision,
    scored_length,
)
from quartet.vocabulary import Vocabulary
from quartet_coordinator.data.answers import AnswerWriter
from quartet_coordinator.data.context import context_fields, context_of, unread_parts, within
from quartet_coordinator.data.images import ImageView, images_of, is_multimodal
from quartet_coordinator.data.rows import Content, Row, Skip
from quartet_coordinator.settings.data import DataConfig
from quartet_coordinator.settings.schema import Config

# A template's pieces between messages are this short, and recur in every row, so they are cached.
_SHORT_CHARACTERS = 40
# This template suits a base model, since it needs no token that the model has not seen.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def read_template(setting: str) -> str:
    try:
        return PLAIN_TEMPLATE if setting == "plain" else Path(setting).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read data.chat_template: {summary(error)}") from error


class Encoder:
    def __init__(
        self,
        name: str,
        special_tokens: Sequence[str],
        data: DataConfig,
        max_new_tokens: int,
        date: datetime | None = None,
    ) -> None:
        self.name, self.special_tokens, self.data = name, special_tokens, data
        self.max_new_tokens, self.date = max_new_tokens, date or datetime.now()
        pin_revision(name)
        model = load_config(name)
        if model.is_encoder_decoder:
            raise InputError(f"{name} is an encoder-decoder, not a causal model")
        # Such a model, like BERT, can only be trained as a reward model.
        self.is_bidirectional = is_encoder(model)
        self.vocab_size: int = Vocabulary.of(name, special_tokens).size
        self.tokenizer = load_tokenizer(name, special_tokens)
        self._short_ids = lru_cache(256)(partial(encode, self.tokenizer))
        self._has_vision = image_token_of(model) is not None
        self._view = ImageView(Processor(name)) if is_multimodal(name, data) else None
        if self._view and self._view.processor.chat_template:
            self.tokenizer.chat_template = self._view.processor.chat_template
        self.opening = opening_ids(self.tokenizer) if data.opening_tokens else []
        limits = [context_length(model), data.max_length]
        self.frame = framing_ids(self.tokenizer) if self.is_bidirectional else ([], [])
        if self.is_bidirectional:
            limits.append(scored_length(model, self.tokenizer))
        self.max_length = min((n for n in limits if isinstance(n, int)), default=2**31 - 1)
        if data.chat_template:
            self.tokenizer.chat_template = read_template(data.chat_template)
        templated = bool(self.tokenizer.chat_template)
        self.chat = templated if data.chat == "auto" else data.chat
        if self.chat and not templated:
            raise InputError(f"data.chat is true, but {name} has no chat template")
        if not self.chat and (data.system_prompt or data.chat_template_kwargs):
            raise InputError(
                "data.system_prompt and data.chat_template_kwargs need a chat template"
            )
        self._row: Row | None = None
        self._context: Conversation | None = None

        # A chat model often ends its turn with a token that only its generation config names.
        eos = getattr(model.get_text_config(), "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
        ids += generation_stop_ids(name)
        self.stop_texts = {i: self.decode([i]) for i in ids if i is not None}
        markup = [*special_tokens, IMAGE] if self._view else special_tokens
        if self.chat:
            self._open_template(markup)
        self.mark = self.template.mark if self.chat else text_marker(self.tokenizer, markup)

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the policy's encoder."""
        model, limit = config.model, config.rollout.max_new_tokens
        return cls(model.name, model.special_tokens, config.data, limit, config.template_date)

    def _open_template(self, markup: Sequence[str]) -> None:
        variables, stops = self.data.chat_template_kwargs, list(self.stop_texts.values())
        self.template = ChatTemplate(self.tokenizer, variables, self.date, markup)
        self.templated = TemplatedText(self.template)
        # The user's own template can be mended, and a model's cannot.
        fallback = None if self.data.chat_template else self.tokenizer.eos_token
        self.answers = AnswerWriter(self.template, stops, fallback)
        for stop in self.answers.stops[len(stops) :]:
            self.stop_texts[self.tokenizer.get_added_vocab()[stop]] = stop

    def of_row(self, row: Row) -> Self:
        """Returns a copy that adds the row's images, system message, tools and variables."""
        encoder = copy.copy(self)
        encoder._row, encoder._context = row, None
        if self._view:
            images = images_of(row, self.data.max_image_pixels)
            encoder._view = ImageView(self._view.processor, images)
        if self._has_vision and not encoder.images:
            for key in ("images", "image"):
                if key != row.source.images_key and row.get(key) not in (None, "", [], [None]):
                    raise BadRow(f'it has {key}; set data.images_key = "{key}", or drop that field')
        return encoder

    def of_prompt(self, prompt: Prompt) -> Self:
        """Returns a copy that adds the prompt's tools and variables to each conversation."""
        encoder = copy.copy(self)
        encoder._row, encoder._context = None, prompt.conversation.of(())
        return encoder

    @property
    def images(self) -> bytes | None:
        return self._view.packed if self._view else None

    @property
    def image_token(self) -> int | None:
        return self._view.processor.token if self._view else None

    def check_reads_alike(self, name: str, *, is_teacher: bool = False) -> None:
        """Checks that a model that is sent the policy's token ids has the same vocabulary."""
        # A teacher could teach nothing about a token that was only just added to it.
        added = [] if is_teacher else self.special_tokens
        if Vocabulary.of(name, added).size < self.vocab_size or not (
            self.tokenizer.get_vocab().items() <= load_tokenizer(name, added).get_vocab().items()
        ):
            raise InputError(f"{name} is sent the policy's token ids, but has another vocabulary")
        if self._view:
            Processor(name)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def ids(self, text: str) -> list[int]:
        is_short = len(text) <= _SHORT_CHARACTERS
        ids = list(self._short_ids(text)) if is_short else encode(self.tokenizer, text)
        if ids and max(ids) >= self.vocab_size:
            raise BadRow("it has a token that the tokenizer knows, but the model lacks")
        return ids

    def ids_with_images(self, text: str) -> list[int]:
        return self._view.ids(text, self.ids) if self._view else self.ids(text)

    def opened(self, ids: list[int]) -> list[int]:
        """Prepends the tokenizer's opening tokens, unless the ids already start with them."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def conversation(self, content: Content) -> Conversation:
        """Returns the content as a conversation, with all that the row and the settings add."""
        if self._context is None:
            self._context = context_of(self._row) if self._row and self.chat else Conversation()
        conversation = within(self._context, content, self.data.system_prompt)
        if self._row and self.chat:
            self._row.leave_unread(unread_parts(conversation, self.template))
        return replace(conversation, in_parts=self._view.in_parts) if self._view else conversation

    def check_plain(self, *contents: Content) -> list[str]:
        texts = [content for content in contents if isinstance(content, str)]
        cause = f'{self.name} has none; set data.chat_template = "plain"'
        if len(texts) < len(contents):
            cause = "data.chat is false" if self.data.chat is False else cause
            raise BadRow(f"chat messages need a chat template, but {cause}")
        if self._row and self.data.chat is not False and (keys := context_fields(self._row)):
            raise BadRow(f"{keys[0]!r} needs a chat template, but {cause}, or data.chat = false")
        return texts

    def is_templated(self, *contents: Content) -> bool:
        """Returns whether the contents are texts that together are already templated."""
        texts = [content for content in contents if isinstance(content, str)]
        is_text = self.chat and len(texts) == len(contents)
        return is_text and bool(self.templated.answer_starts("".join(texts)))

    def text_as_given(self, prompt: str) -> tuple[str, list[int]]:
        """Returns the text and ids of a prompt that gets no template, with any opening tokens."""
        if self.chat:
            text = self.templated.with_opening(prompt)
            return text, self.ids_with_images(text)
        text = self._view.marked(prompt) if self._view else prompt
        ids = self.ids_with_images(text)
        opened = self.opened(ids)
        return self.decode(opened[: len(opened) - len(ids)]) + text, opened

    def check_prompt(self, prompt: Content) -> None:
        """Skips the row if a prompt from a transcript, which cannot be shortened, is too long."""
        limit = self.data.max_prompt_tokens
        if limit and prompt and self.length_of(prompt) > limit:
            raise Skip(f"a prompt of over {limit} tokens")

    def fitted_prompt(self, row: Row) -> Content:
        """Returns the row's prompt, shortened to data.max_prompt_tokens, or skips the row."""
        limit, key = self.data.max_prompt_tokens, row.source.shorten
        prompt = row.prompt()
        if limit is None or self.length_of(prompt) <= limit:
            return prompt
        text = row.text(key) if key else ""

        def size(end: int) -> int:
            return self.length_of(row.prompt({str(key): text[:end]}))

        # The field is cut at a line's end or, if its first line is too long, at a word's end.
        for boundary in (r"(?<=\S)\s*\n", r"(?<=\S)\s"):
            ends = [match.start() for match in re.finditer(boundary, text)]
            if fitting := bisect.bisect_right(ends, limit, key=size):
                return row.prompt({str(key): text[: ends[fitting - 1]]})
        raise Skip(f"a prompt of over {limit} tokens")

    def length_of(self, prompt: Content) -> int:
        return len(self.prompt_ids(prompt))

    def prompt_ids(self, prompt: Content) -> list[int]:
        return self._rendered(prompt)[2]

    def _rendered(self, content: Content) -> tuple[Conversation, str, list[int]]:
        if self.is_bidirectional and not (self.chat or isinstance(content, str)):
            content = self.mark(joined_messages(content))
        if not self.chat:
            return Conversation(), *self.text_as_given(*self.check_plain(content))
        if isinstance(content, str) and self.is_templated(content):
            return Conversation(), *self.text_as_given(content)
        conversation = self.conversation(content)
        rendered = self.template.prompt(conversation)
        return replace(conversation, in_parts=None), rendered, self.ids_with_images(rendered)

    def prompt(
        self, content: Content, number: int, label_json: str, last: int | None = None
    ) -> Prompt:
        """Builds a prompt to sample from. With `last`, only that many final tokens are kept."""
        conversation, rendered, ids = self._rendered(content)
        if last and len(ids) > last:
            rendered, ids = self.decode(ids[-last:]), ids[-last:]
        if not ids:
            raise BadRow("the prompt has no tokens")
        if len(ids) >= self.max_length:
            raise BadRow(
                f"the prompt has {len(ids)} tokens, which leaves no room for a response within "
                f"{self.max_length}; shorten it, or set data.max_prompt_tokens"
            )
        return Prompt(
            id=number,
            text=last_question(content),
            messages=conversation.messages,
            label_json=label_json,
            rendered=unmarked(rendered),
            token_ids=np.array(ids, "<i4"),
            max_new_tokens=min(self.max_length - len(ids), self.max_new_tokens),
            images=self.images,
            marked_ids=self.ids(rendered) if self.images else (),
            tools=conversation.tools,
            variables=conversation.variables,
        )


def last_question(content: Content) -> str:
    if isinstance(content, str):
        return content
    return next((str(m["content"]) for m in reversed(content) if m["role"] == "user"), "")

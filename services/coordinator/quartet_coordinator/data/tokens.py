"""Where text becomes the model's token ids, once."""

import bisect
import copy
import functools
import json
import os
import re
import string
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from quartet.errors import InputError, summary
from quartet.images import Processor, image_token_of
from quartet.pretrained import (
    context_length,
    generation_stop_ids,
    is_a,
    load_config,
    load_tokenizer,
    opening_ids,
    pin_revision,
)
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.images import ImageView, images_of, sees
from quartet_coordinator.data.rows import BadRow, Content, Row, Skip
from quartet_coordinator.types import Messages, Prompt, Tokens

# For a base model: it needs no token that the model has not seen.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# Enough of the text before a piece for a tokenizer to treat the piece as a continuation.
_CONTEXT_CHARACTERS = 32
# transformers passes no functions to a template, so a macro stands in for this one.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% for text in format.split('%%') %}"
    "{{ '%' if not loop.first }}{% for part in text.split('%') %}"
    "{% set size = 1 if part[:1].isalpha() else 2 %}"
    "{{ part if loop.first else DIRECTIVES[part[:size]] ~ part[size:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)

# A run of text, and whether it is trained on.
Piece = tuple[str, bool]


def read_template(setting: str) -> str:
    try:
        return PLAIN_TEMPLATE if setting == "plain" else Path(setting).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read data.chat_template: {summary(error)}") from error


@functools.lru_cache
def dated(template: str, date: datetime) -> str:
    """A template such as Llama 3.2's writes today's date. The result always writes this one."""
    if "strftime_now" not in template:
        return template
    names = [flag + letter for flag in ("", *"-_0^") for letter in string.ascii_letters]
    values = json.dumps({name: date.strftime(f"%{name}") for name in names}, ensure_ascii=False)
    return _DATE_MACRO.replace("DIRECTIVES", values) + template


def continuation(encode: Callable[[str], list[int]], before: str, text: str) -> list[int]:
    """The ids of `text` as within the whole, unless a token would then span the two."""
    context = encode(before[-_CONTEXT_CHARACTERS:])
    both = encode(before[-_CONTEXT_CHARACTERS:] + text)
    return both[len(context) :] if both[: len(context)] == context else encode(text)


class Encoder:
    def __init__(self, config: Config) -> None:
        self.config, self._name, self._data = config, config.model.name, config.data
        self.date = config.template_date or datetime.now()
        pin_revision(self._name)
        model = load_config(self._name)
        if model.is_encoder_decoder or is_a(model, "MaskedLM"):
            raise InputError(
                f"{self._name} is an encoder or an encoder-decoder, not a causal model"
            )
        self.vocab_size: int = model.get_text_config().vocab_size
        self.tokenizer = load_tokenizer(self._name)
        self._could_see = image_token_of(model) is not None
        self._view = ImageView(Processor(self._name)) if sees(config) else None
        if self._view and self._view.processor.chat_template:
            self.tokenizer.chat_template = self._view.processor.chat_template
        self.opening = opening_ids(self.tokenizer) * self._data.opening_tokens
        limits = [context_length(model), self._data.max_length]
        self.max_length = min((n for n in limits if isinstance(n, int)), default=2**31 - 1)
        if self._data.chat_template:
            self.tokenizer.chat_template = read_template(self._data.chat_template)
        templated = bool(self.tokenizer.chat_template)
        self.chat = templated if self._data.chat == "auto" else self._data.chat
        if self.chat and not templated:
            raise InputError(f"data.chat is true, but {self._name} has no chat template")
        if not self.chat and (self._data.system_prompt or self._data.chat_template_kwargs):
            raise InputError(
                "data.system_prompt and data.chat_template_kwargs need a chat template"
            )

        # A chat model often ends its turn with a token that only its generation config names.
        own = getattr(model.get_text_config(), "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        ids += generation_stop_ids(self._name)
        self.stop_texts = {i: self.decode([i]) for i in ids if i is not None}
        self.turns_end = not self.chat or self._note_end_of_turn()

    def of_row(self, row: Row) -> Self:
        """One that puts the row's images into its prompt."""
        own = copy.copy(self) if self._view else self
        if self._view:
            own._view = ImageView(self._view.processor, images_of(row, self._data.max_image_pixels))
        for key in ("images", "image") if self._could_see and not own.images else ():
            if key != row.source.images_key and row.get(key) not in (None, "", [], [None]):
                raise BadRow(f'it has {key}; set data.images_key = "{key}", or drop that field')
        return own

    @property
    def images(self) -> bytes | None:
        return self._view.packed if self._view else None

    def _with_images(self, text: str) -> list[int]:
        return (self._view and self._view.ids(text)) or self.ids(text)

    def _marked(self, plain: str) -> str:
        return self._view.marked(plain) if self._view else plain

    def _note_end_of_turn(self) -> bool:
        """A base model's template may end turns with a special token that is not its EOS."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "answer"}]
        try:
            after = self.ids(self.render(turns, to_answer=False).rpartition("answer")[2])
        except BadRow:
            return True
        added = self.tokenizer.added_tokens_decoder
        special = [i for i in after if i in added and added[i].special][:1]
        if not (stops := self.stop_texts.keys() & set(after)):
            self.stop_texts |= {i: self.decode([i]) for i in special}
        return bool(stops or special)

    def check_reads_alike(self, name: str) -> None:
        """A model that is sent the policy's token ids must mean the same by them."""
        if load_config(name).get_text_config().vocab_size < self.vocab_size or not (
            self.tokenizer.get_vocab().items() <= load_tokenizer(name).get_vocab().items()
        ):
            raise InputError(f"{name} is sent the policy's token ids, but has another vocabulary")
        if self._view:
            Processor(name)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if ids and max(ids) >= self.vocab_size:
            raise BadRow("it has a token that the tokenizer knows, but the model lacks")
        return ids

    def encode(self, pieces: Sequence[Piece], *, plain: bool) -> Tokens:
        """Plain text gets the tokenizer's opening tokens and EOS; a template writes its own."""
        ids, before = self.opening * plain, ""
        mask = [False] * len(ids)
        for text, trained in pieces:
            ids += continuation(self.ids, before, text) if before else self._with_images(text)
            mask += [trained] * (len(ids) - len(mask))
            before = text or before
        end = self.tokenizer.eos_token_id
        if plain and end is not None and not (ids[-1:] == [end] and mask[-1]):
            ids, mask = [*ids, end], [*mask, True]
        tokens = Tokens(np.array(ids, "<i4"), np.array([False, *mask[1:]]), self.images)
        if self._view and self._view.processor.token in ids[tokens.start :]:
            raise BadRow("an image can only come before the first answer")
        return tokens

    def conversation(self, content: Content) -> list[dict[str, str]]:
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = [dict(turn) for turn in turns]
        if self._data.system_prompt and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": self._data.system_prompt})
        return messages

    def check_plain(self, *contents: Content) -> list[str]:
        texts = [content for content in contents if isinstance(content, str)]
        if len(texts) == len(contents):
            return texts
        cause = f'{self._name} has none; set data.chat_template = "plain"'
        cause = "data.chat is false" if self._data.chat is False else cause
        raise BadRow(f"chat messages need a chat template, but {cause}")

    def render(self, messages: Messages, *, to_answer: bool, tools: Sequence[Any] = ()) -> str:
        begun = to_answer and bool(messages) and messages[-1]["role"] == "assistant"
        turns = self._view.in_parts(messages) if self._view else list(map(dict, messages))
        try:
            template = dated(self.tokenizer.get_chat_template(tools=list(tools) or None), self.date)
            text = self.tokenizer.apply_chat_template(
                turns,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=to_answer and not begun,
                continue_final_message=begun,
                **{"chat_template": template, **self._data.chat_template_kwargs},
            )
        except Exception as error:
            raise BadRow(f"the chat template refuses it: {summary(error)}") from error
        return str(text)

    def dialogue(self, prompt: Content, response: Content) -> list[list[Piece]]:
        """The text of each sequence that trains the response's assistant turns.

        There are several if the template rewrites earlier turns, so that each turn is learned
        after the very text that it would be sampled after.
        """
        prefix = self._data.response_prefix
        if isinstance(response, str) and not response.startswith(prefix):
            response = prefix + response
        if not self.chat:
            before, after = self.check_plain(prompt, response)
            return [[(self._marked(before), False), (after, True)]]
        if not self.turns_end and self._data.chat_template:
            raise BadRow(
                "data.chat_template ends an answer with no special token, so the model could not "
                "learn to stop; add {{ eos_token }} there"
            )
        sequences: list[list[Piece]] = []
        covered = ""
        for asked, answered in self._turns(self.conversation(prompt), response):
            start = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
            if not (sequences and answered[:start].startswith(covered)):
                sequences.append([])
                covered = ""
            sequences[-1] += [(answered[len(covered) : start], False), (answered[start:], True)]
            covered = answered
        if not sequences:
            raise Skip("no assistant turn")
        return sequences

    def _turns(
        self, messages: list[dict[str, str]], response: Content
    ) -> Iterator[tuple[str, str]]:
        """The text before and after each assistant turn of the response."""
        turns = (
            [{"role": "assistant", "content": response}] if isinstance(response, str) else response
        )
        for number, turn in enumerate(map(dict, turns)):
            if turn["role"] != "assistant" or not messages:
                messages.append(turn)
                continue
            continues = number == 0 and messages[-1]["role"] == "assistant"
            asked = self.render(messages, to_answer=True)
            if continues:
                turn["content"] = messages.pop()["content"] + turn["content"]
            messages.append(turn)
            yield asked, self.render(messages, to_answer=False)

    def check_prompt(self, prompt: Content) -> None:
        """Of one that was part of a transcript, and cannot be shortened."""
        most = self._data.max_prompt_tokens
        if most and prompt and self.length_of(prompt) > most:
            raise Skip(f"a prompt of over {most} tokens")

    def fitted_prompt(self, row: Row) -> Content:
        """Within data.max_prompt_tokens."""
        most, key = self._data.max_prompt_tokens, row.source.shorten
        prompt = row.prompt()
        if most is None or self.length_of(prompt) <= most:
            return prompt
        text = row.text(key) if key else ""

        def size(end: int) -> int:
            return self.length_of(row.prompt({str(key): text[:end]}))

        # If its first line alone is too long, that loses words.
        for boundary in (r"(?<=\S)\s*\n", r"(?<=\S)\s"):
            ends = [found.start() for found in re.finditer(boundary, text)]
            if fitting := bisect.bisect_right(ends, most, key=size):
                return row.prompt({str(key): text[: ends[fitting - 1]]})
        raise Skip(f"a prompt of over {most} tokens")

    def length_of(self, prompt: Content) -> int:
        return len(self._prompt_ids(prompt)[2])

    def _prompt_ids(self, content: Content) -> tuple[Messages, str, list[int]]:
        if not self.chat:
            text = self._marked(*self.check_plain(content))
            return (), self.decode(self.opening) + text, self.opening + self._with_images(text)
        messages = self.conversation(content)
        rendered = self.render(messages, to_answer=True)
        return messages, rendered, self._with_images(rendered)

    def prompt(
        self, content: Content, number: int, label_json: str, last: int | None = None
    ) -> Prompt:
        """With `last`, of no more than so many of its last tokens."""
        messages, rendered, ids = self._prompt_ids(content)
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
            messages=messages,
            label_json=label_json,
            rendered=rendered,
            token_ids=np.array(ids, "<i4"),
            max_new_tokens=min(self.max_length - len(ids), self.config.rollout.max_new_tokens),
            images=self.images,
            marked_ids=self.ids(rendered) if self.images else (),
        )


def last_question(content: Content) -> str:
    if isinstance(content, str):
        return content
    return next((m["content"] for m in reversed(content) if m["role"] == "user"), "")

"""Where text becomes the policy's token ids, once."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from transformers import GenerationConfig

from quartet.errors import InputError, summary
from quartet.pretrained import context_length, load_config, load_tokenizer
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.rows import Row
from quartet_coordinator.types import Messages, Prompt

_ROWS_AT_ONCE = 1024


class PromptEncoder:
    def __init__(self, config: Config) -> None:
        self._name = config.model.name
        self._data = config.data
        self._max_new_tokens = config.rollout.max_new_tokens
        model = load_config(self._name)
        if model.is_encoder_decoder:
            raise InputError(
                f"{self._name} is an encoder-decoder; the policy must be a causal model"
            )
        self._vocab_size = model.get_text_config().vocab_size
        self._tokenizer = load_tokenizer(self._name)
        self.context = context_length(model)
        templated = bool(self._tokenizer.chat_template)
        self._chat = templated if self._data.chat == "auto" else self._data.chat
        if self._chat and not templated:
            raise InputError(f"data.chat is true, but {self._name} has no chat template")
        if not self._chat and (self._data.system_prompt or self._data.chat_template_kwargs):
            raise InputError(
                "data.system_prompt and data.chat_template_kwargs need a chat template"
            )

        # A chat model often ends its turn with a token that only its generation config names.
        stops = [
            self._tokenizer.eos_token_id,
            getattr(model.get_text_config(), "eos_token_id", None),
        ]
        with contextlib.suppress(OSError):
            stops.append(GenerationConfig.from_pretrained(self._name).eos_token_id)
        ids = itertools.chain(*(stop if isinstance(stop, list) else [stop] for stop in stops))
        self.stop_texts = {i: str(self._tokenizer.decode(i)) for i in ids if i is not None}

    def check_reads_alike(self, name: str) -> None:
        """A model that is sent the policy's token ids must mean the same by them."""
        if load_config(name).get_text_config().vocab_size < self._vocab_size or not (
            self._tokenizer.get_vocab().items() <= load_tokenizer(name).get_vocab().items()
        ):
            raise InputError(f"{name} is sent the policy's token ids, but has another vocabulary")

    def encode(self, path: Path, rows: Sequence[Row]) -> list[Prompt]:
        prompts = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            rendered = [self._render(row, f"{path}, line {row.line}") for row in part]
            texts = [text for _, text in rendered]
            # A template writes its own special tokens. Plain text gets the tokenizer's.
            encoded = self._tokenizer(texts, add_special_tokens=not self._chat, verbose=False)
            for row, (messages, text), ids in zip(
                part, rendered, encoded["input_ids"], strict=True
            ):
                prompts.append(self._prompt(row, messages, text, ids, f"{path}, line {row.line}"))
        return prompts

    def _render(self, row: Row, where: str) -> tuple[Messages, str]:
        if not self._chat:
            if isinstance(row.prompt, str):
                return (), row.prompt
            cause = "data.chat is false" if self._data.chat is False else f"{self._name} has none"
            raise InputError(f"{where}: chat messages need a chat template, but {cause}")
        messages = (
            [{"role": "user", "content": row.prompt}]
            if isinstance(row.prompt, str)
            else [dict(message) for message in row.prompt]
        )
        if self._data.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._data.system_prompt})
        begun = messages[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not begun,
                continue_final_message=begun,
                **self._data.chat_template_kwargs,
            )
        except Exception as error:
            raise InputError(f"{where}: the chat template refuses it: {summary(error)}") from error
        return messages, str(text)

    def _prompt(
        self, row: Row, messages: Messages, text: str, ids: list[int], where: str
    ) -> Prompt:
        if not ids or max(ids) >= self._vocab_size:
            raise InputError(f"{where}: the prompt has no tokens, or one that the model lacks")
        room = self._max_new_tokens if self.context is None else self.context - len(ids)
        if room < 1:
            raise InputError(
                f"{where}: the prompt has {len(ids)} tokens, which leaves no room for a response "
                f"in the model's context of {self.context}; shorten or remove it"
            )
        questions = [message["content"] for message in messages if message["role"] == "user"]
        return Prompt(
            id=row.line,
            text=(questions or [""])[-1] if messages else text,
            messages=messages,
            label_json=row.label_json,
            rendered=text if messages else str(self._tokenizer.decode(ids)),
            token_ids=np.array(ids, "<i4"),
            max_new_tokens=min(room, self._max_new_tokens),
        )

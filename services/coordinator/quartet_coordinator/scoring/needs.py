"""What the run's scorers read, whether the data has it, and adding it to their samples."""

import contextlib
import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from quartet.chat.samples import chat_message, conversation_of
from quartet.errors import InputError
from quartet.rewards.function import folded
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.console import abridged, printable
from quartet_coordinator.data.tokens import Encoder

_TOKEN_INPUTS = {"token_ids", "plain_response", "response_message"}


@dataclass(frozen=True)
class ScoredData:
    """It describes a training run's data."""

    columns: Collection[str]  # of the training rows
    is_labelled: bool
    steps: int
    # This says why the run cannot go on if anything reads the rows, which have been edited.
    change: str = ""
    eval_columns: Collection[str] | None = None  # of `data.eval`, if there is any
    watched: Collection[str] = ()  # These scorers get only held-out rows.

    def check(self, title: str, inputs: Collection[str], columns: Sequence[str] = ()) -> None:
        is_trained = title not in self.watched
        if self.change and "row" in inputs and is_trained:
            raise InputError(self.change)
        if "label" in columns and not self.is_labelled:
            raise InputError(
                f"the reward {title} takes a label, and no row has one; name its column in "
                "data.label_key"
            )
        for name in (name for name in columns if name != "label"):
            if is_trained or self.eval_columns is None:
                _require_column(title, name, self.columns, "data.train")
            if self.eval_columns is not None:
                _require_column(title, name, self.eval_columns, "data.eval")


def _require_column(title: str, name: str, columns: Collection[str], setting: str) -> None:
    if folded(name) not in map(folded, columns):
        close = difflib.get_close_matches(name, columns, n=1)
        hint = f"did you mean {close[0]}?" if close else "give it a default, or add the column"
        raise InputError(
            f"the reward {title} takes {name!r}, which is not a column of {setting} "
            f"({printable(abridged(sorted(columns), 12))}); {hint}"
        )


@dataclass
class ScorerNeeds:
    """A function's needs are known once it has been loaded, and are added then."""

    encoder: Encoder | None = None
    data: ScoredData | None = None
    inputs: set[str] = field(default_factory=set)

    def add(self, title: str, inputs: Collection[str], columns: Sequence[str] = ()) -> None:
        if self.data:
            self.data.check(title, inputs, columns)
        self.inputs.update(inputs)

    @property
    def reads_tokens(self) -> bool:
        return not self.inputs.isdisjoint(_TOKEN_INPUTS)

    def complete(self, sample: pb.Sample) -> None:
        """Adds what only the policy's tokenizer can tell."""
        sample.steps = self.data.steps if self.data else 0
        if not (self.encoder and self.reads_tokens):
            return
        tokenizer: Any = self.encoder.tokenizer
        if not sample.token_ids:
            text = sample.rendered_response or sample.response
            sample.token_ids.extend(tokenizer.encode(text, add_special_tokens=False))
            return
        ids = list(sample.token_ids)
        if (plain := tokenizer.decode(ids, skip_special_tokens=True)) != sample.response:
            sample.plain_response = plain
        if "response_message" in self.inputs and getattr(tokenizer, "response_template", None):
            # A response that the template cannot read stays plain text.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                tools = list(conversation_of(sample).tools) or None
                message = tokenizer.parse_response(ids, prefix=sample.rendered_prompt, tools=tools)
                content = (message.get("content") or "").removesuffix(tokenizer.eos_token)
                whole = {"role": "assistant", **message, "content": content}
                sample.parsed_response.CopyFrom(chat_message(whole))

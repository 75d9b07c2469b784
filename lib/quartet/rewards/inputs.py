"""The parts of a sample that a reward function can read."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from quartet.chat.samples import conversation_of, message_of, messages_of, response_of
from quartet.v1 import reward_pb2 as pb

# This maps names in `_READERS` to their values.
Inputs = Mapping[str, Any]


def _plain_response(sample: pb.Sample) -> str:
    return sample.plain_response if sample.HasField("plain_response") else sample.response


def _response_message(sample: pb.Sample) -> object:
    if sample.HasField("parsed_response"):
        return message_of(sample.parsed_response)
    if sample.HasField("response_message"):
        return response_of(sample)
    return {"role": "assistant", "content": _plain_response(sample)}


_READERS: dict[str, Callable[[pb.Sample], object]] = {
    "prompt": lambda sample: sample.prompt,
    "response": lambda sample: sample.response,
    "label": lambda sample: sample.label_json or "null",
    "row": lambda sample: sample.row_json or "{}",
    "messages": messages_of,
    "is_chat": lambda sample: bool(sample.messages),
    "tools": lambda sample: conversation_of(sample).tools,
    "rendered_prompt": lambda sample: sample.rendered_prompt or sample.prompt,
    "rendered_response": lambda sample: sample.rendered_response or sample.response,
    "plain_response": _plain_response,
    "response_message": _response_message,
    "token_ids": lambda sample: list(sample.token_ids),
    "progress": lambda sample: [sample.step, sample.steps],
}
ALL_INPUTS = frozenset(_READERS)


def packed(samples: Iterable[pb.Sample], names: Sequence[str]) -> list[Inputs]:
    """Returns JSON values. The label and the row stay text until they reach the function."""
    return [{name: _READERS[name](sample) for name in names} for sample in samples]


def unpacked(inputs: Inputs) -> Inputs:
    return {k: json.loads(v) if k in ("label", "row") else v for k, v in inputs.items()}


def groups_of(samples: Sequence[pb.Sample]) -> list[list[pb.Sample]]:
    """Splits samples into their groups. Adjacent ones that are in none stay together."""
    runs = itertools.groupby(samples, lambda s: s.group if s.HasField("group") else None)
    return [list(run) for _, run in runs]

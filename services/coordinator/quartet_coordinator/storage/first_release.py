"""The data fingerprint that release 0.1.0 gave a run, by which its checkpoints are recognised."""

from dataclasses import replace

import numpy as np

from quartet.chat import probes
from quartet.chat.control_tokens import continuation
from quartet.chat.messages import Conversation
from quartet.client.types import Prompt, Tokens
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.store import fingerprint_of
from quartet_coordinator.types import Example


def first_release_fingerprint(dataset: Dataset) -> str:
    """Release 0.1.0 also trained on what follows a stop token, such as ChatML's line break."""
    encoder = dataset.encoder
    if isinstance(dataset.train[0], Prompt) and "reward_model" in dataset.columns:
        # It found no label in verl's rows.
        return fingerprint_of(replace(prompt, label_json="null") for prompt in dataset.train)
    if not (encoder.chat and isinstance(dataset.train[0], Example)):
        return dataset.fingerprint()
    question = Conversation([probes.ASKING])
    answer = encoder.answers.write(question, probes.ANSWERING, 0, continues=False)
    after, _ = continuation(encoder.ids, answer.text, answer.after)

    def as_it_was(sequence: Tokens) -> Tokens:
        mask = sequence.mask.copy()
        for end in np.flatnonzero(mask[:-1] & ~mask[1:]) + 1:
            following = sequence.ids[end : end + len(after)].tolist()
            mask[end : end + len(after)] |= following == after[: len(following)]
        return replace(sequence, mask=mask)

    examples = (dataset.store[int(index)] for index in dataset.train.row_indices)
    return fingerprint_of(replace(e, sequences=list(map(as_it_was, e.sequences))) for e in examples)

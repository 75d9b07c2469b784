"""Precomputing what examples need from the frozen models and the scorers, once for each row."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quartet.batch import offsets_of
from quartet.client.reference import BaseReference, ReferenceClient
from quartet.client.types import Tokens, joined
from quartet.concurrency import together
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.readers import scored_sequences
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.scoring.scorers import CALL_SAMPLES, Scorers
from quartet_coordinator.types import Example


class LogprobCache:
    """It keeps two numbers for each stored row in the run folder, so that a resume has them too."""

    def __init__(self, folder: Path, dataset: Dataset, has_checkpoint: bool) -> None:
        path = folder / f"{dataset.fingerprint(held_out=True)[:16]}.f64"
        folder.mkdir(exist_ok=True)
        # Before its first checkpoint a run may change its models and its scorers.
        for other in set(folder.glob("*.f64")) - ({path} if has_checkpoint else set()):
            other.unlink()
        # Zeros, which a crash may leave too, mean that nothing is known.
        with path.open("ab") as file:
            # If the file were sparse, a full disk would end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, 16 * len(dataset.store))
        self.table = np.memmap(path, np.float64, "r+", shape=(len(dataset.store), 2))

    def get(self, example: Example) -> np.ndarray | None:
        known = example.row_index is not None and self.table[example.row_index].any()
        return np.array(self.table[example.row_index]) if known else None

    def put(self, example: Example, numbers: Sequence[float]) -> None:
        if example.row_index is not None:
            self.table[example.row_index] = numbers


def _shares(examples: Sequence[Example], count: int) -> list[Sequence[Example]]:
    size = -(-len(examples) // count)
    return [examples[start : start + size] for start in range(0, len(examples), size or 1)]


def _sequences(examples: Sequence[Example]) -> list[Tokens]:
    return [sequence for example in examples for sequence in example.sequences]


class Precomputer:
    def __init__(
        self,
        encoder: Encoder,
        open_cache: Callable[[], LogprobCache],
        scorers: Scorers | None,
        reference: ReferenceClient | BaseReference | None,
        teacher: ReferenceClient | None,
        top_k: int,
    ) -> None:
        """With `scorers`, each prompt is conditioned on its response's score."""
        self._encoder, self._scorers, self._top_k = encoder, scorers, top_k
        self._reference, self._teacher = reference, teacher
        if scorers or reference:
            self._cache = open_cache()

    async def precompute(self, examples: Sequence[Example]) -> list[Example]:
        """Returns the examples ready to train on, without any that could not be scored."""
        if self._scorers:
            return await self._conditioned(examples, self._scorers)
        if reference := self._reference:
            return await self._with_reference(examples, reference)
        if teacher := self._teacher:
            parts = _shares(examples, teacher.replicas)
            taught = await together(self._with_teacher(part, teacher) for part in parts)
            return [example for part in taught for example in part]
        return list(examples)

    async def _with_reference(
        self, examples: Sequence[Example], model: ReferenceClient | BaseReference
    ) -> list[Example]:
        known = {example: self._cache.get(example) for example in examples}
        unknown = [example for example, sums in known.items() if sums is None]

        async def compute(part: Sequence[Example]) -> None:
            batch = joined(_sequences(part))
            logprobs = await model.logprobs(batch, temperature=1)
            by_sequence = np.add.reduceat(logprobs, batch.target_offsets[:-1], dtype=np.float64)
            sizes = [len(response) for example in part for response in example.responses]
            by_response = np.add.reduceat(by_sequence, offsets_of(np.array(sizes))[:-1])
            for example, sums in zip(part, by_response.reshape(-1, 2), strict=True):
                known[example] = sums
                self._cache.put(example, sums.tolist())

        await together(map(compute, _shares(unknown, model.replicas)))
        return [
            replace(example, reference=np.asarray(known[example]).tolist()) for example in examples
        ]

    async def _with_teacher(
        self, examples: Sequence[Example], teacher: ReferenceClient
    ) -> list[Example]:
        vocab_size = self._encoder.vocab_size
        count = min(self._top_k, vocab_size)
        top_ids, top_logprobs = await teacher.top_k(joined(_sequences(examples)), count, vocab_size)
        targets = [sum(np.count_nonzero(s.mask) for s in e.sequences) for e in examples]
        ends = count * offsets_of(np.array(targets))[1:-1]
        ids, logprobs = np.split(top_ids, ends), np.split(top_logprobs, ends)
        return [replace(e, teacher=(i, p)) for e, i, p in zip(examples, ids, logprobs, strict=True)]

    async def _conditioned(self, examples: Sequence[Example], scorers: Scorers) -> list[Example]:
        async def score(part: Sequence[Example]) -> None:
            samples = [
                scorers.sample(str(i), e.prompt, e.response) for i, e in enumerate(part) if e.prompt
            ]
            for example, result in zip(part, await scorers.score_samples(samples), strict=True):
                if result is not None:
                    self._cache.put(example, [result.reward, 1])

        unknown = [example for example in examples if self._cache.get(example) is None]
        await together(map(score, _shares(unknown, len(unknown) // CALL_SAMPLES + 1)))
        ready, most = [], self._encoder.max_length
        for example in examples:
            if (cached := self._cache.get(example)) is not None and (prompt := example.prompt):
                content, answer = prompt.messages or prompt.text, example.response
                response = answer if isinstance(answer, str) else [answer]
                encoder = self._encoder.of_prompt(prompt)
                sequences = scored_sequences(encoder, content, response, cached[0])
                fitted = [Tokens(s.ids[:most], s.mask[:most]) for s in sequences]
                ready.append(replace(example, sequences=fitted, labels=[cached[0]]))
        return ready

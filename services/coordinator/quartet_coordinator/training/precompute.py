"""What examples need from the frozen models and the scorers, each asked for only once."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quartet.batch import offsets_of
from quartet.client.reference import BaseReference, ReferenceClient
from quartet.client.types import Tokens, joined
from quartet.concurrency import together
from quartet_coordinator.algorithms.objective import Objective
from quartet_coordinator.data.readers import scored_sequences
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.scoring.scorers import CALL_SAMPLES
from quartet_coordinator.sizing.roles import base_is_reference
from quartet_coordinator.types import Example


class _Notes:
    """Two numbers for each stored row, in the run folder, so that a resume has them too."""

    def __init__(self, plan: Preflight) -> None:
        dataset = plan.dataset
        path = plan.folder.notes / f"{dataset.fingerprint(held_out=True)[:16]}.f64"
        path.parent.mkdir(exist_ok=True)
        # Before its first checkpoint a run may change its models and its scorers.
        for other in set(path.parent.iterdir()) - ({path} if plan.checkpoints.steps else set()):
            other.unlink()
        # Zeros, which a crash may leave too, mean that nothing is known.
        with path.open("ab") as file:
            # With a hole in it, a full disk would end the process by SIGBUS.
            os.posix_fallocate(file.fileno(), 0, 16 * len(dataset.store))
        self.table = np.memmap(path, np.float64, "r+", shape=(len(dataset.store), 2))

    def get(self, example: Example) -> np.ndarray | None:
        known = example.slot is not None and self.table[example.slot].any()
        return np.array(self.table[example.slot]) if known else None

    def put(self, example: Example, numbers: Sequence[float]) -> None:
        if example.slot is not None:
            self.table[example.slot] = numbers


def _shares(examples: Sequence[Example], count: int) -> list[Sequence[Example]]:
    size = -(-len(examples) // count)
    return [examples[start : start + size] for start in range(0, len(examples), size or 1)]


def _sequences(examples: Sequence[Example]) -> list[Tokens]:
    return [sequence for example in examples for sequence in example.sequences]


class Precomputer:
    def __init__(self, plan: Preflight, team: Services, method: Objective) -> None:
        self._config, self._encoder, self._team = plan.config, plan.dataset.encoder, team
        self._conditions = method.conditions and bool(plan.config.rewards)
        self._reference: ReferenceClient | BaseReference | None = team.reference
        if base_is_reference(plan.config):
            self._reference = BaseReference(team.trainers["trainer"])
        if self._conditions or self._reference:
            self._notes = _Notes(plan)

    async def prepare(self, examples: Sequence[Example]) -> list[Example]:
        """Without any that could not be scored."""
        if self._conditions:
            return await self._conditioned(examples)
        if reference := self._reference:
            return await self._with_reference(examples, reference)
        if teacher := self._team.teacher:
            parts = _shares(examples, teacher.replicas)
            return [
                e for part in await together(self._taught(p, teacher) for p in parts) for e in part
            ]
        return list(examples)

    async def _with_reference(
        self, examples: Sequence[Example], model: ReferenceClient | BaseReference
    ) -> list[Example]:
        known = {example: self._notes.get(example) for example in examples}
        parts = _shares(
            [example for example, sums in known.items() if sums is None], model.replicas
        )
        for part, found in zip(
            parts, await together(model.sums(joined(_sequences(p))) for p in parts), strict=True
        ):
            sizes = [len(response) for example in part for response in example.responses]
            by_response = np.add.reduceat(found, offsets_of(np.array(sizes))[:-1])
            for example, sums in zip(part, by_response.reshape(-1, 2), strict=True):
                known[example] = sums
                self._notes.put(example, sums.tolist())
        return [
            replace(example, reference=np.asarray(known[example]).tolist()) for example in examples
        ]

    async def _taught(self, examples: Sequence[Example], teacher: ReferenceClient) -> list[Example]:
        among = self._encoder.vocab_size
        count = min(self._config.train.distill_top_k, among)
        found = await teacher.likeliest(joined(_sequences(examples)), count, among)
        targets = [sum(np.count_nonzero(own.mask) for own in e.sequences) for e in examples]
        ends = count * offsets_of(np.array(targets))[1:-1]
        ids, logprobs = np.split(found[0], ends), np.split(found[1], ends)
        return [replace(e, teacher=(i, p)) for e, i, p in zip(examples, ids, logprobs, strict=True)]

    async def _conditioned(self, examples: Sequence[Example]) -> list[Example]:
        scorers = self._team.scorers

        async def score(part: Sequence[Example]) -> None:
            samples = [
                scorers.sample(str(i), e.prompt, e.response) for i, e in enumerate(part) if e.prompt
            ]
            for example, found in zip(part, await scorers.score_samples(samples), strict=True):
                if found is not None:
                    self._notes.put(example, [found.reward, 1])

        unknown = [example for example in examples if self._notes.get(example) is None]
        await together(map(score, _shares(unknown, len(unknown) // CALL_SAMPLES + 1)))
        ready, most = [], self._encoder.max_length
        for example in examples:
            if (noted := self._notes.get(example)) is not None and (prompt := example.prompt):
                content, answer = prompt.messages or prompt.text, example.response
                response = answer if isinstance(answer, str) else [answer]
                encoder = self._encoder.of_prompt(prompt)
                sequences = scored_sequences(encoder, content, response, noted[0])
                fitted = [Tokens(own.ids[:most], own.mask[:most]) for own in sequences]
                ready.append(replace(example, sequences=fitted, labels=[noted[0]]))
        return ready

"""A process reward model as a scorer: the probability that the worst step is good."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForTokenClassification

from quartet.chat.control_tokens import encode
from quartet.chat.scored_text import ScoredText
from quartet.errors import InputError
from quartet.graders.steps import encode_steps
from quartet.pretrained import context_length, load_tokenizer, opening_ids
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2
from quartet_reward.batches import batches_by_length, padded
from quartet_reward.frozen import Frozen
from quartet_reward.loading import load_classifier
from quartet_reward.scorer import Failure, Score, encode_each


class ProcessScorer(Frozen):
    def __init__(self, spec: reward_pb2.ModelScorer, worker: Worker) -> None:
        self._worker = worker
        self._model = load_classifier(AutoModelForTokenClassification, spec.model)
        super().__init__(self._model)
        if self._model.config.num_labels != 2 or spec.label:
            raise InputError("a process reward model has two outputs, bad and good, and no `label`")
        self._tokenizer = load_tokenizer(spec.model.name)
        self._text, self._opening = ScoredText(self._tokenizer), opening_ids(self._tokenizer)
        self._separator = getattr(self._model.config, "step_separator", "\n")
        self._limit = context_length(self._model.config) or 1 << 30

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await self._worker.run(self._score, samples)

    def _encode(self, sample: reward_pb2.Sample) -> tuple[list[int], list[int]]:
        tokenizer, (text, answer) = self._tokenizer, self._text.in_two(sample)
        prompt = encode(tokenizer, text)
        if not self._text.template and prompt[: len(self._opening)] != self._opening:
            prompt = self._opening + prompt
        steps = [step for step in answer.split(self._separator) if step.strip()]
        return encode_steps(tokenizer, prompt, self._text.mark(steps or [""]), self._separator)

    @torch.no_grad()
    def _score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        self.wake()
        encoded, scores = encode_each(samples, self._encode)
        lengths = {row: len(ids) for row, (ids, _) in encoded.items() if len(ids) <= self._limit}
        for rows in batches_by_length(lengths, self._model.device):
            inputs = padded([encoded[row][0] for row in rows], 0, self._model.device)
            good = self._model(**inputs, use_cache=False).logits.softmax(-1)[..., 1].cpu()
            for row, probabilities in zip(rows, good, strict=True):
                steps = probabilities[encoded[row][1]]
                details = {"mean": steps.mean().item(), "steps": len(steps)}
                scores[row] = Score(steps.min().item(), details)
        too_long = Failure(f"it is longer than the model's {self._limit} tokens")
        return [scores.get(row, too_long) for row in range(len(samples))]

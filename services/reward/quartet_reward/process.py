"""A process reward model as a scorer: the probability that the worst step is good."""

from collections.abc import Sequence

from transformers import AutoModelForTokenClassification

from quartet.chat.control_tokens import encode
from quartet.errors import InputError
from quartet.graders.steps import encode_steps
from quartet.pretrained import opening_ids
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2
from quartet_reward.classifier_base import Classifier
from quartet_reward.scorer import Failure, Score, encode_each


class ProcessScorer(Classifier):
    def __init__(self, spec: reward_pb2.ModelScorer, worker: Worker) -> None:
        super().__init__(AutoModelForTokenClassification, spec.model, worker)
        if self._model.config.num_labels != 2 or spec.label:
            raise InputError("a process reward model has two outputs, bad and good, and no `label`")
        self._opening = opening_ids(self._tokenizer)
        self._separator = getattr(self._model.config, "step_separator", "\n")

    def _encode(self, sample: reward_pb2.Sample) -> tuple[list[int], list[int]]:
        tokenizer, (text, answer) = self._tokenizer, self._text.in_two(sample)
        prompt = encode(tokenizer, text)
        if not self._text.template and prompt[: len(self._opening)] != self._opening:
            prompt = self._opening + prompt
        steps = [step for step in answer.split(self._separator) if step.strip()]
        return encode_steps(tokenizer, prompt, self._text.mark(steps or [""]), self._separator)

    def _score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        self.wake()
        encoded, scores = encode_each(samples, self._encode)
        lengths = {row: len(ids) for row, (ids, _) in encoded.items() if len(ids) <= self._limit}
        for rows in self._batches(lengths):
            good = self._logits([encoded[row][0] for row in rows], 0).softmax(-1)[..., 1].cpu()
            for row, probabilities in zip(rows, good, strict=True):
                steps = probabilities[encoded[row][1]]
                details = {"mean": steps.mean().item(), "steps": len(steps)}
                scores[row] = Score(steps.min().item(), details)
        too_long = Failure(f"it is longer than the model's {self._limit} tokens")
        return [scores.get(row, too_long) for row in range(len(samples))]

"""A sequence-classification model as a scorer: a class's probability, or a head's output."""

from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification

from quartet.chat.control_tokens import encode, framing_ids
from quartet.errors import InputError
from quartet.pretrained import is_a, load_config, score_moments
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2
from quartet_reward.classifier_base import Classifier
from quartet_reward.process import ProcessScorer
from quartet_reward.scorer import Failure, Score, Scorer, encode_each


class ModelScorer(Classifier):
    def __init__(self, spec: reward_pb2.ModelScorer, worker: Worker) -> None:
        super().__init__(AutoModelForSequenceClassification, spec.model, worker)
        config = self._model.config
        classes = {name: int(index) for index, name in (config.id2label or {}).items()}
        if (spec.label or len(classes) > 1) and spec.label not in classes:
            raise InputError(f"`label` for {spec.model.name} must be one of {', '.join(classes)}")
        self._class = classes.get(spec.label)
        self._moments = score_moments(config, self._class or 0, raw=spec.model.raw_scores)
        self.reads_policy_text = getattr(config, "reads_policy_text", False)
        self._independent = (
            config.num_labels == 1 or config.problem_type == "multi_label_classification"
        )
        self._frame = ([], []) if self._text.template else framing_ids(self._tokenizer)
        self._limit = min(self._tokenizer.model_max_length, self._limit)

    def _policy_text(self, sample: reward_pb2.Sample) -> str:
        mark, end = self._text.mark, self._tokenizer.eos_token or ""
        if not (sample.rendered_prompt or sample.rendered_response):
            return self._text.whole(sample).rstrip("\n").removesuffix(end) + end
        prompt, response = sample.rendered_prompt, sample.rendered_response
        for message in sample.messages:
            prompt = prompt.replace(message.content, mark(message.content), 1)
        # Without messages, a client may have sent a whole templated text as the response.
        if sample.messages:
            response = response.replace(sample.response, mark(sample.response), 1)
        return prompt + response

    def _encode(self, sample: reward_pb2.Sample) -> tuple[list[int], bool]:
        """Returns the sample's token ids, and whether they were truncated."""
        text = self._policy_text(sample) if self.reads_policy_text else self._text.whole(sample)
        opening, closing = ([], []) if self.reads_policy_text else self._frame
        ids = encode(self._tokenizer, text)
        # The text may already hold the opening and closing tokens.
        ids = ids[len(opening) :] if ids[: len(opening)] == opening else ids
        ids = ids[: -len(closing)] if closing and ids[-len(closing) :] == closing else ids
        # The response is what is being judged, so an overlong text loses its start.
        room = self._limit - len(opening) - len(closing)
        return opening + ids[-room:] + closing, len(ids) > room

    def _score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        self.wake()
        encoded, outcomes = encode_each(samples, self._encode)
        lengths = {row: len(ids) for row, (ids, _) in encoded.items()}
        for batch in self._batches(lengths):
            for row, reward in zip(batch, self._run([encoded[r][0] for r in batch]), strict=True):
                outcomes[row] = Score(reward, {"truncated": encoded[row][1]})
        return [outcomes[row] for row in range(len(samples))]

    def _run(self, rows: Sequence[list[int]]) -> list[float]:
        # transformers reads a decoder's score at the last token that is not the pad id. Padding
        # with an id that ends no row makes that the true last token, even where PAD is EOS.
        filler = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        self._model.config.get_text_config().pad_token_id = filler
        logits = self._logits(rows, filler)
        if self._class is not None and self._model.config.problem_type != "regression":
            logits = logits.sigmoid() if self._independent else logits.softmax(-1)
        offset, scale = self._moments
        rewards: list[float] = ((logits[:, self._class or 0] - offset) / scale).tolist()
        return rewards


def model_scorer(spec: reward_pb2.ModelScorer, worker: Worker) -> Scorer:
    by_step = is_a(load_config(spec.model.name), "TokenClassification")
    return ProcessScorer(spec, worker) if by_step else ModelScorer(spec, worker)

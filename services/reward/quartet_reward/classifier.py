"""A sequence-classification model as a scorer: a class's probability, or a head's output."""

from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification

from quartet.chat.control_tokens import encode, framing_ids
from quartet.chat.scored_text import framed
from quartet.errors import InputError
from quartet.pretrained import (
    admit_code,
    is_a,
    is_encoder,
    load_config,
    score_moments,
    scored_length,
)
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
        self._is_encoder = is_encoder(config)
        is_framed = self._is_encoder or not self._text.template
        self._frame = framing_ids(self._tokenizer) if is_framed else ([], [])
        self._limit = scored_length(config, self._tokenizer)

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
        frame = ([], []) if self.reads_policy_text else self._frame
        return framed(encode(self._tokenizer, text), frame, self._limit)

    def _score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        self.wake()
        encoded, outcomes = encode_each(samples, self._encode)
        lengths = {row: len(ids) for row, (ids, _) in encoded.items()}
        for batch in self._batches(lengths):
            for row, reward in zip(batch, self._run([encoded[r][0] for r in batch]), strict=True):
                outcomes[row] = Score(reward, {"truncated": encoded[row][1]})
        return [outcomes[row] for row in range(len(samples))]

    def _run(self, rows: Sequence[list[int]]) -> list[float]:
        config = self._model.config.get_text_config()
        if not self._is_encoder:
            # transformers reads a decoder's score at the last token that is not the pad id. Padding
            # with an id that ends no row makes that the true last token, even where PAD is EOS.
            config.pad_token_id = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        logits = self._logits(rows, config.pad_token_id or 0)
        if self._class is not None and self._model.config.problem_type != "regression":
            logits = logits.sigmoid() if self._independent else logits.softmax(-1)
        offset, scale = self._moments
        rewards: list[float] = ((logits[:, self._class or 0] - offset) / scale).tolist()
        return rewards


def model_scorer(spec: reward_pb2.ModelScorer, worker: Worker) -> Scorer:
    admit_code(spec.model.name, spec.model.trust_remote_code)
    by_step = is_a(load_config(spec.model.name), "TokenClassification")
    return ProcessScorer(spec, worker) if by_step else ModelScorer(spec, worker)

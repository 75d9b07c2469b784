"""A sequence-classification model as a scorer: a class's probability, or a head's output."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from quartet.errors import InputError
from quartet.pretrained import context_length, is_a, load_config, load_tokenizer, score_moments
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2
from quartet_reward.batches import batches_by_length, padded
from quartet_reward.frozen import Frozen
from quartet_reward.loading import load_classifier
from quartet_reward.process import ProcessScorer
from quartet_reward.scorer import Score, Scorer, conversation


class ModelScorer(Frozen):
    def __init__(self, spec: reward_pb2.ModelScorer, worker: Worker) -> None:
        self._worker = worker
        self._model = load_classifier(AutoModelForSequenceClassification, spec.model)
        super().__init__(self._model)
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
        self._tokenizer = load_tokenizer(spec.model.name)
        # The response is what is being judged, so an overlong text loses its start.
        self._tokenizer.truncation_side = "left"
        self._limit = min(self._tokenizer.model_max_length, context_length(config) or 1 << 30)

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score]:
        return await self._worker.run(self._score, samples)

    def _text(self, sample: reward_pb2.Sample) -> str:
        turns = conversation(sample)
        if turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": ""})
        turns[-1]["content"] += sample.response
        if self._tokenizer.chat_template:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False))
        return ("\n\n" if sample.messages else "").join(turn["content"] for turn in turns)

    def _encode(self, sample: reward_pb2.Sample) -> tuple[list[int], bool]:
        text, special = self._text(sample), not self._tokenizer.chat_template
        if self.reads_policy_text:
            end = self._tokenizer.eos_token or ""
            ended = text.rstrip("\n").removesuffix(end) + end
            text, special = sample.rendered_prompt + sample.rendered_response or ended, False
        ids = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        if len(ids) <= self._limit:
            return ids, False
        return self._tokenizer.encode(
            text, add_special_tokens=special, truncation=True, max_length=self._limit
        ), True

    def _score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score]:
        self.wake()
        encoded = [self._encode(sample) for sample in samples]
        rewards: dict[int, float] = {}
        for rows in batches_by_length([len(ids) for ids, _ in encoded], self._model.device):
            rewards.update(zip(rows, self._run([encoded[row][0] for row in rows]), strict=True))
        return [Score(rewards[row], {"truncated": cut}) for row, (_, cut) in enumerate(encoded)]

    @torch.no_grad()
    def _run(self, rows: Sequence[list[int]]) -> list[float]:
        # transformers reads a decoder's score at the last token that is not the pad id. Padding
        # with an id that ends no row makes that the true last token, even where PAD is EOS.
        filler = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        self._model.config.get_text_config().pad_token_id = filler
        logits = self._model(**padded(rows, filler, self._model.device), use_cache=False).logits
        if self._class is not None and self._model.config.problem_type != "regression":
            logits = logits.sigmoid() if self._independent else logits.softmax(-1)
        offset, scale = self._moments
        rewards: list[float] = ((logits[:, self._class or 0] - offset) / scale).tolist()
        return rewards


def model_scorer(spec: reward_pb2.ModelScorer, worker: Worker) -> Scorer:
    by_step = is_a(load_config(spec.model.name), "TokenClassification")
    return ProcessScorer(spec, worker) if by_step else ModelScorer(spec, worker)

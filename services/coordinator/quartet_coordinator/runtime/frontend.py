"""The part of `quartet.connect` that needs a config: reading prompts and rows, and scoring."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from quartet.client.api import PromptInput
from quartet.client.rollout import Sampling
from quartet.client.samples import Sample
from quartet.client.types import Prompt, Tokens
from quartet.concurrency import together
from quartet.errors import BadRow, InputError
from quartet.v1 import reward_pb2, trainer_pb2
from quartet_coordinator.algorithms.policy_loss import policy_loss
from quartet_coordinator.cluster.requests import export_request
from quartet_coordinator.data import readers
from quartet_coordinator.data.from_caller import with_lists
from quartet_coordinator.data.reward_templates import RewardTemplates
from quartet_coordinator.data.rows import ReadOptions, Row, Skip
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.scoring.rows import sample_of_row
from quartet_coordinator.scoring.scorers import CALL_SAMPLES
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.settings.steps import RolloutConfig
from quartet_coordinator.storage.adapter_base import link_base
from quartet_coordinator.storage.provenance import revisions

T = TypeVar("T")
_MOST_SAMPLES = 1 << 20


def _read_each(name: str, items: Sequence[Any], read: Callable[[int, Any], T]) -> list[T]:
    results = []
    for index, item in enumerate(items):
        try:
            results.append(read(index, with_lists(item)))
        except Skip as skip:
            raise InputError(f"{name}[{index}] cannot be used: it has {skip}") from None
        except (BadRow, InputError) as error:
            raise InputError(f"{name}[{index}]: {error}") from None
    return results


class ConfigFrontend:
    def __init__(self, config: Config, encoder: Encoder, services: Services) -> None:
        self._config, self._encoder, self._services = config, encoder, services
        self._templates, model = RewardTemplates(config.scorers, config.services), config.model
        self.folder, self.seed, self.model = Path(config.run.dir), config.run.seed, model.name
        self.no_images = encoder.images
        self.identity: Mapping[str, object] = {
            "the model's revision": revisions(config, {})[model.name],
            "model.lora_rank": model.lora_rank,
            "model.lora_alpha": model.lora_alpha,
            # A checkpoint from before this setting has no such key.
            "model.lora_rslora": model.lora_rslora or None,
            "the trained tokens": config.tokens.trained,
        }

    def _row(self, index: int, item: object) -> Row:
        if not isinstance(item, Mapping):
            hint = "; flatten the groups that `sample` returns" if isinstance(item, list) else ""
            raise BadRow(f"it must be a Sample or a dict, not a {type(item).__name__}{hint}")
        return Row(index + 1, "", item, self._config.data)

    def prompts(
        self, prompts: Sequence[PromptInput], options: Mapping[str, object]
    ) -> tuple[list[Prompt], int, Sampling]:
        encoder, is_greedy = self._encoder, options.get("temperature") == 0
        given = self._config.rollout.model_dump() | dict(options)
        given |= {"temperature": 1.0} if is_greedy else {}
        if isinstance(stop := given["stop"], str | tuple):
            given["stop"] = [stop] if isinstance(stop, str) else list(stop)
        try:
            rollout = RolloutConfig.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0]).replace("samples_per_prompt", "n")
            hint = "; 0 is greedy" if key == "temperature" else ""
            raise InputError(f"{key}={problem['input']!r:.60}: {problem['msg']}{hint}") from None
        if len(prompts) * rollout.samples_per_prompt > _MOST_SAMPLES:
            raise InputError(f"one call can draw at most {_MOST_SAMPLES:,} samples")

        def read(index: int, item: Any) -> Prompt:
            prompt = self._prompt(index, item)
            room = encoder.max_length - len(prompt.token_ids)
            return replace(prompt, max_new_tokens=min(room, rollout.max_new_tokens))

        sampling = Sampling(
            0 if is_greedy else rollout.temperature,
            list(encoder.stop_texts),
            rollout.stop,
            top_k=rollout.kept_tokens,
            top_p=rollout.top_p,
        )
        return _read_each("prompts", prompts, read), rollout.samples_per_prompt, sampling

    def _prompt(self, index: int, item: Any) -> Prompt:
        encoder = self._encoder
        if isinstance(item, int) or (isinstance(item, dict) and item.keys() == {"role", "content"}):
            raise BadRow("it is only a part of a prompt; put the whole prompt in a list of its own")
        if isinstance(item, dict):
            row = self._row(index, item)
        elif not (isinstance(item, list) and item) or isinstance(item[0], dict):
            row = Row(index + 1, "", {"prompt": item}, DatasetConfig())
        else:
            self._check_ids(item, room=1)
            text, prompt = encoder.decode(item), Prompt.of_ids(item, 1)
            return replace(prompt, id=index + 1, text=text, rendered=text, images=encoder.images)
        options = ReadOptions(rules=[reward.rule for reward in self._config.rewards if reward.rule])
        row = replace(row, options=options)
        return readers.prompts(row, encoder.of_row(row)).items[0]

    def _check_ids(self, ids: Sequence[object], room: int) -> None:
        size, limit = self._encoder.vocab_size, self._encoder.max_length
        for token in ids:
            if not (isinstance(token, int) and 0 <= token < size):
                raise BadRow(f"{token!r:.60} is not a token id in the vocabulary of {size}")
        if len(ids) + room > limit:
            raise BadRow(f"its {len(ids)} tokens are too many for data.max_length, {limit}")

    def sequences(self, items: Sequence[Any]) -> list[list[Tokens]]:
        def read(index: int, item: object) -> list[Tokens]:
            if isinstance(item, Sample):
                sequence = item.sequence(self.no_images)
                self._check_ids(sequence.ids.tolist(), room=0)
                return [sequence]
            row = self._row(index, item)
            reading = readers.demonstrations(row, self._encoder.of_row(row))
            if reading.cut:
                raise BadRow(f"it is longer than data.max_length, {self._encoder.max_length}")
            return [sequence for example in reading.items for sequence in example.sequences]

        return _read_each("samples", items, read)

    def policy_loss(self, temperature: float) -> trainer_pb2.PolicyLoss:
        return policy_loss(self._config.train, temperature)

    async def score(self, items: Sequence[Any]) -> list[float | None]:
        config, scorers = self._config, self._services.scorers
        if not config.rewards:
            raise InputError('the session has no scorers; give it settings={"rewards": [...]}')

        def read(index: int, item: object) -> reward_pb2.Sample:
            if not isinstance(item, Sample):
                row, prefix = self._row(index, item), config.data.response_prefix
                sample = sample_of_row(row, config.rewards, self._templates, prefix)
                sample.id = f"{index + 1}.{index}"
                return sample
            if item._prompt is None:
                raise BadRow("it has no text to score; give a dict with a prompt and a response")
            ending = self._encoder.stop_texts.get(item.token_ids[-1], "")
            sample = scorers.sample(str(index), item._prompt, item.text, ending)
            sample.token_ids.extend(item.token_ids)
            return sample

        samples = _read_each("samples", items, read)
        calls = (samples[i : i + CALL_SAMPLES] for i in range(0, len(samples), CALL_SAMPLES))
        scores = itertools.chain(*await together(map(scorers.score_samples, calls)))
        return [score.reward if score else None for score in scores]

    async def export(self, state: Path, folder: Path, destination: Path) -> None:
        trainer = self._services.session.trainers["trainer"]
        await trainer.export(state, folder, export_request(self._config, self._encoder))
        link_base(folder, self.model, destination)

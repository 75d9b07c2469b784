"""Trying each reward model's chat template on the data, before any model loads."""

from collections.abc import Callable, Iterable

from quartet.chat.samples import sample_of
from quartet.chat.scored_text import ScoredText
from quartet.client.types import Prompt
from quartet.errors import TemplateError
from quartet.pretrained import is_a, load_config, load_tokenizer
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.settings.deployment import ServicesConfig
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.types import Example


class RewardTemplates:
    def __init__(self, scorers: Iterable[RewardConfig], services: ServicesConfig) -> None:
        self._readers: dict[str, Callable[[pb.Sample], object]] = {}
        # A service that the user has started may have a model that this host has not.
        local = () if services.reward else scorers
        for name in filter(None, (reward.model for reward in local)):
            model, text = load_config(name), ScoredText(load_tokenizer(name))
            if text.template and not getattr(model, "reads_policy_text", False):
                by_step = is_a(model, "TokenClassification")
                self._readers[name] = text.in_two if by_step else text.whole

    def check(self, sample: pb.Sample) -> None:
        for name, read in self._readers.items():
            try:
                read(sample)
            except TemplateError as error:
                raise TemplateError(f"for the reward model {name}, {error}") from None

    def check_items(self, items: Iterable[Prompt | Example]) -> None:
        for item in items:
            prompt = item.prompt if isinstance(item, Example) else item
            if prompt and self._readers:
                self.check(sample_of(prompt.conversation, "An answer.", prompt=prompt.text))

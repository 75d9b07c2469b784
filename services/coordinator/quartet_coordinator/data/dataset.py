"""All the prompts of a run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from quartet.pretrained import load_config
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.rows import read_rows
from quartet_coordinator.data.tokens import PromptEncoder
from quartet_coordinator.types import Prompt


@dataclass(frozen=True)
class Dataset:
    train: Sequence[Prompt]
    held_out: Sequence[Prompt]
    stop_texts: Mapping[int, str]  # by token id

    @classmethod
    def load(cls, config: Config) -> Self:
        needs_answer = any(reward.rule for reward in config.rewards)
        paths = [Path(name) for name in (config.data.train, config.data.eval) if name]
        rows = [read_rows(path, config.data, needs_answer=needs_answer) for path in paths]
        encoder = PromptEncoder(config)
        for reward in config.rewards:
            if reward.model and not config.services.reward:
                load_config(reward.model)
        for name in filter(None, (config.model.critic, config.model.teacher)):
            encoder.check_reads_alike(name)
        train, *held_out = map(encoder.encode, paths, rows)
        return cls(train, held_out[0] if held_out else [], encoder.stop_texts)

    @property
    def max_length(self) -> int:
        return max(len(p.token_ids) + p.max_new_tokens for p in (*self.train, *self.held_out))

    @property
    def fingerprint(self) -> str:
        """Of the training prompts as the policy and the scorers get them."""
        digest = hashlib.sha256()
        for prompt in self.train:
            digest.update(f"{len(prompt.token_ids)} {prompt.label_json}\n".encode())
            digest.update(prompt.token_ids.tobytes())
        return digest.hexdigest()

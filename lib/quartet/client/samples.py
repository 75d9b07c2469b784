"""What a user's own loop holds of a response, and how it becomes a trainer's batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from quartet.batch import Batch, Floats
from quartet.client.rollout import Sampling
from quartet.client.types import Prompt, Tokens, Trajectory, joined
from quartet.errors import InputError

# This is a row as a data file has it, such as {"prompt": ..., "response": ...}.
Row = Mapping[str, Any]
# These are one number for each sample, or for each sample one number for each of its tokens.
PerToken = Sequence[float | Sequence[float]]


@dataclass(frozen=True)
class Sample:
    """This is one response. To train on ids of your own, give only the first two fields."""

    prompt_ids: list[int]
    token_ids: list[int]  # the response, with its stop token
    logprobs: list[float] = field(default_factory=list)  # after temperature, top-k and top-p
    text: str = ""  # the response, without its stop token
    stopped: bool = True  # False if it reached `max_new_tokens`
    temperature: float = 1.0
    policy_version: int = 0  # how many calls of `optim_step` its weights had had
    _prompt: Prompt | None = field(default=None, repr=False, compare=False)
    # Under top-k or top-p, these are the counts and ids of the tokens that could have been drawn.
    _kept: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(
        cls, prompt: Prompt, trajectory: Trajectory, sampling: Sampling, updates: Sequence[int]
    ) -> Self:
        """`updates` counts, for each version of the weights, the updates that it has had."""
        # Under top-k, greedy decoding reports only zeros.
        has_logprobs = sampling.temperature or not sampling.top_k
        kept = trajectory.kept_counts, trajectory.kept_ids
        return cls(
            prompt.token_ids.tolist(),
            trajectory.token_ids.tolist(),
            trajectory.logprobs.tolist() if has_logprobs else [],
            trajectory.text,
            trajectory.stopped,
            # Greedy decoding reports its log-probabilities at a temperature of 1.
            sampling.temperature or 1.0,
            updates[trajectory.policy_version],
            prompt,
            kept if has_logprobs and len(kept[0]) else None,
        )

    def sequence(self, no_images: bytes | None) -> Tokens:
        """`no_images` is what `Tokens.images` holds in this session if there are none."""
        for name in ("prompt_ids", "token_ids"):
            ids = getattr(self, name)
            if not (len(ids) and all(isinstance(i, int | np.integer) for i in ids)):
                raise InputError(f"a sample's {name} must be a list of token ids, and not empty")
        images = self._prompt.images if self._prompt else no_images
        return Tokens.of(self.prompt_ids, self.token_ids, images)


class SampleBatch:
    """It joins samples and rows. A row's conversation may take several sequences."""

    def __init__(self, items: Sequence[Sample | Row], sequences: Sequence[list[Tokens]]) -> None:
        self._items = items
        self._sequences = [sequence for item in sequences for sequence in item]
        self._lengths = [sum(int(s.mask.sum()) for s in item) for item in sequences]
        self.tokens = sum(self._lengths)

    @property
    def temperature(self) -> float:
        found = {item.temperature if isinstance(item, Sample) else 1.0 for item in self._items}
        if len(found) > 1:
            raise InputError("the samples have several temperatures; make one call for each")
        return found.pop()

    def batch(self, weight: float | None = None, **columns: Any) -> Batch:
        if weight is not None:
            columns["weights"] = np.full(len(self._sequences), weight, np.float32)
        return joined(self._sequences, **columns)

    def split(self, per_token: Floats) -> list[list[float]]:
        return [part.tolist() for part in np.split(per_token, np.cumsum(self._lengths)[:-1])]

    def column(self, name: str, values: PerToken | None) -> Floats:
        """Returns one number for each token. `name` is the argument that the values came in."""
        if not isinstance(values, Sequence | np.ndarray) or len(values) != len(self._lengths):
            raise InputError(
                f"{name} must have an entry for each of the {len(self._items)} samples"
            )
        parts = []
        for index, (value, length) in enumerate(zip(values, self._lengths, strict=True)):
            part = np.asarray(value)
            if part.shape not in ((), (length,)) or part.dtype.kind not in "biuf":
                raise InputError(
                    f"{name}[{index}] must be a number, or one for each of the sample's {length} "
                    f"tokens, not {value!r:.60}"
                )
            parts.append(np.broadcast_to(part.astype(np.float32), length))
            if not np.isfinite(parts[-1]).all():
                raise InputError(f"{name}[{index}] is not finite")
        return np.concatenate(parts)

    def old_logprobs(self, values: PerToken) -> Floats:
        """Returns the denominators of the probability ratio, if they can be that."""
        column, sampler = self.column("old_logprobs", values), self.sampler_columns()
        if any(n > 1 and not np.ndim(v) for v, n in zip(values, self._lengths, strict=True)):
            raise InputError("old_logprobs must have a number for each token, not for each sample")
        if "kept_ids" in sampler and not np.array_equal(column, sampler["sampler_logprobs"]):
            raise InputError(
                "under top_k or top_p the ratio is among the tokens that could have been drawn, so "
                "old_logprobs must be [sample.logprobs for sample in samples]"
            )
        return column

    def sampler_columns(self) -> dict[str, np.ndarray]:
        """Returns what the sampler reported, which the off-policy correction needs."""
        samples = [item for item in self._items if isinstance(item, Sample) and item.logprobs]
        kept = [sample._kept for sample in samples if sample._kept]
        if {len(samples), len(kept)} - {0, len(self._items)}:
            raise InputError(
                "only some of the samples have logprobs, or were drawn with top_k or top_p; make "
                "one call for each kind"
            )
        columns: dict[str, np.ndarray] = {}
        if samples:
            columns["sampler_logprobs"] = self.column("logprobs", [s.logprobs for s in samples])
        if kept:
            columns["kept_counts"], columns["kept_ids"] = map(
                np.concatenate, zip(*kept, strict=True)
            )
        return columns

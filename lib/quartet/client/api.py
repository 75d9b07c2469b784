"""The calls of a user's own loop, made on a `Session`. docs/own-loop.md is their manual."""

import asyncio
import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from quartet.batch import Batch, Floats
from quartet.client.folders import check_replaceable, deliver, read_manifest
from quartet.client.reference import BaseReference
from quartet.client.rollout import Sampling
from quartet.client.samples import PerToken, Row, Sample, SampleBatch
from quartet.client.session import Session
from quartet.client.trainer import TrainerClient
from quartet.client.types import Prompt, SampleRequest, Tokens, seeds
from quartet.errors import InputError, QuartetError
from quartet.rpc.peer import ServiceError
from quartet.v1 import trainer_pb2 as pb

# This is text, a conversation, a row as a data file has it, or token ids.
PromptInput = str | Sequence[Mapping[str, Any]] | Row | Sequence[int]


class Frontend(Protocol):
    """It does what needs the session's settings or its tokenizer."""

    folder: Path  # the trainer can read and write here
    seed: int
    model: str  # the starting point's folder or hub id
    identity: Mapping[str, object]  # what a checkpoint must have in common with this session
    no_images: bytes | None  # as in `Sample.sequence`

    def prompts(
        self, prompts: Sequence[PromptInput], options: Mapping[str, object]
    ) -> tuple[list[Prompt], int, Sampling]:
        """Returns the encoded prompts, the samples to draw from each, and how to draw them."""

    def sequences(self, items: Sequence[Sample | Row]) -> list[list[Tokens]]: ...

    def policy_loss(self, temperature: float) -> pb.PolicyLoss: ...

    async def score(self, items: Sequence[Sample | Row]) -> list[float | None]: ...

    async def export(self, state: Path, folder: Path, destination: Path) -> None: ...


def _check_list(name: str, items: object) -> None:
    if isinstance(items, str) or not isinstance(items, Sequence | np.ndarray):
        raise InputError(f"{name} must be a list, not a {type(items).__name__}")


def _check_amount(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise InputError(f"{name} must be a finite number of 0 or more, not {value!r:.60}")


async def _has_model(trainer: TrainerClient) -> bool:
    token = np.zeros(1, np.int32)
    with contextlib.suppress(ServiceError):
        await trainer.forward([Batch.of([(token, token)])], 1)
        return True
    return False


class SessionApi:
    def __init__(self, session: Session, frontend: Frontend) -> None:
        self._session, self._frontend = session, frontend
        self._lock = asyncio.Lock()  # the trainer takes calls in the order in which they are made
        self._sample_calls = 0
        self._fault = ""  # why the trainer has lost its weights, if it has
        # For each version of the weights, this is how many updates it has had. Versions only rise,
        # even on a restore, so that a sample that is under way never waits for one that is gone.
        self._updates = [0]
        self._begin_update()

    def _begin_update(self) -> None:
        # The first batch sets the weight of a token. That keeps a 16-bit gradient within range,
        # and `optim_step` corrects it once all the tokens have been counted.
        self._weight, self._tokens = 0.0, 0

    def _check_trainer(self) -> None:
        if self._fault:
            raise QuartetError(
                f"{self._fault}\nThe trainer has lost its weights. `restore` goes on from a `save`."
            )

    @contextlib.asynccontextmanager
    async def _trainer(self) -> AsyncIterator[TrainerClient]:
        async with self._lock:
            self._check_trainer()
            try:
                yield (trainer := self._session.trainers["trainer"])
            except ServiceError as error:
                if error.peer is trainer.peer and not await _has_model(trainer):
                    self._fault = str(error)
                    self._check_trainer()
                raise

    @contextlib.asynccontextmanager
    async def _changing_weights(self, trainer: TrainerClient) -> AsyncIterator[None]:
        """The new weights go to the replicas only when something is sampled."""
        await self._session.weights.hold()
        try:
            yield
            self._updates.append(trainer.updates)
            self._begin_update()
        finally:
            self._session.weights.release(len(self._updates) - 1)

    def _batch(self, samples: Sequence[Sample | Row]) -> SampleBatch:
        _check_list("samples", samples)
        if not len(samples):
            raise InputError("there are no samples")
        return SampleBatch(samples, self._frontend.sequences(samples))

    async def sample(
        self,
        prompts: Sequence[PromptInput],
        n: int | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> list[list[Sample]]:
        """Returns `n` samples for each prompt, from the weights of the last `optim_step`.

        What is left out comes from the `[rollout]` settings. A temperature of 0 is greedy. Each
        call draws new samples, unless it has the same `seed` as an earlier one.
        """
        _check_list("prompts", prompts)
        options: dict[str, object] = {"samples_per_prompt": n, "max_new_tokens": max_new_tokens}
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop": stop}
        encoded, n, sampling = self._frontend.prompts(
            prompts, {key: value for key, value in options.items() if value is not None}
        )
        call = (self._frontend.seed, "session", self._sample_calls) if seed is None else (seed,)
        if seed is None:
            self._sample_calls += 1
        requests = [SampleRequest(i, p, seeds(n, *call, i)) for i, p in enumerate(encoded)]
        sampling = replace(sampling, version=len(self._updates) - 1)
        self._check_trainer()
        await asyncio.shield(self._session.weights.catch_up())
        trajectories = iter(await self._session.sampler.answer(requests, sampling))
        return [
            [Sample.of(prompt, next(trajectories), sampling, self._updates) for _ in range(n)]
            for prompt in encoded
        ]

    async def score(self, samples: Sequence[Sample | Row]) -> list[float | None]:
        """Returns each sample's reward: the weighted sum of the session's `rewards`.

        It is None only where a scorer with `on_failure = "drop"` has failed.
        """
        _check_list("samples", samples)
        return await self._frontend.score(samples)

    async def logprobs(
        self, samples: Sequence[Sample | Row], model: Literal["policy", "reference"] = "policy"
    ) -> list[list[float]]:
        """Returns the log-probability of each response token, under the policy or the reference.

        They are over the whole vocabulary, at the temperature that the samples were drawn with.
        """
        if model not in ("policy", "reference"):
            raise InputError(f'model must be "policy" or "reference", not {model!r:.60}')
        batch = self._batch(samples)
        if model == "reference" and (reference := self._session.reference):
            return batch.split(await reference.logprobs(batch.batch(), batch.temperature))
        async with self._trainer() as trainer:
            if model == "reference":
                return batch.split(await self._reference_logprobs(trainer, batch))
            return batch.split(await trainer.forward([batch.batch()], batch.temperature))

    async def _reference_logprobs(self, trainer: TrainerClient, batch: SampleBatch) -> Floats:
        if not (self._session.reference or trainer.request.model.HasField("adapter")):
            raise InputError("the session was opened with reference=False")
        reference = self._session.reference or BaseReference(trainer)
        return await reference.logprobs(batch.batch(), batch.temperature)

    async def forward_backward(
        self,
        samples: Sequence[Sample | Row],
        loss: Literal["policy", "supervised", "custom"] = "policy",
        *,
        advantages: PerToken | None = None,
        old_logprobs: PerToken | None = None,
        kl_coef: float = 0.0,
        gradients: PerToken | None = None,
    ) -> dict[str, float]:
        """Adds the gradient of a loss on the response tokens to the next `optim_step`.

        - "policy" is the clipped policy gradient on `advantages`, plus `kl_coef` times the KL
          divergence from the reference. `old_logprobs` is the denominator of its ratio.
        - "supervised" is the negative log-likelihood.
        - "custom" takes `gradients`: your own loss's derivative by each of `logprobs`.

        Returns metrics such as `loss` and `entropy`, as means over this call's tokens.
        """
        given = {"advantages": advantages, "old_logprobs": old_logprobs, "gradients": gradients}
        used = {key for key, value in given.items() if value is not None}
        _check_amount("kl_coef", kl_coef)
        takes = {"policy": {"advantages", "old_logprobs", "kl_coef"}, "custom": {"gradients"}}
        if loss not in ("policy", "supervised", "custom"):
            raise InputError(f'loss must be "policy", "supervised" or "custom", not {loss!r:.60}')
        if unused := (used | ({"kl_coef"} if kl_coef else set())) - takes.get(loss, set()):
            raise InputError(f'{min(unused)} does not apply to loss="{loss}"')

        batch, columns = self._batch(samples), dict[str, Any]()
        spec = pb.StepSpec(supervised=pb.SupervisedLoss())
        if loss == "custom":
            # At a ratio of 1, the policy loss's derivative by a log-probability is -advantage.
            spec = pb.StepSpec(
                policy=pb.PolicyLoss(temperature=batch.temperature, clip_low=1, clip_high=1)
            )
            columns["advantages"] = -batch.column("gradients", gradients)
        elif loss == "policy":
            spec = pb.StepSpec(policy=self._frontend.policy_loss(batch.temperature))
            columns = batch.sampler_columns() | {
                "advantages": batch.column("advantages", advantages)
            }
            if "sampler_logprobs" not in columns:
                spec.policy.ClearField("correction")
            if old_logprobs is not None:
                columns["old_logprobs"] = batch.old_logprobs(old_logprobs)

        async with self._trainer() as trainer:
            if kl_coef:
                spec.policy.kl_coef = kl_coef
                columns["reference_logprobs"] = await self._reference_logprobs(trainer, batch)
            weight = self._weight or 1 / batch.tokens
            response = await trainer.forward_backward([batch.batch(weight, **columns)], spec)
            metrics = dict(sorted(response.metrics.items()))
            metrics["loss"] /= weight * batch.tokens
            self._weight, self._tokens = weight, self._tokens + batch.tokens
        if loss == "custom":
            # Only the caller knows its value.
            del metrics["loss"]
        return metrics | {"tokens": batch.tokens}

    async def optim_step(
        self, learning_rate: float, *, divide_by: float | None = None
    ) -> dict[str, float]:
        """Makes one update from the gradients that `forward_backward` has added up.

        Their sum is divided by the number of their tokens, or else by `divide_by`. Returns
        `grad_norm`, and `skipped`, which is 1 if the gradient was not finite and nothing changed.
        """
        _check_amount("learning_rate", learning_rate)
        _check_amount("divide_by", divide_by or 0)
        if divide_by == 0:
            raise InputError("divide_by must be above 0")
        async with self._trainer() as trainer:
            if not self._tokens:
                raise InputError("there is no gradient; call forward_backward first")
            scale = 1 / (self._weight * (divide_by or self._tokens))
            async with self._changing_weights(trainer):
                response = await trainer.optim_step(learning_rate, scale)
        return {**response.metrics, "skipped": int(not response.applied), "step": trainer.updates}

    @contextlib.contextmanager
    def _scratch(self, path: Path, verb: str) -> Iterator[Path]:
        """Yields a folder within the trainer's reach, for files on their way to or from `path`."""
        scratch = Path(tempfile.mkdtemp(dir=self._frontend.folder))
        # The trainer may run as another user of the same group.
        shutil.copymode(self._frontend.folder, scratch)
        try:
            yield scratch
        except OSError as error:
            raise QuartetError(f"cannot {verb} {path}: {error}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and the optimizer's state to a folder, for `restore`."""
        check_replaceable(folder := Path(path), "checkpoint")
        async with self._trainer() as trainer:
            if self._tokens:
                raise InputError("a checkpoint holds no gradients; call optim_step first")
            facts = {"model": self._frontend.identity, "sample_calls": self._sample_calls}
            with self._scratch(folder, "save to") as scratch:
                await trainer.save(scratch / "state", background=False)
                await asyncio.to_thread(deliver, scratch / "state", folder, "checkpoint", facts)

    async def restore(self, path: str | os.PathLike[str]) -> int:
        """Goes back to what `save` wrote, and returns how many updates that had made.

        Any gradients are dropped, and the samples that follow are those that followed the save.
        """
        if not (folder := Path(path)).exists():
            raise InputError(f"{folder} does not exist")
        manifest = read_manifest(folder)
        if manifest.get("kind") != "checkpoint" or manifest["format_version"] > 1:
            raise InputError(f"{folder} is not a folder that `save` of this release wrote")
        for key, value in self._frontend.identity.items():
            if (saved := manifest["model"].get(key)) != value:
                raise InputError(f"{folder} was saved with {key} {saved}, and this is {value}")
        async with self._lock:
            if self._fault or self._session.trainers["trainer"].peer.gone.is_set():
                self._fault = self._fault or "the trainer was lost"
                await self._session.reconnect_trainers(reload=True)
            trainer = self._session.trainers["trainer"]
            with self._scratch(folder, "restore") as scratch:
                same_disk = folder.stat().st_dev == scratch.stat().st_dev
                copy = os.link if same_disk else shutil.copyfile
                await asyncio.to_thread(
                    shutil.copytree, folder, scratch / "state", copy_function=copy
                )
                async with self._changing_weights(trainer):
                    await trainer.restore(scratch / "state")
            self._fault, self._sample_calls = "", manifest["sample_calls"]
        return trainer.updates

    async def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the model and its tokenizer to a folder, for `from_pretrained`."""
        check_replaceable(folder := Path(path), "export")
        if folder == Path(self._frontend.model):
            raise InputError(f"{folder} is the session's starting point; choose another path")
        async with self._trainer() as trainer:
            with self._scratch(folder, "export to") as scratch:
                await trainer.save(scratch / "state", background=False)
                await self._frontend.export(scratch / "state", scratch / "model", folder)
                await asyncio.to_thread(deliver, scratch / "model", folder, "export", {})

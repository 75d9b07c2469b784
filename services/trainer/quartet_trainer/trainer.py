"""One rank's share of an update or a forward pass."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from quartet.batch import Batch, Floats
from quartet.functions import Registry
from quartet.models.decoder import default_token_budget
from quartet.models.head import HeadLoss, TokenStats
from quartet.models.loading import named_weights
from quartet.models.packing import MicroBatch, find_trees, target_index
from quartet.models.policy import Policy
from quartet.telemetry.spans import span
from quartet.v1 import trainer_pb2 as pb
from quartet.weights.manifest import Manifest
from quartet.weights.route import BUCKET_BYTES
from quartet_trainer.average import WeightAverage
from quartet_trainer.critic import Critic, CriticLoss
from quartet_trainer.engine import Engine
from quartet_trainer.losses import (
    Targets,
    is_tokenwise,
    kl_estimate,
    policy_loss,
    users_objective,
    value_loss,
)
from quartet_trainer.ranks import Ranks

# Each pass holds collectives, so a rank with nothing left runs this, at no weight.
_IDLE_BATCH = Batch.of([(np.zeros(1, np.int32), np.zeros(1, np.int32))])
_IDLE_MICRO = find_trees(_IDLE_BATCH, share=False)


def _nothing(chunk: slice, stats: TokenStats) -> Tensor:
    return stats.logprobs.sum() * 0


class Trainer:
    def __init__(
        self, request: pb.TrainerServiceLoadRequest, ranks: Ranks, functions: Registry
    ) -> None:
        self.functions = functions
        self.request = request
        self.ranks = ranks
        self.updates = 0
        kind = Policy if request.head == pb.HEAD_POLICY else Critic
        with ranks.agreeing():
            self.network = kind.load(request.model, ranks.device)
        self._budget = request.micro_batch_tokens or default_token_budget(ranks.device)
        # Before ZeRO-3 empties the tensors.
        self._weights = named_weights(self.network.model)
        shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in self._weights.items()]
        self.manifest = Manifest.plan(shapes, BUCKET_BYTES[ranks.device.type])
        self.shapes = {name: list(p.shape) for name, p in self.network.named_parameters()}
        self.engine = Engine(self.network, request, ranks.size)
        decay = request.optimizer.ema_decay
        self.average = (
            WeightAverage(self.network, self.engine, decay, ranks.rank) if decay else None
        )

    @contextlib.contextmanager
    def _phase(self, name: str, micro: MicroBatch = ()) -> Iterator[None]:
        with span(name, **({"tokens": sum(t.tokens for t in micro)} if micro else {})) as phase:
            yield
            if phase.is_recording() and self.ranks.device.type == "cuda":
                # Or the span would end when the kernels have been queued, not when they have run.
                torch.cuda.current_stream().synchronize()

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        return self.network.decoder.plan(batch, self._budget, self.ranks.size)[self.ranks.rank]

    @torch.no_grad()
    def forward(self, batch: Batch, temperature: float) -> Floats:
        """Whole on rank 0."""
        outputs = np.zeros(batch.targets, np.float32)
        for micro in self._micro_batches(batch):
            if micro:
                with self._phase("forward", micro):
                    (values,) = self.engine.forward(batch, micro, temperature)
                outputs[target_index(batch, micro)] = values.cpu().numpy()
            else:
                self.engine.forward(_IDLE_BATCH, _IDLE_MICRO, 1.0)
        self.ranks.sum_to_first(outputs)
        return outputs

    def _loss(self, spec: pb.StepSpec, targets: Targets) -> HeadLoss | CriticLoss:
        if spec.HasField("value"):
            return lambda values: value_loss(values, targets, spec.value) @ targets.weights
        custom = spec.policy.HasField("function")
        own = users_objective(self.functions[spec.policy.function]) if custom else None

        def of(chunk: slice, stats: TokenStats) -> Tensor:
            return policy_loss(stats, targets[chunk], spec.policy, own) @ targets.weights[chunk]

        return HeadLoss(of, is_tokenwise(spec.policy))

    def step(self, batch: Batch, spec: pb.StepSpec) -> pb.StepResponse:
        """Its metrics are whole on rank 0."""
        if spec.policy.HasField("function"):
            with self.ranks.agreeing():
                self.functions[spec.policy.function].load()
        logprobs = np.zeros(batch.targets, np.float32)
        totals = np.zeros(3)  # loss, entropy and KL
        micro_batches = self._micro_batches(batch)
        for number, micro in enumerate(micro_batches, 1):
            last = number == len(micro_batches)
            if not micro:
                self.idle_pass(ends_update=last)
                continue
            index = target_index(batch, micro)
            targets = Targets.select(batch, index, self.ranks.device)
            with self._phase("forward", micro):
                *outputs, loss = self.engine.forward(
                    batch,
                    micro,
                    spec.policy.temperature,
                    self._loss(spec, targets),
                    ends_update=last,
                )
            with self._phase("backward", micro):
                self.engine.backward(loss)
            totals[0] += loss.item()
            if spec.HasField("policy"):
                stats = TokenStats(*outputs)
                logprobs[index] = stats.logprobs.cpu().numpy()
                totals[1] += stats.entropy.sum().item()
                if targets.reference_logprobs is not None:
                    log_ratio = stats.full_logprobs - targets.reference_logprobs
                    totals[2] += kl_estimate(log_ratio, pb.KL_ESTIMATOR_UNSPECIFIED).sum().item()
        with self._phase("optimizer"):
            norm = self.engine.step(spec.learning_rate)
        self.updates += 1
        if self.average is not None and math.isfinite(norm):
            self.average.update()

        self.ranks.sum_to_first(totals)
        metrics = {"loss": totals[0], "grad_norm": norm}
        if spec.HasField("policy"):
            metrics["entropy"] = totals[1] / batch.targets
        if batch.reference_logprobs is not None:
            metrics["kl"] = totals[2] / batch.targets
        if batch.sampler_logprobs is not None:
            self.ranks.sum_to_first(logprobs)
            gap = np.abs(logprobs - batch.sampler_logprobs)
            metrics["logprob_gap/mean"] = gap.mean(dtype=np.float64)
            metrics["logprob_gap/p99"] = np.quantile(gap, 0.99)
            metrics["logprob_gap/max"] = gap.max()
        return pb.StepResponse(applied=math.isfinite(norm), metrics=metrics)

    def idle_pass(self, *, ends_update: bool) -> None:
        loss = HeadLoss(_nothing) if isinstance(self.network, Policy) else lambda v: v.sum() * 0
        outputs = self.engine.forward(_IDLE_BATCH, _IDLE_MICRO, 1.0, loss, ends_update=ends_update)
        self.engine.backward(outputs[-1])

    def gathered_buckets(self) -> Iterator[dict[str, Tensor]]:
        """The manifest's buckets, each whole until the next. All ranks run through it."""
        for names, buckets in itertools.groupby(self.manifest.names):
            tensors = {name: self._weights[name] for name in names}
            with self.engine.gathered(tensors.values()):
                yield from (tensors for _ in buckets)

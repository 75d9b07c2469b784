"""One rank's share of an update or a forward pass."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quartet.batch import Batch, Floats
from quartet.errors import InputError
from quartet.functions import Registry
from quartet.kl import kl_estimate
from quartet.models.adapters import synced_weights
from quartet.models.decoder import default_token_budget
from quartet.models.dropout import AdapterDropout, dropping
from quartet.models.head import HeadLoss, TokenStats
from quartet.models.packing import MicroBatch, find_trees, target_index
from quartet.models.policy import Policy
from quartet.pretrained import adapter_of
from quartet.telemetry.spans import span
from quartet.v1 import trainer_pb2 as pb
from quartet.weights.manifest import Manifest
from quartet.weights.route import BUCKET_BYTES
from quartet_trainer.average import WeightAverage
from quartet_trainer.engine import Engine, join_deepspeed
from quartet_trainer.losses import make_loss, responses_together
from quartet_trainer.losses.diagnostics import update_diagnostics
from quartet_trainer.losses.targets import Targets
from quartet_trainer.mesh import Mesh
from quartet_trainer.network import build_network
from quartet_trainer.ranks import Ranks
from quartet_trainer.router import RouterLoss
from quartet_trainer.starting_policy import StartingPolicy
from quartet_trainer.update import OpenUpdate, PlannedBatch

# Each pass has collectives, so a rank that has no micro-batch left runs this one with zero loss.
_IDLE_BATCH = Batch.of([(np.zeros(1, np.int32), np.zeros(1, np.int32))])
_IDLE_MICRO = find_trees(_IDLE_BATCH, share=False)


def _zero_loss(chunk: slice, stats: TokenStats) -> Tensor:
    return stats.logprobs.sum() * 0


def _assigned_tensors(shapes: Mapping[str, list[int]], ranks: Ranks) -> set[str]:
    """Returns the tensors that this rank saves and averages, about as many bytes as any other."""
    loads, assigned = np.zeros(ranks.size), set()
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        rank = loads.argmin()
        loads[rank] += math.prod(shapes[name])
        if rank == ranks.rank:
            assigned.add(name)
    return assigned


class Trainer:
    def __init__(
        self, request: pb.TrainerServiceLoadRequest, ranks: Ranks, functions: Registry
    ) -> None:
        self.request, self.ranks, self._functions = request, ranks, functions
        self.update = OpenUpdate(1)
        self.mesh = mesh = Mesh(request.tensor_parallel or 1, request.sequence_parallel or 1)
        with ranks.sharing_errors():
            if not Path(request.shared_folder).is_dir():
                raise InputError(f"there is no {request.shared_folder}; mount the run's disk there")
        join_deepspeed()
        self.network = network = build_network(request, ranks, mesh)
        self.outputs = 1 if isinstance(network, Policy) else network.value.out_features
        budget = request.micro_batch_tokens or default_token_budget(ranks.device)
        self._budget = budget * mesh.sp_size
        self._router = RouterLoss(self.network.decoder, mesh) if request.router_coef else None
        self.weights = synced_weights(self.network.model)
        shapes = [(name, t.dtype, mesh.full_shape(t)) for name, t in self.weights.items()]
        self.manifest = Manifest.plan(shapes, BUCKET_BYTES[ranks.device.type])
        self.engine = Engine(self.network, request, ranks, mesh)
        continues = bool(adapter_of(request.model.name))
        self.start = StartingPolicy(network, self.engine, continues=continues)
        self._dropouts = [layer for layer in network.modules() if isinstance(layer, AdapterDropout)]
        self.shapes = {name: list(mesh.full_shape(p)) for name, p in self.engine.trained.items()}
        self.assigned_tensors = _assigned_tensors(self.shapes, ranks)
        decay = request.optimizer.ema_decay
        self.average = WeightAverage(self.engine, decay, self.assigned_tensors) if decay else None

    @contextlib.contextmanager
    def _phase(self, name: str, micro: MicroBatch = ()) -> Iterator[None]:
        with span(name, **({"tokens": sum(t.tokens for t in micro)} if micro else {})) as phase:
            yield
            if phase.is_recording() and self.ranks.device.type == "cuda":
                # The span would otherwise end once the kernels are queued, before they have run.
                torch.cuda.current_stream().synchronize()

    def _micro_batches(self, batch: Batch, *, together: int = 0) -> list[MicroBatch]:
        plan = self.network.decoder.plan(batch, self._budget, self.mesh.dp_size, together=together)
        return plan[self.mesh.dp_rank]

    def _reduce_to_rank0(self, array: np.ndarray) -> None:
        if not self.mesh.is_leader:
            array[:] = 0
        self.ranks.reduce_to_rank0(array)

    @torch.no_grad()
    def forward(self, batch: Batch, temperature: float) -> Floats:
        """Returns each target's outputs, which are complete only on rank 0."""
        outputs = np.zeros((batch.targets, self.outputs), np.float32)
        for micro in self._micro_batches(batch):
            if not micro:
                self.idle_pass()
                continue
            with self._phase("forward", micro):
                (values,) = self.engine.forward(batch, micro, temperature)
            outputs[target_index(batch, micro)] = values.view(-1, self.outputs).cpu().numpy()
        self._reduce_to_rank0(outputs)
        return outputs.ravel()

    def step(self, batch: Batch, spec: pb.StepSpec) -> pb.StepResponse:
        """Makes an update of one batch. Only rank 0's response is complete."""
        result = self.forward_backward(batch, pb.ForwardBackwardSpec(step=spec, last=True))
        response = pb.StepResponse(
            metrics=result.metrics, outputs=result.outputs, withheld=result.withheld
        )
        if not (spec.measure_only or result.withheld):
            stepped = self.optim_step(spec.learning_rate)
            response.applied = stepped.applied
            response.metrics.update(stepped.metrics)
        return response

    def forward_backward(
        self, batch: Batch, request: pb.ForwardBackwardSpec
    ) -> pb.ForwardBackwardResponse:
        """Adds a batch to the open update, or measures it. Only rank 0's response is complete."""
        spec, update = request.step, self.update
        if spec.policy.HasField("function"):
            with self.ranks.sharing_errors():
                self._functions[spec.policy.function].load()
        micro_batches = self._micro_batches(batch, together=responses_together(spec, batch))
        planned, metrics, slopes = PlannedBatch(batch, spec, micro_batches, request.index), {}, None
        # The router loss needs all of the update's tokens, so the gradient waits for `optim_step`.
        deferred = self._router and not (request.index == 0 and request.last)
        if self._router and (spec.measure_only or not deferred):
            metrics["router_loss"], slopes = self._count_routes(self._router, [planned])
        takes_gradient = not (spec.measure_only or deferred)
        with torch.set_grad_enabled(takes_gradient):
            outputs, totals = self._run_passes(planned, slopes, ends_update=request.last)
        self._reduce_to_rank0(outputs)
        if self.ranks.rank == 0:
            metrics |= update_diagnostics(outputs[:, 0], batch, spec)
        if not spec.measure_only:
            update.batches += 1
            update.has_last, update.has_gradient = request.last, takes_gradient
            update.router_slopes = slopes
            if self._router or self.engine.scaler:
                update.retained.append(planned)
            if self._is_gap_too_wide(metrics, spec.max_logprob_gap):
                update.withheld = True
                return pb.ForwardBackwardResponse(withheld=True, metrics=metrics)

        self._reduce_to_rank0(totals)
        metrics["loss"] = totals[0] + self.request.router_coef * metrics.get("router_loss", 0)
        if isinstance(self.network, Policy):
            metrics["entropy"] = totals[1] / batch.targets
        if batch.reference_logprobs is not None:
            metrics["kl"] = totals[2] / batch.targets
        returned = outputs.tobytes() if spec.return_outputs else b""
        return pb.ForwardBackwardResponse(metrics=metrics, outputs=returned)

    def optim_step(self, learning_rate: float, gradient_scale: float = 1) -> pb.OptimStepResponse:
        """Applies the open update's gradient, and opens the next update."""
        update, metrics = self.update, {}
        if self._router and not (update.has_gradient and gradient_scale == 1):
            self.discard_gradient()
            metrics["router_loss"], slopes = self._count_routes(self._router, update.retained)
            # The router loss is already a mean, so the scale must not shrink it.
            update.router_slopes = slopes / gradient_scale
            self._run_retained()
        else:
            self._end_accumulation()
        while True:
            if self.engine.scaler:
                metrics["loss_scale"] = self.engine.scaler.cur_scale
            with self._phase("optimizer"):
                metrics["grad_norm"] = self.engine.step(learning_rate, gradient_scale)
            applied = math.isfinite(metrics["grad_norm"])
            if applied or metrics.get("loss_scale", 1) <= 1:
                break
            # An overflow has halved the loss scale. The batches run again, so that none is lost.
            self._run_retained()
        if self.average is not None and applied:
            self.average.update()
        self.update = OpenUpdate(update.number + 1)
        return pb.OptimStepResponse(applied=applied, metrics=metrics)

    def discard_gradient(self) -> None:
        if self.update.has_gradient:
            self._end_accumulation()
            self.engine.discard_gradient()
            self.update.has_gradient = False

    def _end_accumulation(self) -> None:
        """DeepSpeed reduces the gradient only in a pass that it knows to be the update's last."""
        if not self.update.has_last:
            self.idle_pass(ends_update=True)

    def _run_retained(self) -> None:
        retained, slopes = self.update.retained, self.update.router_slopes
        for planned in retained:
            self._run_passes(planned, slopes, ends_update=planned is retained[-1])

    def _is_gap_too_wide(self, metrics: Mapping[str, float], limit: float) -> bool:
        """Only rank 0 has the gap, and all ranks must come to the same decision."""
        too_wide = metrics.get("logprob_gap/mean", 0) > limit
        return limit > 0 and any(self.ranks.gather_text("too wide" if too_wide else ""))

    @torch.no_grad()
    def _count_routes(
        self, router: RouterLoss, batches: list[PlannedBatch]
    ) -> tuple[float, Tensor]:
        for planned in batches:
            for micro in planned.micro_batches:
                if micro:
                    self.engine.forward(planned.batch, micro, 1.0)
                else:
                    self.idle_pass()
                router.count(idle=not micro)
        return router.loss_and_slopes()

    def _run_passes(
        self, planned: PlannedBatch, router_slopes: Tensor | None, *, ends_update: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the outputs of this rank's micro-batches, and their sums of loss, entropy and KL.

        It also runs the backward passes, if gradients are enabled.
        """
        batch, spec, takes_gradient = planned.batch, planned.spec, torch.is_grad_enabled()
        parts, totals = [], torch.zeros(3, dtype=torch.float64, device=self.ranks.device)
        for number, micro in enumerate(planned.micro_batches, 1):
            last = takes_gradient and ends_update and number == len(planned.micro_batches)
            if not micro:
                self.idle_pass(ends_update=last)
                continue
            index = target_index(batch, micro)
            targets = Targets.select(batch, index, self.ranks.device)
            arguments = batch, micro, spec.policy.temperature or 1.0
            objective = make_loss(spec, targets, self._functions)
            if self.engine.scaler and isinstance(objective, HeadLoss):
                objective = replace(objective, scale=self.engine.scaler.cur_scale)
            # The ranks that divide a matrix have the same inputs, and must drop the same.
            tokens_rank = self.ranks.rank // self.mesh.tp_size
            place = self.update.number, planned.index, number, tokens_rank
            seed = zlib.crc32(repr((self.request.seed, *place)).encode())
            with dropping(self._dropouts if takes_gradient else (), seed):
                with self._phase("forward", micro):
                    *results, loss = self.engine.forward(*arguments, objective, ends_update=last)
                if takes_gradient:
                    router_loss = self._router.last_pass_loss(router_slopes) if self._router else 0
                    with self._phase("backward", micro):
                        self.engine.backward(loss + self.request.router_coef * router_loss)
            parts.append((index, results[0].detach()))
            totals[0] += loss.detach()
            if isinstance(self.network, Policy):
                stats = TokenStats(*results)
                totals[1] += stats.entropy.sum()
                if targets.reference_logprobs is not None:
                    log_ratio = stats.full_logprobs - targets.reference_logprobs
                    totals[2] += kl_estimate(log_ratio, "k3").sum()
        # Reading a result waits for the GPU, which would idle while the next pass is prepared.
        outputs = np.zeros((batch.targets, self.outputs), np.float32)
        for index, part in parts:
            outputs[index] = part.view(-1, self.outputs).cpu().numpy()
        return outputs, totals.cpu().numpy()

    def idle_pass(self, *, ends_update: bool = False) -> None:
        # Left to the backward pass, a scale past float16's range would turn the zeros into NaN.
        scale = self.engine.scaler.cur_scale if self.engine.scaler else 1
        is_policy = isinstance(self.network, Policy)
        loss = HeadLoss(_zero_loss, scale=scale) if is_policy else lambda values: values.sum() * 0
        outputs = self.engine.forward(_IDLE_BATCH, _IDLE_MICRO, 1.0, loss, ends_update=ends_update)
        if torch.is_grad_enabled():
            self.engine.backward(outputs[-1])

    def gathered_buckets(self) -> Iterator[dict[str, Tensor]]:
        """Yields each bucket's full tensors, valid until the next bucket. All ranks iterate."""
        for names, buckets in itertools.groupby(self.manifest.names):
            tensors = {name: self.weights[name] for name in names}
            with self.engine.gathered(tensors.values()):
                full = {name: self.mesh.gather(shard, shard) for name, shard in tensors.items()}
                yield from (full for _ in buckets)

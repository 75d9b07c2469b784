"""Turning settings into the typed requests that the services take."""

import asyncio
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from quartet.client.upload import upload_model
from quartet.model_files import fingerprint
from quartet.pretrained import adapter_of, load_config
from quartet.rpc.peer import Peer
from quartet.saved_adapter import OUTPUT
from quartet.v1 import reward_pb2, rollout_pb2, trainer_pb2, types_pb2
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.cluster.adapter_folder import with_base
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.model import ModelConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.fit import TRAINERS, MemoryPlan
from quartet_coordinator.sizing.memory import TrainerLayout
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import Workload, colocated_length
from quartet_coordinator.storage.provenance import pinned

T = TypeVar("T")


def _unless_auto(setting: T | str) -> T | None:
    return None if isinstance(setting, str) else setting


async def model_spec(
    peer: Peer, name: str, settings: ModelConfig, shared: Path | None = None
) -> types_pb2.ModelSpec:
    """Names a model for `peer`. A folder that the peer's host lacks is sent to it first."""
    label = settings.precision.replace("auto", "unspecified").upper()
    precision = types_pb2.Precision.Value(f"PRECISION_{label}")
    spec = types_pb2.ModelSpec(precision=precision, raw_scores=settings.raw_scores)
    spec.trust_remote_code = settings.trust_remote_code
    if adapter := await asyncio.to_thread(adapter_of, name):
        base = await model_spec(peer, adapter.base, settings)
        is_folder = bool(base.fingerprint)
        folder = await asyncio.to_thread(
            with_base, adapter, base.name, is_folder=is_folder, shared=shared
        )
        key = await asyncio.to_thread(fingerprint, folder)
        spec.name = await upload_model(peer, folder, key)
        spec.fingerprint = hashlib.sha256(f"{key}{base.fingerprint}".encode()).hexdigest()
    elif Path(name).is_dir():
        spec.fingerprint = await asyncio.to_thread(fingerprint, Path(name))
        spec.name = await upload_model(peer, Path(name), spec.fingerprint)
    else:
        spec.name = await asyncio.to_thread(pinned, name)
    return spec


async def _policy_spec(peer: Peer, name: str, config: Config) -> types_pb2.ModelSpec:
    shared = Path(config.run.dir, "cache") if peer.role in TRAINERS else None
    model, spec = config.model, await model_spec(peer, name, config.model, shared)
    spec.four_bit, spec.sees = model.four_bit, config.data.has_images
    spec.special_tokens.extend(model.special_tokens)
    if model.has_adapter or adapter_of(name):
        spec.adapter.rank, spec.adapter.alpha = model.new_adapter
        spec.adapter.rslora, spec.adapter.dropout = model.lora_rslora, model.lora_dropout
        # A critic has a head of its own in place of the output layer.
        unused = rf"{OUTPUT}$" if peer.role == "critic" else "^$"
        spec.adapter.targets.extend(t for t in model.lora_targets if not re.search(unused, t))
        whole = (module for module in model.lora_whole_modules if not re.search(unused, module))
        spec.adapter.whole_modules.extend(whole)
        spec.adapter.tokens.extend(config.tokens.trained)
    return spec


async def frozen_request(peer: Peer, role: str, config: Config) -> reward_pb2.LoadReferenceRequest:
    name = getattr(config.model, role) or config.model.name
    spec = await _policy_spec(peer, name, config)
    spec.ClearField("adapter")
    # The reference is the policy's starting point, so it is rounded in the same way.
    spec.four_bit &= name == config.model.name
    return reward_pb2.LoadReferenceRequest(model=spec)


async def trainer_request(
    peer: Peer, config: Config, outputs: Sequence[str], layout: TrainerLayout | None = None
) -> trainer_pb2.TrainerServiceLoadRequest:
    """`outputs` names a reward model's heads. Without a `layout`, the trainer chooses one."""
    train, is_policy = config.train, peer.role != "critic"
    name = config.model.name if is_policy else config.model.critic or config.model.name
    request = trainer_pb2.TrainerServiceLoadRequest(
        model=await _policy_spec(peer, name, config),
        head=ALGORITHMS[config.algorithm].head if is_policy else trainer_pb2.HEAD_VALUE,
        outputs=outputs,
        shared_folder=str(Path(config.run.dir, "logs")),
        seed=config.run.seed % 2**63,
        optimizer=trainer_pb2.OptimizerSpec(
            beta1=train.adam_beta1,
            beta2=train.adam_beta2,
            epsilon=train.adam_epsilon,
            weight_decay=train.weight_decay,
            max_grad_norm=train.max_grad_norm,
            muon_momentum=train.muon_momentum if train.optimizer == "muon" else 0,
            ema_decay=(train.ema_decay or 0) if is_policy else 0,
        ),
        activation_checkpointing=_unless_auto(train.activation_checkpointing),
        freeze_vision=config.model.freeze_vision,
        tensor_parallel=train.tensor_parallel,
        sequence_parallel=train.sequence_parallel,
        router_coef=train.router_coef if Shape.of(load_config(name)).experts else 0,
    )
    if layout:
        offload = layout.offload.replace("none", "unspecified").upper()
        request.offload = trainer_pb2.Offload.Value(f"OFFLOAD_{offload}")
        request.zero_stage, request.kept_layers = layout.zero_stage, layout.kept_layers
        request.micro_batch_tokens = layout.micro_batch_tokens
    return request


async def rollout_requests(
    peer: Peer, workload: Workload, max_length: int, memory: MemoryPlan, gpus: int
) -> list[rollout_pb2.RolloutServiceLoadRequest]:
    """Returns the policy's request, followed by those of the frozen models beside it."""
    config, rollout = workload.config, workload.config.rollout
    label = rollout.engine.replace("auto", "unspecified").upper()
    engine = rollout_pb2.Engine.Value(f"ENGINE_{label}")
    policy = rollout_pb2.RolloutServiceLoadRequest(
        model=await _policy_spec(peer, config.model.name, config),
        engine=rollout_pb2.ENGINE_TORCH if workload.sync_obstacle else engine,
        max_length=max_length,
        gpu_memory_fraction=max(0.01, memory.replica_share - sum(memory.colocated_shares.values())),
        top_k=rollout.kept_tokens,
        top_p=rollout.top_p,
        tensor_parallel=_unless_auto(rollout.tensor_parallel) or gpus // rollout.pipeline_parallel,
        pipeline_parallel=rollout.pipeline_parallel,
        speculative_tokens=rollout.speculative_tokens if rollout.speculate else 0,
        engine_args_json=json.dumps(rollout.engine_args),
        sleeps=memory.sleeps,
    )
    if rollout.speculate and rollout.speculate != "ngram":
        policy.draft.CopyFrom(await model_spec(peer, rollout.speculate, config.model))
    return [policy] + [
        rollout_pb2.RolloutServiceLoadRequest(
            model=await model_spec(peer, frozen.model, config.model),
            engine=engine,
            max_length=colocated_length(frozen),
            gpu_memory_fraction=memory.colocated_shares.get(frozen.name, 1),
            sleeps=memory.sleeps,
            frozen=frozen.name,
        )
        for frozen in config.colocated_models
    ]


def export_request(config: Config, encoder: Encoder) -> trainer_pb2.ExportRequest:
    """Returns an export's settings. The trainer's client adds the paths."""
    data, template = config.data, None
    if data.chat is False and ALGORITHMS[config.algorithm].head != trainer_pb2.HEAD_POLICY:
        # A scorer would apply the template, and the model has not been trained with it.
        template = ""
    elif data.chat_template:
        template = str(encoder.tokenizer.chat_template)
    return trainer_pb2.ExportRequest(
        adapter_only=config.model.save == "adapter",
        without_opening=not data.opening_tokens,
        step_separator=data.step_separator,
        chat_template=template,
        stop_token_ids=list(encoder.stop_texts),
    )

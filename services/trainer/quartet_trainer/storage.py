"""Saving a trainer's state and restoring it. All ranks take part, and each writes a share."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError

from quartet.errors import DamagedError, summary
from quartet.host_memory import host_memory
from quartet_trainer.ranks import Ranks
from quartet_trainer.state_files import Index, State, StateWriter
from quartet_trainer.trainer import Trainer
from quartet_trainer.update import OpenUpdate

_FILE_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
# A host's ranks may together fill this share of its free memory with state that is not yet written.
_BACKGROUND_SHARE = 0.5
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter")


def _keys(trainer: Trainer, applied_updates: int) -> list[str]:
    moments = ["exp_avg", "exp_avg_sq"] if applied_updates else []
    return ["weight", *moments, *(["average"] if trainer.average else [])]


def save(trainer: Trainer, folder: Path, *, background: bool) -> Future[None]:
    """Returns once training may go on. The result is done when the state is on disk."""
    engine, ranks = trainer.engine, trainer.ranks
    limit = _FILE_BYTES[ranks.device.type]
    local_ranks = sum(device.host == ranks.devices[ranks.rank].host for device in ranks.devices)
    spare_bytes = host_memory().available * _BACKGROUND_SHARE / local_ranks if background else 0
    writer = StateWriter(folder, ranks.rank, int(spare_bytes // (2 * limit)))
    pending: dict[str, torch.Tensor] = {}
    for name, parameter in engine.trained.items():
        for key in _keys(trainer, engine.applied_updates):
            if trainer.average and key == "average":
                tensor = trainer.average.weights.get(name)
            else:
                tensor = engine.read_state(parameter, key)
            if tensor is not None and name in trainer.assigned_tensors:
                pending[f"{key}/{name}"] = tensor.to("cpu", copy=True).contiguous()
                if sum(copy.nbytes for copy in pending.values()) >= limit:
                    writer.add(pending)
                    pending = {}
    if pending:
        writer.add(pending)
    index = Index(
        updates=trainer.update.number - 1,
        applied_updates=engine.applied_updates,
        scaler={key: getattr(engine.scaler, key) for key in _SCALER_FIELDS if engine.scaler},
    )
    return ThreadPoolExecutor(1, "commit").submit(_commit, writer, index, folder, ranks)


def _commit(writer: StateWriter, index: Index, folder: Path, ranks: Ranks) -> None:
    outcome: dict[str, int] | str
    try:
        outcome = writer.finish()
    except (OSError, SafetensorError) as error:
        outcome = summary(error)
    parts = [json.loads(part) for part in ranks.gather_in_background(json.dumps(outcome).encode())]
    failures = [part for part in parts if isinstance(part, str)]
    if ranks.rank == 0 and not failures:
        files = {name: checksum for part in parts for name, checksum in part.items()}
        try:
            index.model_copy(update={"files": files}).write(folder)
        except OSError as error:
            failures.append(summary(error))
    if failures:
        raise DamagedError(f"cannot write to {folder}: {failures[0]}")


def restore(trainer: Trainer, folder: Path) -> None:
    engine, ranks = trainer.engine, trainer.ranks
    with ranks.sharing_errors():
        state = State(folder, ranks.rank, ranks.size)
        keys = _keys(trainer, state.index.applied_updates)
        # An older text-only run also saved the vision towers, which are now frozen.
        frozen = {name for name, _ in trainer.network.named_parameters()} - trainer.shapes.keys()
        saved = {k: shape for k, shape in state.shapes.items() if k.partition("/")[2] not in frozen}
        if saved != {f"{k}/{n}": shape for n, shape in trainer.shapes.items() for k in keys}:
            raise DamagedError(f"the state in {folder} belongs to another model")
    trainer.discard_gradient()
    if not engine.applied_updates:
        # Adam creates its moments in its first step.
        trainer.idle_pass(ends_update=True)
        engine.step(learning_rate=0)
    for name, parameter in engine.trained.items():
        for key in _keys(trainer, True):
            value = state[f"{key}/{name}"] if key in keys else torch.zeros(trainer.shapes[name])
            if key != "average":
                engine.write_state(parameter, key, value.to(ranks.device))
            elif trainer.average and name in trainer.assigned_tensors:
                trainer.average.weights[name].copy_(value)
    if engine.scaler:
        vars(engine.scaler).update(state.index.scaler)
    # The call returns only once every rank has read the files, which may then be removed.
    with ranks.sharing_errors():
        engine.set_applied_updates(state.index.applied_updates)
    trainer.update = OpenUpdate(state.index.updates + 1)

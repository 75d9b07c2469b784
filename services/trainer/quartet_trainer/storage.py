"""A trainer's state on disk, for resuming.

The state is whole tensors under their names, so it does not depend on ranks or ZeRO stage, and
nothing in it is pickled.
"""

import contextlib
import json
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from quartet.errors import DamagedError, summary
from quartet.files import write_durably
from quartet_trainer.trainer import Trainer

_FILE_BYTES = 256 << 20


def _keys(trainer: Trainer, applied_updates: int) -> list[str]:
    moments = ["exp_avg", "exp_avg_sq"] if applied_updates else []
    return ["weight", *moments, *(["average"] if trainer.average else [])]


def save(trainer: Trainer, folder: Path) -> None:
    engine, writes = trainer.engine, trainer.ranks.rank == 0
    if writes:
        folder.mkdir(parents=True, exist_ok=True)
    files: list[str] = []
    pending: dict[str, torch.Tensor] = {}

    def flush() -> None:
        files.append(f"state-{len(files):05}.safetensors")
        write_durably(folder / files[-1], safetensors.torch.save(pending))
        pending.clear()

    for name, parameter in trainer.network.named_parameters():
        for key in _keys(trainer, engine.applied_updates):
            if trainer.average and key == "average":
                tensor = trainer.average.weights.get(name)
            else:
                tensor = engine.read_state(parameter, key)
            if writes and tensor is not None:
                if sum(t.nbytes for t in pending.values()) >= _FILE_BYTES:
                    flush()
                pending[f"{key}/{name}"] = tensor.cpu().contiguous()
    if writes:
        flush()
        index = {
            "updates": trainer.updates,
            "applied_updates": engine.applied_updates,
            "files": files,
        }
        write_durably(folder / "index.json", json.dumps(index).encode())


def restore(trainer: Trainer, folder: Path) -> None:
    engine = trainer.engine
    with contextlib.ExitStack() as stack:
        with trainer.ranks.agreeing():
            try:
                index = json.loads((folder / "index.json").read_bytes())
                files = [
                    stack.enter_context(safe_open(folder / name, "pt")) for name in index["files"]
                ]
                updates, applied = int(index["updates"]), int(index["applied_updates"])
            except (OSError, ValueError, KeyError, SafetensorError) as error:
                raise DamagedError(
                    f"cannot read the state in {folder}: {summary(error)}"
                ) from error
            holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118
            found = {name: file.get_slice(name).get_shape() for name, file in holders.items()}
            if found != {
                f"{k}/{n}": shape
                for n, shape in trainer.shapes.items()
                for k in _keys(trainer, applied)
            }:
                raise DamagedError(f"the state in {folder} belongs to another model")

        if not engine.applied_updates:
            # Adam's moments come into being with its first step.
            trainer.idle_pass(ends_update=True)
            engine.step(learning_rate=0)
        for name, parameter in trainer.network.named_parameters():
            for key in _keys(trainer, True):
                stored = f"{key}/{name}"
                value = (
                    holders[stored].get_tensor(stored)
                    if stored in holders
                    else torch.zeros(trainer.shapes[name])
                )
                if key != "average":
                    engine.write_state(parameter, key, value.to(trainer.ranks.device))
                elif trainer.average and name in trainer.average.weights:
                    trainer.average.weights[name].copy_(value)
    engine.set_applied_updates(applied)
    trainer.updates = updates

"""`quartet export`: a checkpoint as a Hugging Face folder. The run may be live."""

import os
import shutil
import tempfile
from pathlib import Path

from quartet.errors import InputError
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.commands.running import run_logged
from quartet_coordinator.config.schema import Config, GpuPlan, Ray, Services
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.launch.cluster import start_cluster
from quartet_coordinator.launch.placement import Placement
from quartet_coordinator.run.checkpoints import Checkpoints, Progress
from quartet_coordinator.run.folder import RunFolder
from quartet_coordinator.terminal import say


def _for_one_cpu(config: Config, folder: Path) -> Config:
    """So that it takes nothing from a run that is going on."""
    changes = {
        "run": config.run.model_copy(update={"dir": str(folder)}),
        "train": config.train.model_copy(update={"zero_stage": "auto", "loss": None}),
        "services": Services(),
        "gpus": GpuPlan(),
        "ray": Ray(),
    }
    return config.model_copy(update=changes).for_job("export")


async def _export(config: Config, progress: Progress, work: RunFolder) -> None:
    async with start_cluster(config, [Placement("trainer")], work) as cluster:
        trainer = TrainerClient(cluster.peers["trainer"][0])
        await trainer.load(config, progress.heads)
        await trainer.restore(work.checkpoints)
        await trainer.export(work.model, Encoder(config), progress.reward_offsets)


def export(run: Path, out: Path, step: int | None) -> None:
    folder = RunFolder(run.resolve())
    checkpoints = Checkpoints(folder.checkpoints, keep=1)
    if not (steps := checkpoints.steps):
        raise InputError(f"{run} has no checkpoint; if it has stages, name one's folder")
    if step is not None and step not in steps:
        raise InputError(f"{run} has checkpoints of the steps {', '.join(map(str, steps))} only")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists; choose another --out")
    progress = checkpoints.read(steps[-1] if step is None else step)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        work = RunFolder(Path(tempfile.mkdtemp(prefix=".export-", dir=out.parent)).resolve())
        try:
            # Copied, since a live run prunes its checkpoints.
            shutil.copytree(checkpoints.folder(progress.step) / "trainer", work.checkpoints)
            config = _for_one_cpu(folder.stored_config(), work.path)
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            run_logged(work, lambda: _export(config, progress, work))
        finally:
            shutil.rmtree(work.checkpoints, ignore_errors=True)
        work.model.rename(out)
    except OSError as error:
        raise InputError(f"cannot export to {out}: {error}") from error
    shutil.rmtree(work.path)
    say(f"The model of step {progress.step} is in {out}")

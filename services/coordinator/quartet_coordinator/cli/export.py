"""`quartet export`: a checkpoint as a Hugging Face folder. The run may be live."""

import os
import shutil
import tempfile
from pathlib import Path

from quartet.client.trainer import TrainerClient
from quartet.errors import InputError
from quartet.remote_code import trust_code
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.cluster.cluster import start_cluster
from quartet_coordinator.cluster.requests import export_request, trainer_request
from quartet_coordinator.config.run_names import RunName
from quartet_coordinator.console import say
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.deployment import RayConfig, ServicesConfig
from quartet_coordinator.settings.model import TokenPlan
from quartet_coordinator.settings.schema import Config, EvalConfig
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.workload import StepShape, Workload
from quartet_coordinator.storage.adapter_base import link_base
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.folder import RunFolder, link_tree
from quartet_coordinator.storage.model_card import write_card
from quartet_coordinator.storage.provenance import revisions


def _for_one_cpu(config: Config, folder: Path, adapter: bool | None) -> Config:
    """Returns a config for one CPU, so that the export takes nothing from a live run."""
    save = {None: config.model.save, True: "adapter", False: "merged"}[adapter]
    config = config.changed(run={"dir": str(folder)}, model={"save": save}, train={"loss": None})
    return config.model_copy(update={"services": ServicesConfig(), "ray": RayConfig()})


def _only_the_policy(config: Config) -> Config:
    """An export needs none of the run's other models, so they may have changed."""
    config = config.changed(model=dict.fromkeys(["reference", "critic", "teacher"]))
    return config.model_copy(update={"rewards": [], "frozen": [], "eval": EvalConfig()})


async def _export(config: Config, state: RunState, scratch: RunFolder) -> None:
    workload = Workload(config, StepShape.of(config, 1, 1), {"trainer"}, {}, [])
    async with start_cluster(workload, [Placement("trainer")], scratch) as cluster:
        (peer,) = cluster.peers("trainer")
        trainer = TrainerClient(peer, await trainer_request(peer, config, state.heads))
        options = export_request(config, Encoder.of(config))
        options.reward_offsets.extend(state.reward_offsets)
        await trainer.export(scratch.checkpoints, scratch.model, options)


def export(run: Path, out: Path, step: int | None, adapter: bool | None, *, best: bool) -> None:
    if step is None and not RunFolder(run).checkpoints.exists():
        name = RunName.parse(str(run))
        run, step = Path(name.run), name.step
    folder = RunFolder(run.resolve())
    checkpoints = Checkpoints(folder.checkpoints, keep=1)
    if not (steps := checkpoints.steps):
        raise InputError(f"{run} has no checkpoint; if it has stages, name one's folder")
    if best:
        if step is not None or not (best_metric := checkpoints.best()):
            raise InputError("--best needs a run that was evaluated, and no --step")
        step = best_metric.step
    if step is not None and step not in steps:
        raise InputError(f"{run} has checkpoints of the steps {', '.join(map(str, steps))} only")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists; choose another --out")
    state, stored = checkpoints.read(steps[-1] if step is None else step), folder.stored_config()
    if adapter and not stored.model.has_adapter:
        raise InputError(f"{run} trained the whole model, so it has no adapter")
    trust_code(stored.model.trust_remote_code)
    revisions(_only_the_policy(stored), folder.moves(stored).of_keys(state.models))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = RunFolder(Path(tempfile.mkdtemp(prefix=".export-", dir=out.parent)).resolve())
        try:
            # The files are linked or copied, since a live run prunes its checkpoints.
            link_tree(checkpoints.folder(state.step) / "trainer", scratch.checkpoints)
            config = _for_one_cpu(stored, scratch.path, adapter)
            config = config.with_tokens(TokenPlan(trained=state.trained_tokens))
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            run_logged(scratch, lambda: _export(config, state, scratch))
        finally:
            shutil.rmtree(scratch.checkpoints, ignore_errors=True)
        write_card(scratch.model, folder, state)
        link_base(scratch.model, stored.model.name, out)
        scratch.model.rename(out)
    except OSError as error:
        raise InputError(f"cannot export to {out}: {error}") from error
    shutil.rmtree(scratch.path)
    say(f"The model of step {state.step} is in {out}")
    if state.heads and not state.reward_offsets:
        say("Its scores are not centred: a reward model's offsets are measured when its run ends.")

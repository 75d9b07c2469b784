"""Everything that can be known and checked before a model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.gpus import visible_gpus
from quartet.rpc.credentials import Tls
from quartet_coordinator.clients.scoring import check_custom
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.schedule import Schedule
from quartet_coordinator.launch.addresses import check_addresses, given_addresses
from quartet_coordinator.launch.placement import Placement, place
from quartet_coordinator.learner import LearnerState
from quartet_coordinator.run.checkpoints import Checkpoints, Progress
from quartet_coordinator.run.folder import RunFolder


@dataclass(frozen=True)
class Plan:
    config: Config
    folder: RunFolder
    placements: Sequence[Placement]
    dataset: Dataset
    schedule: Schedule
    checkpoints: Checkpoints

    @classmethod
    def make(cls, config: Config) -> Self:
        folder = RunFolder(Path(config.run.dir))
        folder.check(config)
        placements = [] if config.ray.address else place(config, len(visible_gpus()))
        if config.ray.address and find_spec("ray") is None:
            raise InputError("[ray] needs Ray, from Quartet's `ray` extra")
        check_addresses(config)
        Tls.from_environment()
        for reward in config.rewards:
            check_custom(reward)
        if config.train.estimator:
            FunctionFile.read(config.train.estimator).load()
        dataset = Dataset.load(config)
        checkpoints = Checkpoints(folder.checkpoints, config.train.keep_checkpoints)
        return cls(
            config, folder, placements, dataset, Schedule(dataset.train, config), checkpoints
        )

    def starting_point(self) -> Progress:
        path, fingerprint = self.folder.path, self.dataset.fingerprint
        progress = self.checkpoints.latest()
        if progress is None:
            if self.folder.model.exists() and not self.folder.checkpoints.exists():
                raise InputError(
                    f"{path} holds a trained model but no checkpoint to go on from; "
                    "choose another run.dir"
                )
            return Progress(
                data_fingerprint=fingerprint,
                learner=LearnerState(kl_coef=self.config.train.kl_coef),
            )
        if progress.data_fingerprint != fingerprint:
            raise InputError(
                f"{self.config.data.train} has changed since {path} was trained on it; "
                "restore it, or choose another run.dir"
            )
        if self.steps(progress) < progress.step:
            raise InputError(
                f"{path} is already at step {progress.step}, past the end that is asked for"
            )
        return progress

    def steps(self, start: Progress) -> int:
        return self.schedule.steps(start.step, start.position - len(start.untrained))

    def describe(self, start: Progress) -> list[str]:
        config, rollout, prompts = self.config, self.config.rollout, self.dataset.train
        held_out = f" and {len(self.dataset.held_out)} held out" if self.dataset.held_out else ""
        lines = [
            f"method   {config.algorithm} on {config.model.name}, {self.steps(start)} steps of "
            f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples",
            f"data     {len(prompts)} prompts{held_out}, "
            f"the longest of {max(len(prompt.token_ids) for prompt in prompts)} tokens",
        ]
        if cut := sum(
            p.max_new_tokens < rollout.max_new_tokens for p in (*prompts, *self.dataset.held_out)
        ):
            lines.append(
                f"         {cut} of them leave room for fewer than "
                f"{rollout.max_new_tokens} new tokens"
            )
        places = [f"{role} at {address}" for role, address in given_addresses(config)]
        for placement in self.placements:
            gpus = ",".join(map(str, placement.gpus))
            places.append(f"{placement.role} on {f'GPU {gpus}' if gpus else 'the CPU'}")
        if config.ray.address:
            places.append(f"{'the rest' if places else 'all'} on Ray at {config.ray.address}")
        resuming = f", resuming after step {start.step}" if start.step else ""
        return [
            *lines,
            "rewards  " + " + ".join(f"{r.weight:g} x {r.title}" for r in config.rewards)
            if config.rewards
            else "rewards  none",
            f"services {', '.join(places)}",
            f"folder   {self.folder.path}{resuming}",
        ]

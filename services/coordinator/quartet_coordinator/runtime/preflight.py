"""Everything that can be known and checked before a model loads."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.rpc.credentials import Tls
from quartet.rpc.info import versions
from quartet.v1.trainer_pb2 import HEAD_POLICY
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.chat.http import http_settings
from quartet_coordinator.cluster.addresses import PROGRAMS, check_addresses, given_addresses
from quartet_coordinator.config.unused import idle_settings
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.schedule import Schedule
from quartet_coordinator.data.summary import findings, first_example, length_distribution
from quartet_coordinator.evaluation.runner import BenchmarkRunner
from quartet_coordinator.runtime.trained_tokens import describe_tokens, plan_tokens
from quartet_coordinator.scoring.scorers import check_custom
from quartet_coordinator.settings.agents import environment_title
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.choice import PlacementPlan, check_divisions, choose
from quartet_coordinator.sizing.fit import MemoryPlan
from quartet_coordinator.sizing.hardware import this_machine
from quartet_coordinator.sizing.model_checks import check_models, check_packages
from quartet_coordinator.sizing.workload import StepShape, Workload
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.code import ACCEPT_OPTION
from quartet_coordinator.storage.first_release import first_release_fingerprint
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.provenance import revisions, wrote_in_first_release


def layout_of(workload: Workload) -> PlacementPlan:
    """Of the local launcher. It also checks all that can be known of other services."""
    config = workload.config
    if config.ray.address and find_spec("ray") is None:
        raise InputError("[ray] needs Ray, from Quartet's `ray` extra")
    check_addresses(config)
    Tls.from_environment()
    if config.job != "train":
        # A training run has done this before it read its data.
        check_models(config)
    check_packages(config)
    check_divisions(workload)
    if config.model.four_bit and not config.services.trainer and not find_spec("bitsandbytes"):
        raise InputError("model.four_bit needs bitsandbytes, from Quartet's `qlora` extra")
    choice = (
        PlacementPlan([], MemoryPlan(), [])
        if config.ray.address
        else choose(workload, *this_machine())
    )
    for role in {placement.role for placement in choice.placements} - {"reward"}:
        if not {"torch", "torch" if role == "rollout" else "deepspeed"} <= versions().keys():
            raise InputError(
                f"the run needs a {role} service; name one in services.{role}, or install "
                f"Quartet's `{PROGRAMS[role]}` extra to have it started here"
            )
    return choice


@dataclass(frozen=True)
class Preflight:
    config: Config
    folder: RunFolder
    workload: Workload
    layout: PlacementPlan
    dataset: Dataset
    schedule: Schedule
    checkpoints: Checkpoints
    exams: list[BenchmarkRunner]
    accept_code_changes: bool = False

    @classmethod
    def make(cls, config: Config, *, stand_in: bool = False) -> Self:
        """With `stand_in`, its model only stands in for one that an earlier stage is to train."""
        folder = RunFolder(Path(config.run.dir))
        folder.check(config)
        check_addresses(config)
        check_models(config)
        for reward in config.scorers:
            check_custom(reward)
        for frozen in config.frozen:
            if frozen.url:
                http_settings(frozen)
        if config.train.estimator:
            FunctionFile.read(config.train.estimator).load()
        dataset = Dataset(config)
        exams = [BenchmarkRunner(suite, config) for suite in config.eval.suites]
        dataset.max_length = max([dataset.max_length, *(e.longest(dataset.encoder) for e in exams)])
        checkpoints = Checkpoints(folder.checkpoints, config.train.keep_checkpoints)
        if not stand_in:
            latest = checkpoints.latest()
            earlier = latest.trained_tokens if latest else None
            config = config.with_tokens(plan_tokens(dataset.encoder, earlier))
        workload, schedule = (
            Workload.of(config, StepShape.in_data(config, dataset)),
            Schedule(dataset.train, config),
        )
        return cls(
            config, folder, workload, layout_of(workload), dataset, schedule, checkpoints, exams
        )

    def starting_point(self) -> RunState:
        path, fingerprint = self.folder.path, self.dataset.fingerprint()
        progress = self.checkpoints.latest()
        if progress is None:
            return RunState(
                data_fingerprint=fingerprint,
                models=revisions(self.config, {}),
                learner=LearnerState(kl_coef=self.config.train.kl_coef),
            )
        if progress.data_fingerprint != fingerprint:
            self._check_changed_data(progress)
            progress = progress.model_copy(update={"data_fingerprint": fingerprint})
        if self.steps(progress) < progress.step:
            raise InputError(
                f"{path} is already at step {progress.step}, past the end that is asked for"
            )
        revisions(self.config, progress.models)
        return progress

    def _check_changed_data(self, progress: RunState) -> None:
        """It is refused, unless the change is only that release 0.1.0 tokenised it otherwise."""
        name, path = self.config.data.train or "the data", self.folder.path
        change = f"{name} has changed since {path} was trained on it"
        if not wrote_in_first_release(self.folder, progress.step):
            raise InputError(f"{change}; restore it, or choose another run.dir")
        if not (
            self.accept_code_changes
            or progress.data_fingerprint == first_release_fingerprint(self.dataset)
        ):
            raise InputError(
                f"{change}, or it has rows that Quartet 0.1.0 read otherwise, which the changelog "
                f"lists. If it is unchanged, go on by {ACCEPT_OPTION}; if not, restore it."
            )

    def steps(self, start: RunState) -> int:
        return self.schedule.steps(start.step, start.position - len(start.untrained))

    def is_done(self, start: RunState) -> bool:
        return start.exported and start.step == self.steps(start) and self.folder.model.exists()

    def describe(self, start: RunState) -> list[str]:
        config, size = self.config, f"{self.schedule.step_size} examples"
        if ALGORITHMS[config.algorithm].samples:
            size = (
                f"{self.schedule.step_size} prompts x {config.rollout.samples_per_prompt} samples"
            )
        length = f"{self.steps(start)} steps of {size}"
        first, *others = findings(self.dataset)
        lines = [
            f"method   {config.algorithm} on {config.model.name}, {length}",
            f"data     {first}",
            *(f"         {line}" for line in others),
        ]
        lines += describe_tokens(self.dataset.encoder, config.tokens)
        if config.environments:
            lines.append(f"episodes {', '.join(map(environment_title, config.environments))}")
        if config.rewards:
            lines.append(
                "rewards  " + " + ".join(f"{r.weight:g} x {r.title}" for r in config.rewards)
            )
        if idle := idle_settings(config):
            lines.append(f"unused   {', '.join(idle)}")
        places = [f"{role} at {address}" for role, address in given_addresses(config)]
        for placement in self.layout.placements:
            gpus = ",".join(map(str, placement.gpus))
            places.append(f"{placement.role} on {f'GPU {gpus}' if gpus else 'the CPU'}")
        if config.ray.address:
            places.append(f"{'the rest' if places else 'all'} on Ray at {config.ray.address}")
        resuming = f", resuming after step {start.step}" if start.step else ""
        return [
            *lines,
            f"services {', '.join(places)}",
            *(f"layout   {reason}" for reason in self.layout.reasons),
            f"folder   {self.folder.path}{resuming}",
        ]

    def preview(self) -> list[str]:
        method = ALGORITHMS[self.config.algorithm].objective
        classifies = method is not None and method.head != HEAD_POLICY
        example = first_example(self.dataset, classifies=classifies)
        return ["", *example, "", *length_distribution(self.dataset)]

"""Everything that can be known and checked before a model loads."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from quartet.errors import InputError
from quartet.rpc.credentials import Tls
from quartet.rpc.info import versions
from quartet.v1.trainer_pb2 import HEAD_POLICY
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.custom import load_estimator
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.chat.http import http_settings
from quartet_coordinator.cluster.addresses import PROGRAMS, check_addresses, given_addresses
from quartet_coordinator.config.unused import idle_settings
from quartet_coordinator.data import readers
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.schedule import Schedule
from quartet_coordinator.data.summary import findings, first_example, length_distribution
from quartet_coordinator.evaluation.runner import BenchmarkRunner, BenchmarkSettings
from quartet_coordinator.runtime.branch import Parent
from quartet_coordinator.runtime.trained_tokens import describe_tokens, plan_tokens
from quartet_coordinator.scoring.needs import ScoredData
from quartet_coordinator.scoring.scorers import check_custom
from quartet_coordinator.settings.agents import environment_title
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.choice import PlacementPlan, check_divisions, choose
from quartet_coordinator.sizing.fit import MemoryPlan
from quartet_coordinator.sizing.hardware import this_machine
from quartet_coordinator.sizing.model_checks import check_models, check_packages
from quartet_coordinator.sizing.roles import training_roles
from quartet_coordinator.sizing.workload import StepShape, Workload
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.code import ACCEPT_OPTION
from quartet_coordinator.storage.first_release import first_release_fingerprint
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.moves import Moves
from quartet_coordinator.storage.provenance import revisions, wrote_in_first_release


def layout_of(workload: Workload) -> PlacementPlan:
    """Places the services that start on this machine, and checks what it can of the others."""
    config, roles = workload.config, workload.roles
    if config.ray.address and find_spec("ray") is None:
        raise InputError("[ray] needs Ray, from Quartet's `ray` extra")
    check_addresses(config, roles)
    Tls.from_environment()
    check_models(config, roles)
    check_packages(config, roles)
    check_divisions(workload)
    if config.model.four_bit and not config.services.trainer and not find_spec("bitsandbytes"):
        raise InputError("model.four_bit needs bitsandbytes, from Quartet's `qlora` extra")
    if config.ray.address:
        return PlacementPlan([], MemoryPlan(), [])
    choice = choose(workload, *this_machine())
    for role in {placement.role for placement in choice.placements} - {"reward"}:
        if not {"torch", "torch" if role == "rollout" else "deepspeed"} <= versions().keys():
            raise InputError(
                f"the run needs a {role} service; name one in services.{role}, or install "
                f"Quartet's `{PROGRAMS[role]}` extra to have it started here"
            )
    return choice


def read_dataset(config: Config) -> Dataset:
    """Reads prompts if the algorithm samples, and otherwise its objective's examples."""
    algorithm = ALGORITHMS[config.algorithm]
    if algorithm.samples or not algorithm.objective:
        return Dataset(config, readers.prompts)
    return Dataset(config, algorithm.objective.read, mismatches=algorithm.objective.mismatches)


def check_endpoints(config: Config) -> None:
    """Checks the credentials for users' reward services and chat APIs, without calling them."""
    for reward in config.scorers:
        check_custom(reward)
    for frozen in config.frozen:
        if frozen.url:
            http_settings(frozen)


@dataclass(frozen=True)
class Preflight:
    config: Config
    algorithm: Algorithm
    folder: RunFolder
    workload: Workload
    layout: PlacementPlan
    dataset: Dataset
    schedule: Schedule
    checkpoints: Checkpoints
    benchmarks: list[BenchmarkRunner]
    parent: Parent | None  # This is set for a branch that has yet to begin.
    accept_code_changes: bool = False

    @classmethod
    def make(cls, config: Config, *, stand_in: bool = False, parent: Parent | None = None) -> Self:
        """With `stand_in`, the model is a placeholder for one that an earlier stage will train."""
        folder = RunFolder(Path(config.run.dir))
        folder.check(config)
        # These two come before the data is read, which may take minutes.
        check_addresses(config, training_roles(config))
        check_models(config, training_roles(config))
        check_endpoints(config)
        if config.train.estimator:
            load_estimator(config.train.estimator)
        algorithm, dataset = ALGORITHMS[config.algorithm], read_dataset(config)
        benchmarks = [BenchmarkRunner(s, BenchmarkSettings.of(config)) for s in config.eval.suites]
        for benchmark in benchmarks:
            dataset.max_length = max(dataset.max_length, benchmark.longest(dataset.encoder))
        checkpoints = Checkpoints(folder.checkpoints, config.train.keep_checkpoints)
        if not stand_in:
            latest = parent.state if parent else checkpoints.latest()
            earlier = latest.trained_tokens if latest else None
            config = config.with_tokens(plan_tokens(config, dataset.encoder, earlier))
        workload = Workload.of(config, StepShape.in_data(config, dataset))
        size = config.rollout.prompts_per_step if algorithm.samples else config.train.batch_size
        seed, shuffle = config.run.seed, config.data.shuffle
        samples, layout = config.rollout.samples_per_prompt, layout_of(workload)
        schedule = Schedule(
            dataset.train, size, config.train, seed=seed, shuffle=shuffle, samples=samples
        )
        return cls(
            config,
            algorithm,
            folder,
            workload,
            layout,
            dataset,
            schedule,
            checkpoints,
            benchmarks,
            parent,
        )

    def starting_point(self) -> RunState:
        """Returns the latest checkpoint's state, with the fingerprints as they are made today."""
        config, fingerprint = self.config, self.dataset.fingerprint()
        learner = LearnerState(kl_coef=config.train.kl_coef)
        if state := self.checkpoints.latest():
            state = state.model_copy(update={"models": self.moves.of_keys(state.models)})
        elif self.parent:
            state = self._branch_point(self.parent)
        else:
            state = RunState(data_fingerprint=fingerprint, learner=learner)
        if state.data_fingerprint != fingerprint:
            self._check_changed_data(state)
        if self.steps(state) < state.step:
            raise InputError(
                f"{self.folder.path} is already at step {state.step}, "
                "past the end that is asked for"
            )
        current = {
            "data_fingerprint": fingerprint,
            "rows_fingerprint": self.dataset.rows_fingerprint(),
            "models": state.models | revisions(config, state.models),
            "trained_tokens": config.tokens.trained,
            "heads": self.dataset.heads,
        }
        return state.model_copy(update=current)

    @property
    def moves(self) -> Moves:
        return self.folder.moves(self.config) if self.folder.has_progress() else Moves()

    def _branch_point(self, parent: Parent) -> RunState:
        state = parent.starting_point(self.config, self.dataset)
        if self.steps(state) <= state.step:
            raise InputError(
                f"the branch begins after step {state.step} of {parent.name}, and has no step "
                "left; raise train.steps or train.epochs, which include the parent's"
            )
        return state

    def _check_changed_data(self, state: RunState) -> None:
        """Refuses changed data, unless release 0.1.0 only tokenised it differently."""
        name, path = self.config.data.train or "the data", self.folder.path
        change = f"{name} has changed since {path} was trained on it"
        if not wrote_in_first_release(self.folder, state.step):
            raise InputError(f"{change}; restore it, or choose another run.dir")
        if not (
            self.accept_code_changes
            or state.data_fingerprint == first_release_fingerprint(self.dataset)
        ):
            raise InputError(
                f"{change}, or it has rows that Quartet 0.1.0 read otherwise, which the changelog "
                f"lists. If it is unchanged, go on by {ACCEPT_OPTION}; if not, restore it."
            )

    def scored_data(self, start: RunState) -> ScoredData:
        """Describes the data, for the check of each function. Environments get every column."""
        config, dataset, latest, change = self.config, self.dataset, self.checkpoints.latest(), ""
        is_edited = latest and latest.rows_fingerprint not in ("", start.rows_fingerprint)
        if is_edited and not self.accept_code_changes:
            change = (
                f"a column of {config.data.train or 'the data'} has changed since "
                f"{self.folder.path} was trained on it, and your code may read that. Restore it, "
                f"choose another run.dir, or go on by {ACCEPT_OPTION}."
            )
        if change and config.environments:
            raise InputError(change)
        columns, watched = dataset.columns_in, [reward.title for reward in config.eval.rewards]
        facts = dataset.is_labelled, self.steps(start), change, columns.get("eval"), watched
        return ScoredData(columns["train"], *facts)

    def steps(self, start: RunState) -> int:
        return self.schedule.steps(start.step, start.position - len(start.untrained))

    def is_done(self, start: RunState) -> bool:
        return start.exported and start.step == self.steps(start) and self.folder.model.exists()

    def describe(self, start: RunState) -> list[str]:
        config, unit = self.config, "examples"
        if self.algorithm.samples:
            unit = f"prompts x {config.rollout.samples_per_prompt} samples"
        length = f"{self.steps(start)} steps of {self.schedule.step_size} {unit}"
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
            terms = (f"{reward.weight:g} x {reward.title}" for reward in config.rewards)
            lines.append(f"rewards  {' + '.join(terms)}")
        if idle := idle_settings(config):
            lines.append(f"unused   {', '.join(idle)}")
        given = given_addresses(config.services, self.workload.roles)
        places = [f"{role} at {address}" for role, address in given]
        for placement in self.layout.placements:
            gpus = ",".join(map(str, placement.gpus))
            places.append(f"{placement.role} on {f'GPU {gpus}' if gpus else 'the CPU'}")
        if config.ray.address:
            places.append(f"{'the rest' if places else 'all'} on Ray at {config.ray.address}")
        resuming = f", resuming after step {start.step}" if start.step else ""
        lines.append(f"services {', '.join(places)}")
        lines += [f"layout   {reason}" for reason in self.layout.reasons]
        if parent := self.parent:
            resuming = f", a branch of {parent.name} after step {start.step}"
            lines += [f"differs  {change}" for change in parent.changes]
            if not parent.keeps_place(config, self.dataset):
                lines.append("differs  the data, which is therefore read from its start")
        if config.run.store:
            lines.append(f"store    {config.run.store}")
        return [*lines, f"folder   {self.folder.path}{resuming}"]

    def preview(self) -> list[str]:
        example = first_example(self.dataset, classifies=self.algorithm.head != HEAD_POLICY)
        return ["", *example, "", *length_distribution(self.dataset)]

"""`quartet plan`: memory, layout and speed, before any GPU is rented. It reads no weights."""

import itertools
from collections.abc import Iterator, Sequence

from quartet.errors import InputError
from quartet_coordinator.cli.input_models import with_temporary_models
from quartet_coordinator.config.stages import Stage
from quartet_coordinator.console import say, table
from quartet_coordinator.runtime.preflight import read_dataset
from quartet_coordinator.runtime.trained_tokens import plan_tokens
from quartet_coordinator.settings.deployment import RayConfig, ServicesConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.choice import PlacementPlan, choose, gib
from quartet_coordinator.sizing.fit import TRAINERS
from quartet_coordinator.sizing.hardware import GIB, Hardware, named, this_machine
from quartet_coordinator.sizing.model_checks import check_models
from quartet_coordinator.sizing.roles import training_roles
from quartet_coordinator.sizing.speed import step_seconds
from quartet_coordinator.sizing.workload import StepShape, Workload

_REMEDIES = {
    "rollout": "rollout replicas",
    "reward": "reward replicas",
    "trainer": "trainer ranks",
    "critic": "the critic's ranks",
}


def _spans(gpus: Sequence[int]) -> str:
    """Writes consecutive numbers as ranges, as in "0-3,6"."""
    groups = itertools.groupby(enumerate(sorted(gpus)), lambda pair: pair[1] - pair[0])
    runs = [[gpu for _, gpu in run] for _, run in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _rows(choice: PlacementPlan) -> Iterator[list[str]]:
    yield ["role", "layout", "GPUs", "weights", "state", "passing", "total", "on the host"]
    for role, memory in choice.memory.by_role.items():
        placements = [placement for placement in choice.placements if placement.role == role]
        layout = f"{len(placements)} x {len(placements[0].gpus) or 1}"
        if role in TRAINERS:
            chosen = choice.memory.trainers[role]
            layout = f"{chosen.ranks} x ZeRO-{chosen.zero_stage}"
            layout += f", {chosen.micro_batch_tokens} tokens"
        transient, host = memory.transient + memory.process, choice.memory.host[role]
        sizes = memory.weights, memory.state, transient, memory.total, host
        gpus = _spans([gpu for placement in placements for gpu in placement.gpus])
        if memory.total:
            yield [role, layout, gpus, *(f"{size / GIB:.2f}" if size else "" for size in sizes)]


def _speed(workload: Workload, choice: PlacementPlan, hardware: Hardware) -> Iterator[str]:
    seconds = step_seconds(workload, choice, hardware)
    # Scoring goes on while the longest responses are still sampled, unless they share a CPU.
    sampling = [seconds.get(role, 0) for role in ("rollout", "reward")]
    before, rest = (max if hardware.cuda else sum)(sampling), sum(seconds.values()) - sum(sampling)
    step = max(before, rest) if workload.config.rollout.max_staleness else before + rest
    parts = ", ".join(f"{name} {duration:,.1f}" for name, duration in seconds.items())
    yield f"Estimated step: {step:,.1f} s ({parts}), if every response reaches its limit."
    slowest = max(seconds.keys() & _REMEDIES.keys(), key=seconds.__getitem__)
    yield f"Scale first: {_REMEDIES[slowest]}."


def _lines(config: Config, hardware: Hardware, gpus: int, tokens: int | None) -> Iterator[str]:
    check_models(config, training_roles(config))
    if tokens:
        step = StepShape.of(config, tokens, tokens)
    else:
        dataset = read_dataset(config)
        step = StepShape.in_data(config, dataset)
        config = config.with_tokens(plan_tokens(config, dataset.encoder, None))
    # The plan assumes that the run starts every service itself.
    config = config.model_copy(update={"services": ServicesConfig(), "ray": RayConfig()})
    workload = Workload.of(config, step)
    choice, size = choose(workload, hardware, gpus), workload.shapes["trainer"].parameters
    where = f"{gpus} x {hardware.name}" if gpus else "the CPU"
    yield f"{config.algorithm} on {config.model.name} ({size / 1e9:,.2f}B parameters)"
    where += f" of {gib(hardware.memory)}, in {workload.precision(hardware)}"
    yield f"{where}; a step has up to {step.tokens:,.0f} tokens\n"
    yield "GiB on each GPU, or in each process. Weights and state are counted, the rest estimated."
    yield from table(list(_rows(choice)))
    yield ""
    yield from (f"Layout: {reason}." for reason in choice.reasons)
    if "rollout" in workload.shapes and hardware.cuda and (why := workload.vllm_obstacle(hardware)):
        yield f"Engine: torch, since {why}."
    for role in choice.memory.tight(hardware):
        yield f"Tight: the {role}'s device may need {gib(choice.memory.peak[role])}."
    if hardware.flops:
        yield from _speed(workload, choice, hardware)


def plan(stages: Sequence[Stage], gpu: str | None, gpus: int | None, tokens: int | None) -> None:
    hardware, count = this_machine()
    if gpu:
        hardware, count = named(gpu), 1
    if gpus and not hardware.cuda:
        raise InputError("--gpus needs a --gpu, such as H100")
    count = (gpus or count) if hardware.cuda else 0
    for stage in stages:
        if stage.name:
            say(f"\n== stage {stage.name}")
        with with_temporary_models(stage.preview) as config:
            say("\n".join(_lines(config, hardware, count, tokens)))

"""`quartet plan`: memory, layout and speed, before any GPU is rented. It reads no weights."""

import itertools
from collections.abc import Iterator, Sequence

from quartet.errors import InputError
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
    runs = [
        list(run) for _, run in itertools.groupby(enumerate(sorted(gpus)), lambda p: p[1] - p[0])
    ]
    return ",".join(f"{run[0][1]}" + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)


def _rows(choice: PlacementPlan) -> Iterator[list[str]]:
    yield ["role", "layout", "GPUs", "weights", "state", "passing", "total", "on the host"]
    for role, memory in choice.fit.memory.items():
        own = [placement for placement in choice.placements if placement.role == role]
        layout = f"{len(own)} x {len(own[0].gpus) or 1}"
        if role in TRAINERS:
            chosen = choice.fit.trainers[role]
            layout = f"{chosen.ranks} x ZeRO-{chosen.zero_stage}"
            layout += f", {chosen.micro_batch_tokens} tokens"
        sizes = (
            memory.weights,
            memory.state,
            memory.passing + memory.process,
            memory.total,
            choice.fit.host[role],
        )
        gpus = _spans([gpu for placement in own for gpu in placement.gpus])
        if memory.total:
            yield [role, layout, gpus, *(f"{size / GIB:.2f}" if size else "" for size in sizes)]


def _speed(workload: Workload, choice: PlacementPlan, hardware: Hardware) -> Iterator[str]:
    seconds = step_seconds(workload, choice.seats, choice.fit, hardware)
    # Scoring goes on while the longest responses are still sampled, unless they share a CPU.
    sampling = [seconds.get(role, 0) for role in ("rollout", "reward")]
    before, rest = (max if hardware.cuda else sum)(sampling), sum(seconds.values()) - sum(sampling)
    step = max(before, rest) if workload.config.rollout.max_staleness else before + rest
    parts = ", ".join(f"{name} {own:,.1f}" for name, own in seconds.items())
    yield f"Estimated step: {step:,.1f} s ({parts}), if every response reaches its limit."
    slowest = max(seconds.keys() & _REMEDIES.keys(), key=seconds.__getitem__)
    yield f"Scale first: {_REMEDIES[slowest]}."


def _lines(config: Config, hardware: Hardware, gpus: int, tokens: int | None) -> Iterator[str]:
    check_models(config, training_roles(config))
    if tokens:
        work = StepShape.of(config, tokens, tokens)
    else:
        dataset = read_dataset(config)
        work = StepShape.in_data(config, dataset)
        config = config.with_tokens(plan_tokens(config, dataset.encoder, None))
    # As if the run started every service itself.
    workload = Workload.of(
        config.model_copy(update={"services": ServicesConfig(), "ray": RayConfig()}), work
    )
    choice, size = choose(workload, hardware, gpus), workload.shapes["trainer"].parameters
    where = f"{gpus} x {hardware.name}" if gpus else "the CPU"
    yield f"{config.algorithm} on {config.model.name} ({size / 1e9:,.2f}B parameters)"
    where += f" of {gib(hardware.memory)}, in {workload.precision(hardware)}"
    yield f"{where}; a step has up to {work.tokens:,.0f} tokens\n"
    yield "GiB on each GPU, or in each process. Weights and state are counted, the rest estimated."
    yield from table(list(_rows(choice)))
    yield ""
    yield from (f"Layout: {reason}." for reason in choice.reasons)
    if "rollout" in workload.shapes and hardware.cuda and (why := workload.vllm_obstacle(hardware)):
        yield f"Engine: torch, since {why}."
    for role in choice.fit.tight(hardware):
        yield f"Tight: the {role}'s device may need {gib(choice.fit.peak[role])}."
    if hardware.flops:
        yield from _speed(workload, choice, hardware)


def plan(stages: Sequence[Stage], gpu: str | None, gpus: int | None, tokens: int | None) -> None:
    hardware, count = this_machine()
    if gpu:
        hardware, count = named(gpu), 1
    if gpus and not hardware.cuda:
        raise InputError("--gpus needs a --gpu, such as H100")
    for stage in stages:
        if stage.name:
            say(f"\n== stage {stage.name}")
        say("\n".join(_lines(stage.preview, hardware, (gpus or count) * hardware.cuda, tokens)))

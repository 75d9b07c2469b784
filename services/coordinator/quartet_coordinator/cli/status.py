"""`quartet status`: each replica of a live run, and what holds the run back."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from quartet.telemetry.activity import idle_share
from quartet.v1 import coordinator_pb2 as pb
from quartet.v1 import info_pb2
from quartet_coordinator.cli.replicas import call_run
from quartet_coordinator.console import say, table
from quartet_coordinator.metrics.step import waits

_REMEDIES = {
    "rollout": "add rollout replicas",
    "reward": "add reward replicas, or make the scorers faster",
    "trainer": "add trainer ranks",
    "weight sync": "use a faster link or weights.transport",
    "evaluation": "raise eval.every, or hold out fewer prompts",
    "checkpoints": "raise train.checkpoint_every, or use a faster disk",
}
_HEADINGS = ("role", "address", "state", "idle", "version", "done", "GPUs")


def bottleneck(metrics: Mapping[str, float]) -> tuple[str, float]:
    """Returns what a step mostly waits for, and that wait's share of the step."""
    time = {key.removeprefix("time/"): value for key, value in metrics.items()}
    sample, score = waits(metrics)
    parts = {
        "rollout": sample,
        "reward": score,
        "trainer": time["train"],
        "weight sync": time.get("sync", 0),
        "evaluation": time.get("eval", 0),
        "checkpoints": time.get("checkpoint", 0),
    }
    name = max(parts, key=parts.__getitem__)
    return name, parts[name] / time["step"]


def _gpu(gpu: info_pb2.Gpu) -> str:
    memory = f"{gpu.memory_used / 2**30:.0f}/{gpu.memory_total / 2**30:.0f} GiB"
    return f"{gpu.utilization:.0%} {memory} {gpu.power:.0f} W"


def _row(replica: pb.ReplicaStatus) -> Sequence[str]:
    if not replica.HasField("now"):
        return (replica.role, replica.address, "no answer", "", "", "", "")
    before, now = replica.before, replica.now.activity
    counts = {"tokens": now.tokens - before.tokens, "scores": now.scores - before.scores}
    return (
        replica.role,
        replica.address,
        f"busy ({now.calls})" if now.calls else "idle",
        f"{idle_share(before, now):.0%}",
        str(now.policy_version) if now.HasField("policy_version") else "",
        ", ".join(f"{count:,} {unit}" for unit, count in counts.items() if count),
        "; ".join(map(_gpu, replica.now.gpus)),
    )


def _lines(status: pb.GetStatusResponse) -> Iterator[str]:
    metrics = status.metrics
    if not status.replicas:
        yield f"step {status.step}/{status.steps}  the services are starting"
        return
    pace = ""
    if metrics:
        pace = f"  {metrics['time/step']:.2f} s a step"
        pace += f"  {metrics['tokens_per_second']:,.0f} tokens/s"
        name = "reward/mean" if "reward/mean" in metrics else "loss"
        pace += f"  {name.partition('/')[0]} {metrics[name]:.3f}"
        pace += f"  staleness {metrics['staleness/max']:.1f}"
    yield f"step {status.step}/{status.steps}{pace}\n"
    yield from table([_HEADINGS, *map(_row, status.replicas)])
    stages = ("sampling", "scoring", "training")
    yield "\nepisodes waiting: " + ", ".join(f"{status.queues[s]} for {s}" for s in stages)
    if metrics:
        name, share = bottleneck(metrics)
        yield f"bottleneck: {name}, {share:.0%} of a step; {_REMEDIES[name]}"


async def show_status(path: Path, every: float | None) -> None:
    while True:
        say("\n".join(_lines(await call_run(path, "GetStatus", pb.GetStatusRequest(), 30))))
        if every is None:
            return
        await asyncio.sleep(every)
        say()

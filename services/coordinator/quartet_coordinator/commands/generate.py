"""`quartet generate`: responses to a data set's prompts."""

from collections.abc import Sequence
from pathlib import Path

from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.commands.job import Job, Record, Worker, batch_config
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data import readers
from quartet_coordinator.data.rows import Row
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.launch.cluster import Cluster
from quartet_coordinator.team import load_replica
from quartet_coordinator.types import Attempt, Group, Prompt, Trajectory

# For each replica: enough to fill its batch, and little to lose to an interruption.
_SAMPLES_AT_ONCE = {"cpu": 64, "gpu": 1024}


async def respond(
    replica: RolloutClient, attempts: Sequence[Attempt], encoder: Encoder, config: Config
) -> list[Trajectory]:
    """In the order of the attempts and their seeds."""
    own, groups = config.eval.temperature, list[Group]()
    temperature = config.rollout.temperature if own == "auto" else own
    stops = list(encoder.stop_texts), config.rollout.stop
    await replica.generate(attempts, temperature, *stops, 0, groups.extend)
    groups.sort(key=lambda group: group.attempt.group)
    return [trajectory for group in groups for trajectory in group.trajectories]


def generate(model: str, data: str, out: Path, overrides: Sequence[str]) -> None:
    config = batch_config(
        "generate", model, data, out, overrides, rollout={"samples_per_prompt": 1}
    )
    encoder, samples, longest = Encoder(config), config.rollout.samples_per_prompt, 2

    def read(row: Row) -> Prompt:
        return readers.prompts(row, encoder).items[0]

    job = Job(config, out, read, samples)
    for slot in range(len(job.store)):
        prompt = job.store[slot].input
        longest = max(longest, len(prompt.token_ids) + prompt.max_new_tokens)

    async def start(cluster: Cluster) -> Worker:
        peers = cluster.peers["rollout"]
        replicas = await together(load_replica(peer, cluster, config, longest) for peer in peers)
        on_gpu = bool(replicas[0].loaded.device.gpu)
        size = max(1, _SAMPLES_AT_ONCE["gpu" if on_gpu else "cpu"] // samples)

        async def work(prompts: Sequence[Prompt]) -> list[Record]:
            attempts = [
                Attempt(p.id, p, seeds(samples, config.run.seed, "generate", p.id)) for p in prompts
            ]
            shares = [attempts[first : first + size] for first in range(0, len(attempts), size)]
            parts = await together(
                respond(replica, share, encoder, config)
                for replica, share in zip(replicas, shares, strict=False)
            )
            return [{"response": trajectory.text} for part in parts for trajectory in part]

        # A second window keeps a GPU busy while the first one's longest responses end.
        return Worker(work, size * len(replicas), calls_at_once=1 + on_gpu)

    job.run(start)

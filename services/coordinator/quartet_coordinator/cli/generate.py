"""`quartet generate`: responses to a data set's prompts."""

import sys
from collections.abc import Sequence
from pathlib import Path

from quartet.client.rollout import Sampling
from quartet.client.sampler import Sampler
from quartet.client.types import Prompt, SampleRequest, Trajectory
from quartet.errors import InputError
from quartet_coordinator.cli.batch_job import Job, Record, Worker, batch_config
from quartet_coordinator.console import say
from quartet_coordinator.data import readers
from quartet_coordinator.data.rows import Row
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.settings.schema import Config

# For each replica: enough to fill its batch, and little to lose to an interruption.
_SAMPLES_AT_ONCE = {"cpu": 64, "gpu": 1024}


async def respond(
    sampler: Sampler, attempts: Sequence[SampleRequest], encoder: Encoder, config: Config
) -> list[Trajectory]:
    """In the order of the attempts and their seeds."""
    sampling = Sampling(config.eval_temperature, list(encoder.stop_texts), config.rollout.stop)
    return await sampler.answer(attempts, sampling)


def generate(model: str, data: str, out: Path, overrides: Sequence[str]) -> None:
    config = batch_config(
        "generate", model, data, out, overrides, rollout={"samples_per_prompt": 1}
    )
    encoder, samples, longest = Encoder.of(config), config.rollout.samples_per_prompt, 2

    def read(row: Row) -> Prompt:
        return readers.prompts(row, encoder.of_row(row)).items[0]

    job = Job(config, out, read, "response", samples)
    shows, cut = False, 0
    for slot in range(len(job.store)):
        prompt = job.store[slot].input
        shows |= bool(prompt.images)
        longest = max(longest, len(prompt.token_ids) + prompt.max_new_tokens)
    if config.data.has_images and not shows:
        raise InputError("no row has the field that data.images_key names")

    def start(services: Services) -> Worker:
        sampler = services.session.sampler
        on_gpu = any(d.gpu for own in sampler.pool.members.values() for d in own.loaded.devices)
        size = max(1, _SAMPLES_AT_ONCE["gpu" if on_gpu else "cpu"] // samples)

        async def work(prompts: Sequence[Prompt]) -> list[Record]:
            nonlocal cut
            attempts = [
                SampleRequest(p.id, p, seeds(samples, config.run.seed, "generate", p.id))
                for p in prompts
            ]
            responses = await respond(sampler, attempts, encoder, config)
            cut += sum(not trajectory.stopped for trajectory in responses)
            return [{"response": trajectory.text} for trajectory in responses]

        # A second window keeps a GPU busy while the first one's longest responses end.
        return Worker(work, size * sampler.pool.size, calls_at_once=1 + on_gpu)

    job.run(start, {"rollout"}, encoder, longest)
    if cut:
        say(f"{cut} responses were cut off at the length limit; see --max-new-tokens", sys.stderr)

"""`quartet generate`: responses to a data set's prompts."""

import sys
from collections.abc import Sequence
from pathlib import Path

from quartet.client.rollout import Sampling
from quartet.client.types import Prompt, SampleRequest, seeds
from quartet.errors import InputError
from quartet_coordinator.cli.batch_job import Job, Record, Worker, batch_config
from quartet_coordinator.console import say
from quartet_coordinator.data import readers
from quartet_coordinator.data.rows import Row
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.settings.schema import Config

# This many samples fill a replica's batch, and are little to lose to an interruption.
_SAMPLES_AT_ONCE = {"cpu": 64, "gpu": 1024}


def sampling_of(config: Config, encoder: Encoder) -> Sampling:
    return Sampling(config.eval_temperature, list(encoder.stop_texts), config.rollout.stop)


def generate(model: str, data: str, out: Path, overrides: Sequence[str]) -> None:
    rollout = {"samples_per_prompt": 1}
    config = batch_config("generate", model, data, out, overrides, rollout=rollout)
    encoder, samples, longest = Encoder.of(config), config.rollout.samples_per_prompt, 2

    def read(row: Row) -> Prompt:
        return readers.prompts(row, encoder.of_row(row)).items[0]

    job = Job(config, out, read, "response", samples)
    has_images, truncated = False, 0
    for index in range(len(job.store)):
        prompt = job.store[index].input
        has_images |= bool(prompt.images)
        longest = max(longest, len(prompt.token_ids) + prompt.max_new_tokens)
    if config.data.has_images and not has_images:
        raise InputError("no row has the field that data.images_key names")

    def start(services: Services) -> Worker:
        sampler = services.session.sampler
        replicas = sampler.pool.members.values()
        on_gpu = any(device.gpu for replica in replicas for device in replica.loaded.devices)
        size = max(1, _SAMPLES_AT_ONCE["gpu" if on_gpu else "cpu"] // samples)

        async def work(prompts: Sequence[Prompt]) -> list[Record]:
            nonlocal truncated
            requests = [
                SampleRequest(p.id, p, seeds(samples, config.run.seed, "generate", p.id))
                for p in prompts
            ]
            responses = await sampler.answer(requests, sampling_of(config, encoder))
            truncated += sum(not trajectory.stopped for trajectory in responses)
            return [{"response": trajectory.text} for trajectory in responses]

        # A second window keeps a GPU busy while the first one's longest responses end.
        return Worker(work, size * sampler.pool.size, calls_at_once=2 if on_gpu else 1)

    job.run(start, {"rollout"}, encoder, longest)
    if truncated:
        advice = "see --max-new-tokens"
        say(f"{truncated} responses were cut off at the length limit; {advice}", sys.stderr)

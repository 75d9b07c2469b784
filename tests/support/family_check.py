"""Taking a family through training, sampling and export, for its row in docs/models.md.

`python -m tests.support.family_check` checks them all, and writes that table.
"""

import asyncio
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import torch

from quartet.errors import InputError
from quartet.kernels import use_only_installed_kernels
from quartet.rpc.streams import batch_requests
from quartet.v1 import rollout_pb2, trainer_pb2
from quartet_coordinator.cluster.requests import trainer_request
from quartet_coordinator.config.load import load_config
from quartet_coordinator.runtime.preflight import Preflight
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.families import FAMILIES, save_config, save_family
from tests.support.models import CONTEXT
from tests.support.runs import Run
from tests.support.services import Services, sampled

PAGE = Path(__file__).parents[2] / "docs/models.md"
_TABLE = re.compile(r"^\| Family \|.*\n\| ---.*\n((?:\|.*\n)*)", re.M)
_PROMPTS = [list(range(10, 29)), [0, 40, 41]]
_ADAPTER = {"rank": 4, "alpha": 8}
_TOWERS = re.compile(r"vision|visual|audio|multi_modal")
# Weight decay would move a tower that is not frozen. Recomputing layers is the default on a GPU.
_SETTINGS = ["train.weight_decay=0.1", "train.activation_checkpointing=true"]


def documented_rows():
    return _TABLE.search(PAGE.read_text())[1].splitlines()


def published(family, folder):
    """By plain transformers, which must find each tensor that the class has and no other."""
    model, report = family.model_class.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_gives(model, pairs, logprobs):
    with torch.no_grad():
        np.testing.assert_allclose(oracle.logprobs(model, pairs), logprobs, atol=1e-3)


def assert_exported_whole(family, base, folder):
    """Returns the exported model."""
    before, after = published(family, base), published(family, folder)
    assert after.config.architectures == [family.kind]
    assert after.config.model_type == before.config.model_type
    weights = after.state_dict()
    for name, weight in before.state_dict().items():
        assert weight.equal(weights[name]) or not _TOWERS.search(name), name
    for file in Path(base).glob("*processor_config.json"):
        assert Path(folder, file.name).read_bytes() == file.read_bytes()
    return after


async def train_reward_model(trainer, base):
    """One update of an adapter. Returns some token ids, and their score."""
    await trainer.load(base, "HEAD_REWARD", spec={"adapter": _ADAPTER}, outputs=["reward"])
    ids, zeros = np.arange(10, 20, dtype=np.int32), np.zeros(2)
    batch = training_batch([(ids, ids[:1]), (ids + 9, ids[:1])], baselines=zeros)
    batch = replace(batch, classes=zeros.astype(np.int32))
    spec = {"update": 1, "learning_rate": 1e-2, "ranking": {}}
    await trainer.call("Step", batch_requests(trainer_pb2.StepRequest, spec, [batch]))
    return torch.tensor(ids).long()[None], float((await trainer.forward(batch))[0])


async def update(trainer, rollout, config, plain=None):
    """One update and one sync. Returns what is then sampled, with its log-probabilities.

    The gradient must be as large as that of the model `plain`.
    """
    request = trainer.request = await trainer_request(trainer.peer, config, [])
    request.shared_folder, trainer.updates, rollout.version = "", 0, 0
    sampler = rollout_pb2.RolloutServiceLoadRequest(
        model=request.model, engine="ENGINE_TORCH", max_length=CONTEXT, gpu_memory_fraction=0.2
    )
    trainer.loaded, rollout.loaded = await asyncio.gather(
        trainer.call("Load", request), rollout.call("Load", sampler)
    )
    await trainer.connect([rollout], "stream")
    pairs, _ = sampled(_PROMPTS, await rollout.generate(_PROMPTS))
    response = await trainer.step(batch := training_batch(pairs), learning_rate=3e-3)
    assert response.applied
    if plain is not None:
        backward_policy_gradient(plain, pairs, batch)
        norms = [
            parameter.grad.norm() for parameter in plain.parameters() if parameter.grad is not None
        ]
        np.testing.assert_allclose(response.metrics["grad_norm"], np.linalg.norm(norms), rtol=1e-3)
    await trainer.publish([rollout], 1)
    pairs, logprobs = sampled(_PROMPTS, await rollout.generate(_PROMPTS))
    trained = await trainer.forward(training_batch(pairs))
    np.testing.assert_allclose(logprobs, trained, atol=1e-3)
    return pairs, trained


async def _train(services, family, config, home):
    """Returns whether it ran packed."""
    plain, adapts = published(family, base := config.model.name), config.model.lora_rank
    async with services.trainer() as trainer, services.rollout() as rollout:
        pairs, logprobs = await update(trainer, rollout, config, None if adapts else plain)
        with torch.no_grad():
            start = oracle.logprobs(plain, pairs).numpy()
        assert abs(logprobs - start).max() > 0.02
        merged = await trainer.export(home / "merged")
        assert_gives(assert_exported_whole(family, base, merged), pairs, logprobs)
        if adapts:
            adapter = await trainer.export(home / "adapter", adapter_only=True)
            adapted = peft.PeftModel.from_pretrained(plain, adapter)
            assert_gives(adapted, pairs, logprobs)
        return not trainer.loaded.padding_reason


async def check_family(services, family, home):
    """Returns its row of the table."""
    run = Run(home, base := save_config(home / "base", family))
    whole, adapted = (
        load_config(run.config, [*_SETTINGS, f"run.dir={run.dir}", *more])
        for more in ([], ["model.lora_rank=4"])
    )
    try:
        # There are no weights yet, so a refusal cannot have loaded them.
        Preflight.make(whole)
    except InputError as error:
        cells = [f"refused: {str(error).replace(base, 'it')}", ""]
    else:
        save_family(base, family)
        packs = await _train(services, family, whole, home / "whole")
        Preflight.make(adapted)
        assert await _train(services, family, adapted, home / "lora") == packs
        cells = ["packed" if packs else "padded", "yes"]
    return f"| {' | '.join([family.title, f'`{family.kind}`', *cells])} |"


async def _write_table(root):
    services, rows = Services(root), []
    try:
        for name, family in FAMILIES.items():
            rows.append(await check_family(services, family, root / name))
            print(rows[-1], flush=True)
    finally:
        services.stop()
    start, end = _TABLE.search(text := PAGE.read_text()).span(1)
    PAGE.write_text(text[:start] + "".join(f"{row}\n" for row in rows) + text[end:])


if __name__ == "__main__":
    use_only_installed_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_write_table(Path(scratch).resolve()))

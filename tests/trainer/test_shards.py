"""No rank holds the whole model, by the memory that each process really has."""

import asyncio
import time

import pytest
import torch

from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.models import make_model, make_tokenizer

pytestmark = pytest.mark.slow
SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
# The services usually keep what they free, which would hide it from this test.
RETURNING = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_MMAP_THRESHOLD_": "65536"}


async def peak_and_rest(ranks, call):
    """The most that any rank has, in bytes that are not mapped files."""

    def held():
        return max((info := rank.memory_info()).rss - info.shared for rank in ranks)

    def watch():
        peak = 0
        while not task.done():
            peak = max(peak, held())
            time.sleep(0.002)
        return peak

    task = asyncio.ensure_future(call)
    peak = await asyncio.to_thread(watch)
    await task
    return max(peak, held()), held()


@pytest.mark.parametrize(
    "spec", [{}, {"adapter": {"rank": 8, "alpha": 8}}], ids=["whole", "adapter"]
)
async def test_under_zero_3_a_rank_holds_its_share_and_little_more(services, tiny, tmp_path, spec):
    # In bfloat16, so that no tensor can simply stay a mapped file.
    model = make_model("llama", **SIZES).to(torch.bfloat16)
    size, folder = 4 * model.num_parameters(), str(tmp_path / "model")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    async with services.trainer(4, **RETURNING) as trainer, services.rollout() as rollout:
        ranks = [first := services.process(trainer.peer.address), *first.children()]
        await rollout.load(folder, spec=spec)
        await trainer.load(tiny(), zero_stage=3, spec=spec)
        _, empty = await peak_and_rest(ranks, trainer.step(training_batch(oracle.random_pairs())))
        usage = {"load": await peak_and_rest(ranks, trainer.load(folder, zero_stage=3, spec=spec))}
        await trainer.step(training_batch(oracle.random_pairs()))
        await trainer.connect([rollout], "collective")
        usage["sync"] = await peak_and_rest(ranks, trainer.publish([rollout], 1))
        usage["save and export"] = await peak_and_rest(ranks, trainer.export(tmp_path / "out"))
    shares = {
        name: [round((used - empty) / size, 2) for used in pair] for name, pair in usage.items()
    }
    print(f"\nin models of {size >> 20} MiB, at the peak and afterwards: {shares}")
    assert all(peak - rest < 0.35 for peak, rest in shares.values())
    if spec:
        assert all(peak < 0.6 for peak, _ in shares.values())
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert oracle.load(tmp_path / "out").num_parameters() == size // 4

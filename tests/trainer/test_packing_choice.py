"""A trainer says whether it packs, and its ranks never differ in that."""

from tests.support.services import refused

# Python runs it at start-up. It stands for a host with another version of a library.
OTHER_LIBRARY = """
import sys
if "quartet_trainer.follower" in sys.orig_argv:
    from quartet.attention_limits import PACKABLE_LAYERS
    PACKABLE_LAYERS.remove("sliding_attention")
"""


async def test_ranks_that_would_run_a_model_differently_refuse_it(services, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OTHER_LIBRARY)
    async with services.trainer(2, PYTHONPATH=str(tmp_path)) as trainer:
        with refused("INVALID_ARGUMENT", "but rank 1 runs it padded"):
            await trainer.load(tiny("gemma2"))
        await trainer.load(tiny("llama"))
        assert trainer.loaded.padding_reason == ""
    services.discard(trainer.peer.address)


async def test_a_trainer_says_why_it_pads(services, tiny):
    async with services.trainer() as trainer:
        await trainer.load(tiny("lfm2"))
        assert trainer.loaded.padding_reason == "it has conv layers"

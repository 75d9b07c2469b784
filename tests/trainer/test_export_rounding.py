"""An export in bfloat16 keeps updates that are far below its last place."""

import pytest
import torch
import transformers

from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.services import read_state

BATCH = training_batch(oracle.random_pairs())
RANK, ALPHA = 4, 8
LORA = {"adapter": {"rank": RANK, "alpha": ALPHA}}


def matrices(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert model.dtype == torch.bfloat16
    return {name: p.detach() for name, p in model.named_parameters() if "_proj" in name}


def in_four_bits(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    rounded = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    return functional.dequantize_4bit(*rounded)


@pytest.mark.parametrize(
    ("spec", "decay"),
    [(LORA, 0), (LORA, 0.5), (LORA | {"four_bit": True}, 0), ({}, 0.5)],
    ids=["adapter", "averaged-adapter", "four-bit", "average"],
)
async def test_the_export_has_moved_as_far_as_the_float32_weights(
    services, tiny, tmp_path, spec, decay
):
    folder = tiny(intermediate_size=2048)
    start = matrices(folder, dtype=torch.bfloat16)
    if spec.get("four_bit"):
        start = {name: in_four_bits(weight) for name, weight in start.items()}
    async with services.trainer() as trainer:
        await trainer.load(folder, precision="BFLOAT16", spec=spec, optimizer={"ema_decay": decay})
        await trainer.step(BATCH, learning_rate=1e-4)
        exported = matrices(await trainer.export(tmp_path / "model"))
    trained = read_state(tmp_path / "model-state")["average" if decay else "weight"]

    def update(name):
        if not spec:
            return trained[name] - start[name].float()
        up, down = (trained[name.replace("weight", f"lora_{side}.default.weight")] for side in "BA")
        return ALPHA / RANK * up @ down

    def share_kept(weights):
        along = sum(((weights[n].float() - start[n].float()) * update(n)).sum() for n in start)
        return (along / sum(update(name).square().sum() for name in start)).item()

    assert share_kept({n: (w + update(n)).bfloat16() for n, w in start.items()}) < 0.5
    assert share_kept(exported) == pytest.approx(1, abs=0.05)

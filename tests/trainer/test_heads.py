"""The heads of critics and reward models in half precision, against sums worked out by hand."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import oracle
from tests.support.batches import token_weights, training_batch
from tests.support.exact_model import save_exact_model

SEQUENCE = transformers.AutoModelForSequenceClassification
TOKEN = transformers.AutoModelForTokenClassification
PAIRS = oracle.random_pairs()
# The token before each target, which is where a head is read.
READ = np.concatenate([[prompt[-1], *response[:-1]] for prompt, response in PAIRS])
BATCH = training_batch(PAIRS, returns=np.ones(len(READ)), old_values=np.zeros(len(READ)))


@pytest.mark.parametrize(
    ("ranks", "stage", "gpus"),
    [
        (1, 1, ""),
        (2, 2, ""),
        (2, 3, ""),
        pytest.param(1, 2, "0", marks=pytest.mark.gpu),
        pytest.param(2, 3, "0,1", marks=pytest.mark.gpu),
    ],
)
async def test_a_critics_values_are_not_rounded_to_bfloat16(services, tmp_path, ranks, stage, gpus):
    hidden, outputs = save_exact_model(folder := tmp_path / "model", SEQUENCE, num_labels=1)
    async with services.trainer(ranks, gpus=gpus) as trainer:
        await trainer.load(str(folder), "HEAD_VALUE", "BFLOAT16", zero_stage=stage)
        values = await trainer.forward(BATCH)
        gradients = await trainer.gradients(BATCH, tmp_path / "state", value={"clip": 100})
    np.testing.assert_allclose(values, outputs(READ)[:, 0], atol=1e-5)
    errors = token_weights(BATCH) * (outputs(READ)[:, 0] - 1)
    expected = {"value.weight": (errors @ hidden[READ])[None], "value.bias": errors.sum()[None]}
    oracle.assert_same_tensors({name: gradients[name] for name in expected}, expected, 1e-2)


@pytest.mark.parametrize(
    ("head", "kind", "labels"),
    [("HEAD_REWARD", SEQUENCE, ["reward"]), ("HEAD_STEPS", TOKEN, ["bad", "good"])],
)
async def test_a_reward_model_scores_in_float32_and_is_exported_in_its_own_precision(
    services, tmp_path, head, kind, labels
):
    folder = tmp_path / "model"
    _, outputs = save_exact_model(folder, kind, id2label=dict(enumerate(labels)))
    async with services.trainer(2) as trainer:
        await trainer.load(str(folder), head, "BFLOAT16", outputs=labels, zero_stage=3)
        scores = await trainer.forward(BATCH)
        exported = kind.from_pretrained(await trainer.export(tmp_path / "export"))
    np.testing.assert_allclose(scores, outputs(READ).flatten(), atol=1e-5)
    start = kind.from_pretrained(folder, dtype=torch.bfloat16)
    torch.testing.assert_close(exported.score.weight, start.score.weight, atol=0, rtol=0)

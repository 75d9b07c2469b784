"""Encoders as reward models, in the trainer and the reward service, against plain transformers."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from quartet.batch import Batch
from quartet.pretrained import context_length, load_config
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2
from quartet_reward.classifier import model_scorer
from tests.support.encoders import POSITIONS, save_encoder
from tests.support.services import BETA1, refused

KINDS = ["distilbert", "bert", "roberta", "modernbert", "deberta-v2"]
TEXTS = ["the cat sat", "the cat sang on", "a much longer text, this", "a!", "sun up", "sun under"]
REWARD = {"head": "HEAD_REWARD", "outputs": ["reward"]}
LORA = {"adapter": {"rank": 2, "alpha": 4}}
gpu, slow = pytest.mark.gpu, pytest.mark.slow


def batch_of(folder, texts=TEXTS):
    rows = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    batch = Batch.of([(np.array(ids, np.int32), np.zeros(1, np.int32)) for ids in rows])
    count = len(texts)
    columns = {"weights": np.full(count, 2 / count, "<f4"), "baselines": np.zeros(count, "<f4")}
    return type(batch)(**batch.columns(), **columns, classes=np.zeros(count, "<i4"))


def plain_scores(model, folder):
    """Each text is run alone, with no padding."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(t, return_tensors="pt")).logits[:, 0] for t in TEXTS])


async def service_scores(folder, texts, **spec):
    scorer = model_scorer(reward_pb2.ModelScorer(model={"name": str(folder), **spec}), Worker())
    return [s.reward for s in await scorer.score([reward_pb2.Sample(response=t) for t in texts])]


async def step(trainer, batch, rate):
    await trainer.forward_backward(batch, last=True, supervised=None, ranking={})
    await trainer.optim_step(learning_rate=rate)


@pytest.mark.parametrize(
    ("kind", "ranks", "stage"),
    [
        *((kind, 1, 0) for kind in KINDS),
        ("bert", 2, 3),
        pytest.param("roberta", 2, 2, marks=slow),
        *(pytest.param(kind, 2, 3, marks=slow) for kind in KINDS if kind != "bert"),
    ],
)
async def test_scores_and_gradient_are_those_of_the_export(services, tmp_path, kind, ranks, stage):
    base = save_encoder(tmp_path / "base", kind)
    async with services.trainer(ranks) as trainer:
        await trainer.load(base, **REWARD, zero_stage=stage, micro_batch_tokens=32)
        scores = await trainer.forward(batch := batch_of(base))
        await step(trainer, batch, 0)
        moments = (await trainer.save(tmp_path / "state"))["exp_avg"]
        folder = await trainer.export(tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    expected = plain_scores(model, folder)
    assert expected.std() > 0.01
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
    (-F.logsigmoid(expected[::2] - expected[1::2]).mean()).backward()
    for name, parameter in model.named_parameters():
        found = moments[name] / (1 - BETA1)
        torch.testing.assert_close(found, parameter.grad, atol=2e-5, rtol=1e-3, msg=name)
    alone = [(await service_scores(folder, [text], precision=1))[0] for text in TEXTS[:2]]
    assert alone == pytest.approx(scores[:2], abs=1e-4)
    assert await service_scores(folder, TEXTS, precision=1) == pytest.approx(scores, abs=1e-4)


async def test_a_new_head_is_the_same_in_any_layout(services, tmp_path):
    base, scores = save_encoder(tmp_path, "bert"), []
    for ranks, stage in [(1, 0), (2, 3)]:
        async with services.trainer(ranks) as trainer:
            await trainer.load(base, **REWARD, zero_stage=stage)
            scores.append(await trainer.forward(batch_of(base)))
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


@pytest.mark.parametrize(
    "kind", ["bert", *(pytest.param(k, marks=slow) for k in KINDS if k != "bert")]
)
async def test_an_adapter_and_its_head_load_in_every_way(services, tmp_path, kind):
    base = save_encoder(tmp_path / "base", kind)
    async with services.trainer() as trainer:
        await trainer.load(base, **REWARD, spec=LORA)
        before = await trainer.forward(batch := batch_of(base))
        await step(trainer, batch, 1e-2)
        scores = await trainer.forward(batch)
        merged = await trainer.export(tmp_path / "merged")
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        await trainer.load(str(adapter), **REWARD)
        assert await trainer.forward(batch) == pytest.approx(scores, abs=1e-4)
    assert await service_scores(adapter, TEXTS, precision=1) == pytest.approx(scores, abs=1e-4)
    assert abs(scores - before).max() > 0.01
    model = AutoModelForSequenceClassification.from_pretrained(merged)
    assert plain_scores(model, merged).tolist() == pytest.approx(scores, abs=1e-4)
    model = AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1)
    assert plain_scores(model, adapter).tolist() == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize(("labels", "ranks"), [(1, 1), (2, 1), pytest.param(2, 2, marks=slow)])
async def test_a_classifier_keeps_all_that_fits(services, tmp_path, labels, ranks):
    kind = AutoModelForSequenceClassification
    base = save_encoder(tmp_path / "base", "distilbert", kind, num_labels=labels)
    async with services.trainer(ranks) as trainer:
        await trainer.load(base, **REWARD, zero_stage=3 if ranks > 1 else 0)
        scores = await trainer.forward(batch_of(base))
        folder = await trainer.export(tmp_path / "model")
    before, after = (load_file(f"{model}/model.safetensors") for model in (base, folder))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == ({"classifier.weight", "classifier.bias"} if labels == 2 else set())
    assert plain_scores(kind.from_pretrained(folder), folder).tolist() == pytest.approx(
        scores, abs=1e-4
    )


@gpu
@pytest.mark.parametrize("kind", KINDS)
async def test_in_bfloat16_the_trainer_and_the_service_agree(services, tmp_path, kind):
    base = save_encoder(tmp_path / "base", kind, initializer_range=0.1)
    async with services.trainer(gpus="0") as trainer:
        await trainer.load(base, **REWARD, precision="BFLOAT16")
        before = await trainer.forward(batch := batch_of(base))
        for _ in range(3):
            await step(trainer, batch, 3e-3)
        scores = await trainer.forward(batch)
        folder = await trainer.export(tmp_path / "model")
    assert (scores[::2] - scores[1::2]).mean() > (before[::2] - before[1::2]).mean() + 0.1
    assert not torch.tensor(scores).bfloat16().float().equal(torch.tensor(scores))
    assert await service_scores(folder, TEXTS) == pytest.approx(scores, abs=0.02)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    assert plain_scores(model, folder).tolist() == pytest.approx(scores, abs=0.05)


def test_roberta_has_two_positions_fewer_than_its_config_says(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(save_encoder(tmp_path, "roberta"))
    limit = context_length(load_config(str(tmp_path)))
    assert limit == POSITIONS - 2
    model(torch.full((1, limit), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 7))


async def test_the_trainer_refuses_an_encoder_for_any_other_head(services, tmp_path):
    base = save_encoder(tmp_path, "bert")
    async with services.trainer() as trainer:
        for head in ("HEAD_POLICY", "HEAD_VALUE", "HEAD_STEPS"):
            with refused("INVALID_ARGUMENT", "can only be a reward model"):
                await trainer.load(base, head=head)

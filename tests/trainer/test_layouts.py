"""Dividing, offloading and adapting a model, against plain transformers and peft on one process."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from quartet.batch import Batch
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.services import refused

PAIRS = oracle.random_pairs()
BATCH = training_batch(PAIRS)
LORA = {"adapter": {"rank": 4, "alpha": 8}}
QLORA = {**LORA, "four_bit": True}


def layout(ranks, stage, tensor=1, sequence=1, offload="UNSPECIFIED", marks=()):
    settings = {"zero_stage": stage, "tensor_parallel": tensor, "sequence_parallel": sequence}
    name = f"{ranks} ranks, ZeRO-{stage}, {tensor}x{sequence}, offload {offload.lower()}"
    return pytest.param(ranks, settings | {"offload": f"OFFLOAD_{offload}"}, id=name, marks=marks)


LAYOUTS = [
    layout(2, 1, tensor=2),
    layout(2, 0, sequence=2),
    layout(2, 3, sequence=2),
    layout(2, 2, offload="OPTIMIZER"),
    layout(2, 3, offload="ALL"),
    layout(4, 2, tensor=2),
    layout(4, 3, tensor=2, marks=pytest.mark.slow),
    layout(4, 2, sequence=4),
    layout(4, 2, sequence=2, marks=pytest.mark.slow),
    layout(4, 3, tensor=2, sequence=2),
]


@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
async def test_clipped_steps_and_their_gradients_ignore_the_layout(
    services, tiny, tmp_path, ranks, settings
):
    plain = oracle.load(tiny("qwen3"))
    adam = torch.optim.AdamW(plain.parameters(), lr=1e-3, eps=1e-6, weight_decay=0)
    async with services.trainer(ranks) as trainer:
        for seed, budget in enumerate([9, 0]):
            await trainer.load(
                tiny("qwen3"),
                max_grad_norm=0.5,
                micro_batch_tokens=budget,
                activation_checkpointing=bool(budget),
                **settings,
            )
            if seed:
                await trainer.restore(tmp_path)
            pairs = oracle.random_pairs(seed)
            adam.zero_grad()
            backward_policy_gradient(plain, pairs, training_batch(pairs))
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            adam.step()
            response = await trainer.step(training_batch(pairs))
            state = await trainer.save(tmp_path)
            assert 0.5 < response.metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
            moments = {name: adam.state[p]["exp_avg"] for name, p in plain.named_parameters()}
            oracle.assert_same_tensors(state["exp_avg"], moments, 1e-4 if seed else 1e-5)
        expected = oracle.logprobs(plain, PAIRS).detach()
        np.testing.assert_allclose(await trainer.forward(BATCH), expected, atol=2e-4)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt_neox", "gemma2", "mixtral", "phi"])
@pytest.mark.parametrize(("ranks", "settings"), [layout(2, 3, tensor=2), layout(2, 2, sequence=2)])
async def test_each_architecture_can_be_divided(
    services, tiny, tmp_path, architecture, ranks, settings
):
    model = tiny(architecture, num_key_value_heads=2)
    backward_policy_gradient(plain := oracle.load(model), PAIRS, BATCH)
    async with services.trainer(ranks) as trainer:
        await trainer.load(model, micro_batch_tokens=20, **settings)
        gradients = await trainer.gradients(BATCH, tmp_path)
        exported = oracle.load(await trainer.export(tmp_path / "model"))
        logprobs = await trainer.forward(BATCH)
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), 1e-5)
    np.testing.assert_allclose(logprobs, oracle.logprobs(exported, PAIRS).detach(), atol=1e-4)


async def test_impossible_layouts_are_refused_and_the_ranks_go_on(services, tiny):
    async with services.trainer(2) as trainer:
        for model, settings, cause in [
            ("qwen3", {"tensor_parallel": 2, "sequence_parallel": 2}, "groups of 2 x 2"),
            ("llama", {"tensor_parallel": 2}, "1 key-value heads"),
            ("gpt2", {"tensor_parallel": 2}, "zero_stage = 3"),
            ("bloom", {"sequence_parallel": 2}, "runs padded"),
            ("llama", {"router_coef": 0.1}, "no router"),
            ("llama", {"spec": QLORA, "zero_stage": 3}, "4-bit"),
            ("llama", {"spec": {"adapter": {"rank": 1, "alpha": 1, "targets": ["q"]}}}, "q_proj"),
        ]:
            with refused("INVALID_ARGUMENT", cause):
                await trainer.load(tiny(model), **settings)
        await trainer.load(tiny())
        assert (await trainer.step(BATCH)).applied


def router_loss(layers, pairs):
    """transformers' own, over the inputs of the whole batch."""
    inputs = [torch.tensor([[*prompt, *response[:-1]]]).long() for prompt, response in pairs]
    logits = [layers(ids, output_router_logits=True).router_logits for ids in inputs]
    return load_balancing_loss_func(tuple(map(torch.cat, zip(*logits, strict=True))), 4, 2)


@pytest.mark.parametrize(
    ("ranks", "settings"), [layout(1, 0), layout(2, 3), layout(4, 3, tensor=2, sequence=2)]
)
@pytest.mark.parametrize("head", ["POLICY", "VALUE"])
async def test_the_router_loss_is_that_of_the_whole_update(
    services, tiny, tmp_path, head, ranks, settings
):
    model = tiny("mixtral", num_attention_heads=4, num_key_value_heads=2)
    plain, zeros = oracle.load(model), np.zeros(BATCH.targets)
    (0.5 * (balance := router_loss(plain.model, PAIRS))).backward()
    if head == "POLICY":
        backward_policy_gradient(plain, PAIRS, BATCH)
    batch = training_batch(PAIRS, returns=zeros, old_values=zeros)
    async with services.trainer(ranks) as trainer:
        await trainer.load(
            model,
            f"HEAD_{head}",
            router_coef=0.5,
            micro_batch_tokens=8,
            activation_checkpointing=True,
            **settings,
        )
        response = await trainer.step(batch, value={"clip": 1} if head == "VALUE" else None)
        moments = (await trainer.save(tmp_path))["exp_avg"]
    assert response.metrics["router_loss"] == pytest.approx(balance.item(), rel=1e-5)
    named = (plain if head == "POLICY" else plain.model).named_parameters()
    expected = {name: p.grad for name, p in named if p.grad is not None}
    oracle.assert_same_tensors({name: 10 * moments[name] for name in expected}, expected, 1e-5)


def base_model(folder, spec, kind=transformers.AutoModelForCausalLM, **options):
    if spec.get("four_bit"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    model = kind.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)
    for module in model.modules():
        # Where a CPU can, bitsandbytes would infer in bfloat16, and with no gradient.
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("architecture", "spec", "ranks", "settings"),
    [
        ("gpt2", LORA, 1, {}),
        ("mixtral", LORA, 2, {"zero_stage": 3}),
        ("qwen3", LORA, 4, {"zero_stage": 3, "tensor_parallel": 2, "sequence_parallel": 2}),
        ("phi", LORA, 2, {"zero_stage": 2, "tensor_parallel": 2}),
        ("qwen2", QLORA, 2, {}),
        ("gpt2", QLORA, 1, {}),
    ],
)
async def test_an_adapter_trains_as_in_peft_and_leaves_the_base_alone(
    services, tiny, tmp_path, architecture, spec, ranks, settings
):
    folder = tiny(architecture)
    start = oracle.logprobs(base_model(folder, spec), PAIRS).detach()
    async with services.trainer(ranks) as trainer:
        await trainer.load(folder, spec=spec, activation_checkpointing=True, **settings)
        before = await trainer.forward(BATCH)
        for _ in range(3):
            await trainer.step(BATCH, learning_rate=3e-3)
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        merged = oracle.load(await trainer.export(tmp_path / "merged"))
        np.testing.assert_array_equal(await trainer.forward(BATCH, without_adapter=True), before)
        logprobs = await trainer.forward(BATCH)
        old = (await trainer.save(tmp_path / "old"))["exp_avg"]
        await trainer.step(BATCH)
        new = (await trainer.save(tmp_path / "new"))["exp_avg"]
    plain = peft.PeftModel.from_pretrained(base_model(folder, spec), adapter, is_trainable=True)
    backward_policy_gradient(plain.eval(), PAIRS, BATCH)
    np.testing.assert_allclose(before, start, atol=1e-4)
    assert abs(logprobs - before).max() > 0.1
    for model in (plain, merged):
        np.testing.assert_allclose(oracle.logprobs(model, PAIRS).detach(), logprobs, atol=1e-4)
    oracle.assert_same_tensors(
        {name: 10 * (new[name] - 0.9 * old[name]) for name in new},
        {name: p.grad for name, p in plain.base_model.model.named_parameters() if p.requires_grad},
        1e-5,
    )


@pytest.mark.parametrize("targets", [[], ["k_proj", "down_proj"]])
async def test_tensor_parallelism_divides_the_layers_under_an_adapter(services, tiny, targets):
    plain = oracle.load(tiny("qwen3"))
    spec = {"adapter": {"rank": 1, "alpha": 2, "targets": targets}}
    matrices = sum(p.nbytes for name, p in plain.named_parameters() if "_proj" in name)
    norms = []
    async with services.trainer(2) as trainer:
        for parts in (1, 2):
            await trainer.load(tiny("qwen3"), spec=spec, tensor_parallel=parts)
            for _ in range(2):
                norms.append((await trainer.step(BATCH)).metrics["grad_norm"])
        held = await trainer.sleep()
    assert norms[2:] == pytest.approx(norms[:2], rel=1e-4)
    # Half of the matrices are on the other rank, and the adapter's state is far smaller.
    assert 0 < held < 4 * plain.num_parameters() - matrices / 4


async def test_a_reward_models_adapter_brings_its_head(services, tiny, tmp_path):
    kind, folder = transformers.AutoModelForSequenceClassification, tiny("mixtral")
    ids = torch.tensor([[*PAIRS[0][0], *PAIRS[0][1][:-1]]]).long()
    async with services.trainer(2) as trainer:
        await trainer.load(folder, "HEAD_REWARD", outputs=["reward"], spec=LORA, zero_stage=3)
        score = (await trainer.forward(Batch.of(PAIRS[:1])))[-1]
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        merged = kind.from_pretrained(await trainer.export(tmp_path / "merged"))
    adapted = peft.PeftModel.from_pretrained(base_model(folder, LORA, kind, num_labels=1), adapter)
    assert [m(ids).logits.item() for m in (merged, adapted)] == pytest.approx([score] * 2, abs=1e-4)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 2), (2, 3)])
@pytest.mark.parametrize("size", [1e-5, 1e3])
async def test_float16_scales_its_loss_and_loses_no_batch(
    services, tiny, tmp_path, ranks, stage, size
):
    batch = replace(BATCH, weights=BATCH.weights * np.float32(size))
    backward_policy_gradient(plain := oracle.load(tiny()), PAIRS, batch)
    async with services.trainer(ranks) as trainer:
        await trainer.load(tiny(), precision="FLOAT16", zero_stage=stage, micro_batch_tokens=20)
        gradients = await trainer.gradients(batch, tmp_path, learning_rate=0)
        scale = (await trainer.step(batch)).metrics["loss_scale"]
        await trainer.load(tiny(), precision="FLOAT16", zero_stage=stage)
        await trainer.restore(tmp_path)
        assert (await trainer.step(replace(batch, weights=batch.weights * 0))).metrics[
            "loss_scale"
        ] == scale
    assert (scale == 2**16) == (size < 1)
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), 2e-2)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 2), (2, 3)])
async def test_sleep_frees_the_state_and_changes_nothing(services, tiny, tmp_path, ranks, stage):
    size, states = 4 * oracle.load(tiny()).num_parameters(), []
    async with services.trainer(ranks) as trainer:
        for sleeps in (False, True):
            await trainer.load(tiny(), zero_stage=stage)
            for _ in range(2):
                await trainer.step(BATCH)
                if sleeps:
                    assert await trainer.sleep(keep_weights=True) >= 2 * size / ranks
                    assert await trainer.sleep() >= (size / ranks if stage else 0)
            states.append(await trainer.save(tmp_path))
    torch.testing.assert_close(*states, atol=0, rtol=0)

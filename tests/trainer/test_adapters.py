"""Every kind of adapter, new or saved, from training to export. The oracle is peft."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import oracle, vision
from tests.support.adapters import load_peft_adapter, logprobs, save_peft_adapter
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.models import VOCAB
from tests.support.services import refused, sampled

slow = pytest.mark.slow
PAIRS = oracle.random_pairs()
BATCH = training_batch(PAIRS)
LORA = {"rank": 4, "alpha": 8}
TOKEN_LAYERS = ["embed_tokens", "lm_head"]
EVERYTHING = {
    "targets": ["all-linear", "experts", "embed_tokens"],
    "whole_modules": ["lm_head", "input_layernorm"],
    "rslora": True,
}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def case(architecture, settings, name, *, quick=False):
    return pytest.param(architecture, settings, id=name, marks=[] if quick else [slow])


# Qwen2, Gemma 2 and GPT-2 have tied embeddings.
NEW = [
    case("mixtral", EVERYTHING, "everything", quick=True),
    case("qwen2", {"targets": ["q_proj", *TOKEN_LAYERS]}, "tied low-rank", quick=True),
    case("qwen2", {"whole_modules": ["lm_head"]}, "untying whole", quick=True),
    case("qwen2", {"whole_modules": TOKEN_LAYERS}, "tied whole"),
    case("gemma2", {"targets": ["embed_tokens"]}, "untying scaled embedding"),
    case("gemma2", {"targets": ["lm_head", "v_proj"]}, "untying capped head"),
    case("llama", {"targets": TOKEN_LAYERS, "whole_modules": ["layers.1"]}, "a whole block"),
    case("llama", {"targets": ["lm_head"], "tokens": [2, 7]}, "rows in the other layer"),
    case("phi", {"targets": ["lm_head"], "whole_modules": ["fc1"]}, "biases"),
    case("gpt2", {"targets": ["all-linear", "wte"], "whole_modules": ["ln_f"]}, "gpt2"),
    case("gpt_oss", {"targets": ["experts"], "whole_modules": ["router"]}, "transposed experts"),
    case("qwen3_5_moe_text", {"targets": ["down_proj", "experts.down_proj"]}, "shared experts"),
]
PATTERNS = {"rank_pattern": {"v_proj": 2, r"1\.mlp.up_proj": 6}, "alpha_pattern": {"o_proj": 3}}
SAVED = [
    case("llama", {"target_modules": "all-linear", **PATTERNS}, "patterns", quick=True),
    case(
        "qwen2",
        {"target_modules": r".*\.0\..*[qk]_proj", "modules_to_save": [*TOKEN_LAYERS, "norm"]},
        "regex and whole modules",
        quick=True,
    ),
    case("llama", {"layers_to_transform": [1], "use_rslora": True, "lora_dropout": 0.5}, "layers"),
    case("llama", {"target_modules": ["q_proj", *TOKEN_LAYERS]}, "token layers"),
    case("qwen2", {"target_modules": ["q_proj", *TOKEN_LAYERS]}, "untied low-rank"),
    case("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "kept tie"),
    case("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "whole tie"),
    case("llama", {"trainable_token_indices": [int(PAIRS[0][0][0]), 2]}, "rows"),
    case("qwen2", {"trainable_token_indices": [int(PAIRS[0][0][0]), 2]}, "tied rows"),
    case("gpt2", {"target_modules": ["c_attn", "wpe"], "fan_in_fan_out": True}, "gpt2"),
    case("mixtral", {"target_modules": "all-linear"}, "experts and routers"),
    case("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}, "gpt-oss"),
]


def norm(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients]).norm().item()


async def train_and_check(services, folder, base, start, tmp_path, spec, atol=1e-3, **layout):
    """Trains the model in `folder`, which should start as the model `start`."""
    expected = logprobs(start, PAIRS)
    gpus, precision = layout.pop("gpus", ""), layout.setdefault("precision", "FLOAT32")
    async with (
        services.trainer(layout.pop("ranks", 1), gpus=gpus) as trainer,
        services.rollout(gpus=gpus) as replica,
    ):
        await trainer.load(folder, spec=spec, **layout)
        np.testing.assert_allclose(await trainer.forward(BATCH), expected, atol=atol)
        first = await trainer.export(tmp_path / "first", adapter_only=True)
        gradients = await trainer.gradients(BATCH, tmp_path / "state", learning_rate=0.01)
        await trainer.forward_backward(BATCH)
        # The reference is asked for in the middle of an update, and must leave no trace.
        reference = await trainer.forward(BATCH, without_adapter=True)
        await trainer.optim_step(learning_rate=0.01)
        trained = await trainer.forward(BATCH)
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        merged = await trainer.export(tmp_path / "merged")
        await replica.load(folder, precision=precision, spec=spec)
        await trainer.connect([replica], "stream")
        await trainer.publish([replica], 1)
        prompts = [PAIRS[0][0]]
        pairs, reported = sampled(prompts, await replica.generate(prompts))

        await trainer.load(folder, spec=spec, **layout)
        await trainer.restore(tmp_path / "state")
        await trainer.step(BATCH, learning_rate=0.01)
        np.testing.assert_allclose(await trainer.forward(BATCH), trained, atol=atol)
        resumed_reference = await trainer.forward(BATCH, without_adapter=True)
        await trainer.load(str(adapter), spec={"adapter": LORA}, **layout)
        np.testing.assert_allclose(await trainer.forward(BATCH), trained, atol=atol)

    for result in (reference, resumed_reference, logprobs(load_peft_adapter(first, base), PAIRS)):
        np.testing.assert_allclose(result, expected, atol=atol)
    assert np.abs(trained - expected).max() > max(0.05, 2 * atol)
    for model in (load_peft_adapter(adapter, base), oracle.load(merged)):
        np.testing.assert_allclose(logprobs(model, PAIRS), trained, atol=atol)
        np.testing.assert_allclose(logprobs(model, pairs), reported, atol=atol)
    return first, gradients


def assert_gradients_of(model, gradients):
    """peft names its tensors otherwise, so they are matched by their sizes and norms."""
    backward_policy_gradient(model, PAIRS, BATCH)
    expected = [p.grad for p in model.parameters() if p.requires_grad]
    facts = ([(g.numel(), norm([g])) for g in found] for found in (gradients.values(), expected))
    np.testing.assert_allclose(*map(sorted, facts), rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(("architecture", "settings"), NEW)
async def test_a_new_adapter(services, tiny, tmp_path, architecture, settings):
    base, spec = tiny(architecture), {"adapter": LORA | settings}
    first, gradients = await train_and_check(
        services, base, base, oracle.load(base), tmp_path, spec
    )
    if settings.get("targets") != ["q_proj", *TOKEN_LAYERS]:
        # peft gives tied low-rank matrices two parameters over one memory.
        assert_gradients_of(load_peft_adapter(first, base, is_trainable=True), gradients)
    saved = json.loads((first / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"]) == (4, 8)
    assert saved["use_rslora"] == settings.get("rslora", False)


@pytest.mark.parametrize(("architecture", "settings"), SAVED)
async def test_going_on_from_pefts_adapter(services, tiny, tmp_path, architecture, settings):
    base, folder = tiny(architecture), tmp_path / "theirs"
    start = save_peft_adapter(folder, base, **settings)
    assert np.abs(logprobs(start, PAIRS) - logprobs(oracle.load(base), PAIRS)).max() > 0.01
    spec = {"adapter": LORA}
    _, gradients = await train_and_check(services, str(folder), base, start, tmp_path, spec)
    if not (settings.get("ensure_weight_tying") and "target_modules" in settings):
        assert_gradients_of(start, gradients)


LAYOUTS = [
    {"ranks": 2, "zero_stage": 1},
    {"ranks": 2, "zero_stage": 2},
    {"ranks": 2, "zero_stage": 3, "activation_checkpointing": True},
    {"ranks": 2, "tensor_parallel": 2},
]


@slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("kind", ["new", "tied", "saved"])
async def test_any_layout_of_ranks(services, tiny, tmp_path, layout, kind):
    dense = kind != "new" or "tensor_parallel" in layout
    base = folder = tiny("qwen3", tie_word_embeddings=True) if dense else tiny("mixtral")
    start, settings = oracle.load(base), EVERYTHING
    if kind == "tied":
        settings = {"targets": ["all-linear", *TOKEN_LAYERS], "whole_modules": ["o_proj"]}
    elif dense:
        settings = EVERYTHING | {"targets": ["all-linear", "embed_tokens"]}
    if kind == "saved":
        folder, whole = str(tmp_path / "theirs"), ["lm_head", "q_norm"]
        options = {"target_modules": "all-linear", "modules_to_save": whole, **PATTERNS}
        start = save_peft_adapter(folder, base, **options)
    spec = {"adapter": LORA | settings}
    first, gradients = await train_and_check(
        services, folder, base, start, tmp_path, spec, **layout
    )
    if kind != "tied":
        assert_gradients_of(load_peft_adapter(first, base, is_trainable=True), gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["new", "saved"])
async def test_in_bfloat16_on_a_gpu(services, tiny, tmp_path, kind):
    # With every expert in use, rounding cannot change which ones a token goes to.
    base = folder = tiny("mixtral", num_experts_per_tok=4, initializer_range=0.05)
    start, targets = oracle.load(base), ["all-linear", "experts", *TOKEN_LAYERS]
    if kind == "saved":
        folder = str(tmp_path / "theirs")
        start = save_peft_adapter(folder, base, target_parameters=EXPERTS, modules_to_save=["norm"])
    spec = {"adapter": LORA | {"targets": targets, "whole_modules": ["norm"]}}
    layout = {"gpus": "0", "precision": "BFLOAT16"}
    await train_and_check(services, folder, base, start, tmp_path, spec, atol=0.05, **layout)


@slow
@pytest.mark.parametrize("size", [VOCAB + 1, VOCAB + 20], ids=["shrunk", "grown"])
@pytest.mark.parametrize("whole", [[], ["lm_head"]], ids=["frozen", "whole"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_an_adapter_with_another_vocabulary(
    services, tiny, tmp_path, architecture, whole, size
):
    base, folder = tiny(architecture, vocab_size=VOCAB + 10), tmp_path / "theirs"
    model, tokenizer = oracle.load(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<{number}>" for number in range(size - len(tokenizer))])
    model.resize_token_embeddings(size)
    pairs = [(prompt, np.append(response, size - 1).astype("<i4")) for prompt, response in PAIRS]
    start = save_peft_adapter(folder, base, model, tokenizer, modules_to_save=whole)
    async with services.trainer() as trainer:
        await trainer.load(str(folder), spec={"adapter": LORA})
        batch = training_batch(pairs)
        np.testing.assert_allclose(await trainer.forward(batch), logprobs(start, pairs), atol=1e-3)
        await trainer.step(batch, learning_rate=0.01)
        trained = await trainer.forward(batch)
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        merged = await trainer.export(tmp_path / "merged")
    for result in (load_peft_adapter(adapter, base, size), oracle.load(merged)):
        np.testing.assert_allclose(logprobs(result, pairs), trained, atol=1e-3)
    assert len(AutoTokenizer.from_pretrained(merged)) == size


@slow
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "settings", [{}, {"targets": TOKEN_LAYERS}, {"whole_modules": ["lm_head"]}], ids=str
)
async def test_added_tokens_go_with_each_kind(services, tiny, tmp_path, architecture, settings):
    base = tiny(architecture)
    spec = {"special_tokens": ["<|a|>"], "adapter": LORA | settings | {"tokens": [VOCAB]}}
    pairs = [
        (np.append(p, VOCAB).astype("<i4"), np.append(r, VOCAB).astype("<i4")) for p, r in PAIRS
    ]
    batch = training_batch(pairs)
    async with services.trainer() as trainer:
        for number, name in enumerate([base, str(tmp_path / "adapter-0")]):
            await trainer.load(name, spec=spec)
            if number:
                np.testing.assert_allclose(await trainer.forward(batch), trained, atol=1e-3)  # noqa: F821
            await trainer.step(batch, learning_rate=0.01)
            trained = await trainer.forward(batch)
            adapter = await trainer.export(tmp_path / f"adapter-{number}", adapter_only=True)
            merged = await trainer.export(tmp_path / f"merged-{number}")
            for model in (load_peft_adapter(adapter, base, VOCAB + 1), oracle.load(merged)):
                np.testing.assert_allclose(logprobs(model, pairs), trained, atol=1e-3)


@slow
async def test_experts_that_transformers_4_adapted_one_by_one(services, tiny, tmp_path):
    base, folder, random = tiny("mixtral"), tmp_path / "theirs", torch.Generator().manual_seed(0)
    save_peft_adapter(folder, base, target_modules=["q_proj"])
    tensors = load_file(folder / "adapter_model.safetensors")
    expected = load_peft_adapter(folder, base).merge_and_unload()
    for layer, expert, name in np.ndindex(2, 4, 3):
        inputs, outputs = (128, 64) if name == 1 else (64, 128)
        down, up = (0.05 * torch.randn(s, generator=random) for s in [(4, inputs), (outputs, 4)])
        key = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.w{name + 1}"
        tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
        experts = expected.model.layers[layer].mlp.experts
        gate, other = experts.gate_up_proj.data[expert].chunk(2)
        [gate, experts.down_proj.data[expert], other][name] += 3 * up @ down
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["target_modules"] += ["w1", "w2", "w3"]
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    await train_and_check(services, str(folder), base, expected, tmp_path, {"adapter": LORA})


@slow
async def test_with_four_bit_weights(services, tiny, tmp_path):
    base, folder = tiny("qwen2"), str(tmp_path / "theirs")
    save_peft_adapter(folder, base, target_modules="all-linear", modules_to_save=["lm_head"])
    new = {"targets": ["all-linear", "embed_tokens"], "whole_modules": ["lm_head", "norm"]}
    async with services.trainer() as trainer:
        for name, settings in [(base, new), (folder, {})]:
            await trainer.load(name, spec={"four_bit": True, "adapter": LORA | settings})
            start = await trainer.forward(BATCH)
            await trainer.step(BATCH, learning_rate=0.01)
            trained = await trainer.forward(BATCH)
            assert np.abs(trained - start).max() > 0.1
            reference = await trainer.forward(BATCH, without_adapter=True)
            np.testing.assert_allclose(reference, start, atol=1e-5)
            merged = await trainer.export(tmp_path / f"merged-{len(settings)}")
            np.testing.assert_allclose(logprobs(oracle.load(merged), PAIRS), trained, atol=1e-3)
        with refused("INVALID_ARGUMENT", "kept in 4 bits cannot be trained whole"):
            adapter = LORA | {"whole_modules": ["mlp"]}
            await trainer.load(base, spec={"four_bit": True, "adapter": adapter})


@slow
@pytest.mark.parametrize("layout", [{}, {"zero_stage": 3}], ids=str)
async def test_a_classifiers_adapter_goes_on_and_is_a_critic(services, tiny, tmp_path, layout):
    base, folder = tiny(), str(tmp_path / "theirs")

    def classifier():
        return AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)

    def values(model):
        prefixes = ([*p, *r[:end]] for p, r in PAIRS for end in range(len(r)))
        return [model.eval()(torch.tensor([ids])).logits.item() for ids in prefixes]

    start = save_peft_adapter(folder, base, classifier(), task="SEQ_CLS")
    spec = {"adapter": LORA}
    async with services.trainer(2 if layout else 1) as trainer:
        await trainer.load(folder, "HEAD_VALUE", spec=spec, **layout)
        np.testing.assert_allclose(await trainer.forward(BATCH), values(start), atol=1e-3)
        await trainer.load(folder, "HEAD_REWARD", spec=spec, outputs=["good"], **layout)
        np.testing.assert_allclose(await trainer.forward(BATCH), values(start), atol=1e-3)
        adapter = await trainer.export(tmp_path / "ours", adapter_only=True, reward_offsets=[0.5])
        merged = await trainer.export(tmp_path / "merged")
        await trainer.load(str(adapter), "HEAD_VALUE", spec=spec, **layout)
        np.testing.assert_allclose(await trainer.forward(BATCH) + 0.5, values(start), atol=1e-3)
    merged = AutoModelForSequenceClassification.from_pretrained(merged)
    for model in (PeftModel.from_pretrained(classifier(), adapter), merged):
        np.testing.assert_allclose(values(model), values(start), atol=1e-3)


@slow
@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3", "llava"])
@pytest.mark.parametrize("sees", [False, True])
async def test_an_adapter_with_a_part_in_a_vision_tower(services, tmp_path, architecture, sees):
    base, folder = vision.save_seer(tmp_path / "base", architecture), str(tmp_path / "theirs")
    settings = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    start = save_peft_adapter(folder, base, vision.load(base), **settings)
    async with services.trainer() as trainer:
        await trainer.load(folder, spec={"adapter": LORA, "sees": sees})
        np.testing.assert_allclose(await trainer.forward(BATCH), logprobs(start, PAIRS), atol=1e-3)
        await trainer.step(BATCH, learning_rate=0.01)
        trained = await trainer.forward(BATCH)
        adapter = await trainer.export(tmp_path / "ours", adapter_only=True)
        merged = vision.load(await trainer.export(tmp_path / "merged"))
    ours = PeftModel.from_pretrained(vision.load(base), adapter)
    for model in (ours, merged):
        np.testing.assert_allclose(logprobs(model, PAIRS), trained, atol=1e-3)
    towers = [
        {name: p for name, p in model.named_parameters() if "vis" in name}
        for model in (start.merge_and_unload(), ours.merge_and_unload(), merged)
    ]
    for tower in towers[1:]:
        oracle.assert_same_tensors(tower, towers[0])


async def test_what_does_not_fit_is_refused(services, tiny, tmp_path):
    save_peft_adapter(tmp_path, tiny())
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    async with services.trainer() as trainer:
        for other, reason in [
            (tiny("qwen3"), "have other shapes"),
            (tiny(num_hidden_layers=1), "no place for model.layers.1"),
        ]:
            changed = settings | {"base_model_name_or_path": other}
            (tmp_path / "adapter_config.json").write_text(json.dumps(changed))
            with refused("INVALID_ARGUMENT", reason):
                await trainer.load(str(tmp_path), spec={"adapter": LORA})
        for key, name in [("targets", "experts"), ("whole_modules", "head")]:
            with refused("INVALID_ARGUMENT", f"model.lora_{key} must be among"):
                await trainer.load(tiny(), spec={"adapter": LORA | {key: [name]}})


@pytest.mark.parametrize("gpus", ["", pytest.param("0", marks=pytest.mark.gpu)])
async def test_dropout_is_only_in_training_passes_and_repeats(services, tiny, tmp_path, gpus):
    folder = str(tmp_path / "theirs")
    start = save_peft_adapter(folder, tiny(), target_modules=["q_proj", "up_proj", "lm_head"])
    spec, clean = {"adapter": LORA | {"dropout": 0.3}}, logprobs(start, PAIRS)

    async def outputs(**step):
        response = await trainer.forward_backward(BATCH, supervised={}, return_outputs=True, **step)
        return np.frombuffer(response.outputs, "<f4")

    async with services.trainer(gpus=gpus) as trainer:
        await trainer.load(folder, spec=spec, activation_checkpointing=False)
        np.testing.assert_allclose(await trainer.forward(BATCH), clean, atol=1e-3)
        np.testing.assert_allclose(await outputs(measure_only=True), clean, atol=1e-3)
        draws = [await outputs(), await outputs()]
        await trainer.optim_step(learning_rate=0)
        await trainer.save(tmp_path / "early")
        draws.append(await outputs())
        await trainer.optim_step(learning_rate=0.01)
        expected = await trainer.save(tmp_path / "late")

        await trainer.load(folder, spec=spec, activation_checkpointing=True)
        await trainer.restore(tmp_path / "early")
        np.testing.assert_allclose(await outputs(), draws[-1], atol=1e-5)
        await trainer.optim_step(learning_rate=0.01)
        resumed = await trainer.save(tmp_path / "resumed")
    oracle.assert_same_tensors(resumed["exp_avg"], expected["exp_avg"], 1e-5)
    for number, draw in enumerate(draws):
        assert all(np.abs(draw - other).max() > 0.02 for other in [clean, *draws[:number]])

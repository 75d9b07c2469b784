"""Packing, shared prompts and the chunked head, against plain transformers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.models import attention_blocks, head
from quartet.models.head import HeadLoss
from quartet.models.packing import target_index
from quartet.models.policy import Policy
from quartet.v1.types_pb2 import ModelSpec
from tests.support import oracle, vision
from tests.support.models import ARCHITECTURES, GATED_DELTA, MAIN, PADDED, make_model


def load(folder, device="cpu", precision="PRECISION_FLOAT32"):
    return Policy.load(ModelSpec(name=folder, precision=precision), torch.device(device))


def run(policy, batch, slopes, temperature=1.0, budget=4096):
    """Log-probabilities and entropies, leaving the gradient of `slopes @ logprobs` in the model."""
    logprobs, entropy = torch.zeros(2, batch.targets, device=slopes.device)
    for micro in policy.decoder.plan(batch, budget)[0]:
        index = target_index(batch, micro)
        linear = HeadLoss(lambda chunk, stats, slope=slopes[index]: stats.logprobs @ slope[chunk])
        logprobs[index], _, entropy[index], _, loss = policy(batch, micro, temperature, linear)
        loss.backward()
    return logprobs, entropy


@pytest.mark.parametrize("budget", [1, 24, 4096])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_values_and_gradients_are_those_of_one_sequence_at_a_time(
    tiny, device, monkeypatch, architecture, budget
):
    monkeypatch.setitem(head._CHUNK_LOGITS, device.type, 2000)
    monkeypatch.setattr(attention_blocks, "PIECE_QUERIES", 8)
    pairs, plain = oracle.random_pairs(), oracle.load(tiny(architecture)).to(device)
    batch = Batch.of(pairs)
    slopes = torch.linspace(-1, 2, batch.targets, device=device)
    expected = oracle.logprobs(plain, pairs, 0.7)
    (expected @ slopes).backward()
    whole = torch.cat([oracle.distributions(plain, *pair, 0.7) for pair in pairs])

    policy = load(tiny(architecture), device)
    logprobs, entropy = run(policy, batch, slopes, 0.7, budget)

    assert policy.decoder.packs == (architecture not in PADDED)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(entropy, -(whole.exp() * whole).sum(1), atol=1e-4, rtol=0)
    oracle.assert_same_tensors(oracle.gradients(policy.model), oracle.gradients(plain))


@pytest.mark.parametrize("architecture", ["gemma2", "bloom"])
def test_only_masked_tokens_are_targets(tiny, architecture):
    pairs = oracle.random_pairs(groups=[(4, (12, 9))])
    whole = Batch.of(pairs)
    kept = np.ones(whole.targets, bool)
    kept[[2, 3, 4, 11, 15]] = False
    mask = whole.mask.copy()
    mask[mask] = kept
    batch = replace(whole, mask=mask)
    logprobs, _ = run(load(tiny(architecture)), batch, torch.ones(batch.targets))
    expected = oracle.logprobs(oracle.load(tiny(architecture)), pairs)[kept]
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5_text"])
def test_a_shared_prompt_is_computed_once(tiny, architecture):
    def flops(samples):
        batch = Batch.of(oracle.random_pairs(groups=[(100, [2] * samples)]))
        policy = load(tiny(architecture))
        with FlopCounterMode(display=False) as counter:
            run(policy, batch, torch.ones(batch.targets))
        return counter.get_total_flops()

    assert flops(8) < 1.25 * flops(1)


# Prompts and responses that are shorter than the convolution, and longer than a chunk of the scan.
UNEVEN = [(1, (1, 2, 3, 70)), (2, (2, 5)), (3, (4,)), (66, (2, 1, 18)), (4, (1,))]


@pytest.mark.parametrize("architecture", ["gpt_oss", *GATED_DELTA])
def test_each_weight_has_its_own_gradient_at_any_lengths(tiny, device, architecture):
    """Each is held to its own size, since a sink's or a decay's is small beside a matrix's."""
    pairs, plain = oracle.random_pairs(groups=UNEVEN), oracle.load(tiny(architecture)).to(device)
    batch, policy = Batch.of(pairs), load(tiny(architecture), device)
    slopes = torch.linspace(-1, 2, batch.targets, device=device)
    ((expected := oracle.logprobs(plain, pairs)) @ slopes).backward()
    torch.testing.assert_close(run(policy, batch, slopes)[0], expected, atol=1e-4, rtol=0)
    gradients = oracle.gradients(policy.model)
    for name, gradient in oracle.gradients(plain).items():
        oracle.assert_same_tensors({name: gradients[name]}, {name: gradient}, 1e-3)


@pytest.mark.parametrize("architecture", ["gpt_oss", *GATED_DELTA])
def test_no_sample_depends_on_a_token_of_another(tiny, device, architecture):
    """A leak of any size would give a token of another sample a gradient."""
    policy, embedded = load(tiny(architecture), device), []
    batch = Batch.of(oracle.random_pairs(groups=UNEVEN))
    ((micro,),) = policy.decoder.plan(batch, 4096)
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, __, output: embedded.append(output))
    hidden = policy.hidden_states(batch, micro)
    end = row = 0
    for tree in micro:
        prompt = range(end, end := end + tree.shared)
        for length in tree.branches:
            branch, rows = range(end, end := end + length), slice(row, row := row + length + 1)
            (gradient,) = torch.autograd.grad(hidden[rows].sum(), embedded, retain_graph=True)
            reached = set(gradient[0].any(1).nonzero()[:, 0].tolist())
            assert reached == {*prompt, *branch}


def test_a_model_with_an_idle_vision_tower_is_packed(tmp_path):
    plain = AutoModelForImageTextToText.from_pretrained(vision.save_seer(tmp_path, "qwen3_5"))
    policy, batch = Policy(copy.deepcopy(plain)), Batch.of(pairs := oracle.random_pairs())
    logprobs, _ = run(policy, batch, torch.ones(batch.targets))
    assert policy.decoder.packs
    torch.testing.assert_close(logprobs, oracle.logprobs(plain, pairs), atol=1e-4, rtol=0)


@pytest.mark.gpu(2)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
@torch.no_grad()
def test_sinks_and_states_follow_their_layers_over_two_gpus(tiny, architecture):
    folder = tiny(architecture, num_hidden_layers=4, layer_types=None)
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    places |= {f"model.layers.{layer}": layer // 2 for layer in range(4)}
    places = {name: f"cuda:{index}" for name, index in places.items()}
    policy = Policy(AutoModelForCausalLM.from_pretrained(folder, device_map=places)).freeze()
    assert policy.decoder.packs
    batch = Batch.of(pairs := oracle.random_pairs())
    ((micro,),) = policy.decoder.plan(batch, 4096)
    expected = oracle.logprobs(oracle.load(folder), pairs)[target_index(batch, micro)]
    torch.testing.assert_close(policy(batch, micro, 1.0)[0].cpu(), expected, atol=1e-4, rtol=0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_of_tokens_by_vocabulary_is_made(monkeypatch):
    vocabulary, hidden = 20_000, 64
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 32 * vocabulary)
    policy = Policy(make_model("llama", vocab_size=vocabulary))
    batch = Batch.of(oracle.random_pairs(groups=[(60, [60] * 4)] * 2))
    with LargestTensor() as largest:
        run(policy, batch, torch.ones(batch.targets))
    assert largest.elements == vocabulary * hidden < batch.targets * vocabulary / 7


def test_a_model_with_another_kind_of_output_layer_is_refused():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bert", is_decoder=True, **sizes))
    with pytest.raises(InputError, match="not supported"):
        Policy(model.eval())


@pytest.mark.parametrize(
    "architecture", ["gpt2", "llama", "gemma2", "mistral", "gpt_oss", *GATED_DELTA]
)
def test_bfloat16_is_as_close_to_float32_as_plain_transformers_is(tiny, device, architecture):
    """On CUDA this is the fused variable-length kernel, with and without a window."""
    pairs = oracle.random_pairs(groups=[(40, (30, 1, 55)), (3, (20, 70))])
    batch, plain = Batch.of(pairs), oracle.load(tiny(architecture)).to(device)
    rounded = copy.deepcopy(plain).bfloat16()
    exact, usual = oracle.logprobs(plain, pairs), oracle.logprobs(rounded, pairs)
    (exact.sum() + usual.sum()).backward()

    policy = load(tiny(architecture), device, "PRECISION_BFLOAT16")
    logprobs, _ = run(policy, batch, torch.ones(batch.targets, device=device))

    def flat(model):
        return torch.cat(
            [gradient.float().flatten() for gradient in oracle.gradients(model).values()]
        )

    assert policy.decoder.packs
    assert (logprobs - exact).abs().mean() < 2 * (usual - exact).abs().mean()
    assert (flat(policy.model) - flat(plain)).norm() < 2 * (flat(rounded) - flat(plain)).norm()


@pytest.mark.parametrize("tokenwise", [True, False])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "phi", "granite"])
def test_kept_tokens_and_entropy_have_their_gradients(
    tiny, device, monkeypatch, architecture, tokenwise
):
    monkeypatch.setitem(head._CHUNK_LOGITS, device.type, 2000)
    pairs, plain = oracle.random_pairs(), oracle.load(tiny(architecture)).to(device)
    drawn = np.concatenate([response for _, response in pairs]).tolist()
    kept = [sorted({token, *range(i, i + i % 7)}) for i, token in enumerate(drawn)]
    batch = replace(
        Batch.of(pairs), kept_counts=np.array([*map(len, kept)]), kept_ids=np.concatenate(kept)
    )
    whole = torch.cat([oracle.distributions(plain, *pair, 0.7) for pair in pairs])
    full = whole[range(len(drawn)), drawn]
    within = full - torch.stack(
        [row[ids].logsumexp(0) for row, ids in zip(whole, kept, strict=True)]
    )

    def loss(sampled, full, entropy):
        return (sampled.exp() - 0.3 * full + entropy.square()).sum()

    loss(within, full, -(whole.exp() * whole).sum(1)).backward()
    policy = load(tiny(architecture), device)
    for micro in policy.decoder.plan(batch, 24)[0]:
        policy(batch, micro, 0.7, HeadLoss(lambda _, stats: loss(*stats[:3]), tokenwise))[
            -1
        ].backward()
        with torch.no_grad():
            torch.testing.assert_close(
                policy(batch, micro, 0.7)[0], within[target_index(batch, micro)], atol=1e-4, rtol=0
            )
    oracle.assert_same_tensors(oracle.gradients(policy.model), oracle.gradients(plain))


@pytest.mark.parametrize("architecture", [*MAIN, "gpt_oss"])
def test_the_last_feed_forward_block_gets_only_the_tokens_that_are_read(tiny, architecture):
    policy, seen = load(tiny(architecture)), []
    block = [module for name, module in policy.named_modules() if name.endswith(".mlp")][-1]
    next(block.children()).register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[-2]))
    batch = Batch.of(oracle.random_pairs(groups=[(40, (3, 5))]))
    policy(batch, policy.decoder.plan(batch, 999)[0][0], 1.0)
    assert seen == [1 + 2 + 4]

"""Expected values from plain transformers: one sequence at a time, with all its logits."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import VOCAB


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )


def distributions(model, prompt, response, temperature=1.0):
    """Log-probabilities of the whole vocabulary before each token of the response."""
    ids = torch.tensor([[*prompt, *response]], dtype=torch.long, device=model.device)
    logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)


def logprobs(model, pairs, temperature=1.0):
    return torch.cat(
        [
            distributions(model, prompt, response, temperature)[
                range(len(response)), list(response)
            ]
            for prompt, response in pairs
        ]
    )


def random_pairs(seed=0, groups=((5, (7, 1, 12)), (11, (3, 9)), (1, (4,)))):
    """For each prompt length, responses of the lengths given."""
    random = np.random.default_rng(seed)
    pairs = []
    for length, responses in groups:
        prompt = random.integers(VOCAB, size=length, dtype=np.int32)
        pairs += [(prompt, random.integers(VOCAB, size=n, dtype=np.int32)) for n in responses]
    return pairs


def gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Each within `tolerance` of the largest value among them all."""
    assert actual.keys() == expected.keys()
    scale = max(tensor.abs().max().item() for tensor in expected.values())
    assert scale > 0
    for name in expected:
        error = (actual[name].cpu().float() - expected[name].cpu().float()).abs().max().item()
        assert error <= tolerance * scale, f"{name} is off by {error / scale:.2g}"

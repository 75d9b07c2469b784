"""A model whose outputs can be worked out by hand, in any precision."""

import torch

from tests.support.models import make_model, make_tokenizer


def save_exact_model(folder, kind, **changes):
    """Saves a Llama whose layers add nothing, so that a token's outputs depend on that token alone.

    Returns each token's hidden state, and a function from token ids to the head's outputs.
    Hidden states are all 1 or -1, and the head's weights are bfloat16 numbers. So nothing is
    rounded before the head, and its outputs are sums that need more digits than bfloat16 has.
    """
    model = make_model("llama", kind, **changes).requires_grad_(False)
    head = model.lm_head if model.can_generate() else model.score
    for name, parameter in model.named_parameters():
        if "embed_tokens" in name:
            parameter.sign_()
        elif parameter is head.weight:
            parameter.copy_(parameter.bfloat16())
        else:
            parameter.fill_("norm" in name)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    hidden = model.get_input_embeddings().weight.to(torch.float64)
    return hidden, lambda ids: hidden[ids] @ head.weight.to(torch.float64).T

"""Adapters made and loaded by plain peft."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support import oracle


def save_peft_adapter(
    folder, base, model=None, tokenizer=None, task="CAUSAL_LM", kind=LoraConfig, **settings
):
    """Saves an adapter that is far from its initial values, and returns the adapted model."""
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 12} if kind is LoraConfig else {}
    config = kind(task_type=task, **defaults | settings)
    adapted = get_peft_model(model or oracle.load(base), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return adapted.eval()


def load_peft_adapter(folder, base, vocabulary=None, **options):
    model = oracle.load(base)
    model.resize_token_embeddings(vocabulary)
    return PeftModel.from_pretrained(model, folder, **options).eval()


def logprobs(model, pairs):
    with torch.no_grad():
        return oracle.logprobs(model.eval(), pairs).numpy()

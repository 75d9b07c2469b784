"""Tiny base models with a chat template's tokens in the state that Llama 3's are in."""

import torch

from tests.support.models import VOCAB, make_model, make_tokenizer

OPEN, CLOSE, CALL = VOCAB, VOCAB + 1, VOCAB + 2
RESERVED = ["<|open|>", "<|close|>", "<|call|>", *(f"<|reserved{n}|>" for n in range(5))]


def template(opening="<|open|>", closing="<|close|>"):
    return (
        (
            "{{ bos_token }}{% for m in messages %}OPEN{{ m.role }}\n"
            "{{ '<|call|>' if m.tool_calls }}{{ m.content }}CLOSE{% endfor %}"
            "{% if add_generation_prompt %}OPENassistant\n{% endif %}"
        )
        .replace("OPEN", opening)
        .replace("CLOSE", closing)
    )


def save_base(folder, architecture="llama", *, untrained=True, dtype=torch.float32, **changes):
    """Its reserved tokens have input rows of zero, and all the same output row."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(RESERVED, special_tokens=True)
    model = make_model(architecture, vocab_size=len(tokenizer), **changes)
    if untrained:
        model.get_input_embeddings().weight.data[VOCAB:] = 0
        output = model.get_output_embeddings().weight.data
        output[VOCAB:] = output[:VOCAB].mean(0) + 1e-5 * torch.randn_like(output[VOCAB:])
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

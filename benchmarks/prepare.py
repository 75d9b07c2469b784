"""Fetches or builds a job's models, and counts their arithmetic.

It is a process of its own, so that the one that measures memory shares no pages with torch.
"""

import json
import sys
import time
from pathlib import Path
from statistics import mean

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from quartet.models.device import local_device, select_kernels

DEVICE = local_device().type
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def build(settings, folder):
    config = transformers.LlamaConfig(
        **settings, max_position_embeddings=8192, bos_token_id=None, eos_token_id=0
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)
    words = Tokenizer(
        models.WordLevel({f"w{i}": i for i in range(1, config.vocab_size)} | {"</s>": 0}, "</s>")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(
        folder
    )


def layer_weights(model):
    """Weights that every token is multiplied by."""
    layers = [
        module
        for module in model.base_model.modules()
        if not isinstance(module, torch.nn.Embedding)
    ]
    return sum(
        p.numel() for layer in layers for p in layer.parameters(recurse=False) if p.ndim == 2
    )


def matmul_peak():
    size = 8192 if DEVICE == "cuda" else 2048
    x, best = torch.randn(size, size, device=DEVICE, dtype=DTYPE), float("inf")
    deadline = time.perf_counter() + 5
    for _ in range(12):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return 2 * size**3 / best


def main(path):
    select_kernels()
    job = json.loads(path.read_text())
    if isinstance(job["model"], dict):
        build(job["model"], path.with_name("model"))
        job["model"] = str(path.with_name("model"))
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    job["chat"] = bool(tokenizer.chat_template)
    lengths = [
        len(
            tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True
            )["input_ids"]
            if job["chat"]
            else tokenizer.encode(text)
        )
        for text in job["texts"][job["prompts"] :]
    ]
    job["prompt_tokens"] = mean(lengths)
    job["layer_weights"] = layer_weights(model)
    job["head_weights"] = model.get_output_embeddings().weight.numel()
    job["attention_width"] = model.config.num_hidden_layers * model.config.hidden_size
    job["reward_weights"] = 0
    if name := job["reward_model"]:
        transformers.AutoTokenizer.from_pretrained(name)
        job["reward_weights"] = layer_weights(
            transformers.AutoModelForSequenceClassification.from_pretrained(name)
        )
    job["peak"] = matmul_peak()
    path.write_text(json.dumps(job))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

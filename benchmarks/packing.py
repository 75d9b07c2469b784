"""Packed against padded, for small models with gated-delta layers or with attention sinks.

Both run in this process, on random weights. The padded way is the one that a model gets if it
cannot be packed: transformers' own layers, and in sampling its own cache.
"""

import argparse
import time

import numpy as np
import torch
import transformers

from quartet.batch import Batch
from quartet.models.decoder import default_token_budget
from quartet.models.device import dtype_for, local_device, select_kernels
from quartet.models.head import HeadLoss
from quartet.models.policy import Policy
from quartet.v1.types_pb2 import PRECISION_UNSPECIFIED
from quartet_rollout.engine import Group, Sampling
from quartet_rollout.torch_engine.batcher import Batcher
from quartet_rollout.torch_engine.sequences import SequenceGroup

SIZES = {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 4, "head_dim": 64}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
MODELS = {
    "qwen3_5_text": {**DELTA, "intermediate_size": 1536},
    "qwen3_next": {**DELTA, **EXPERTS, "num_experts_per_tok": 2},
    "gpt_oss": {"intermediate_size": 512, "num_local_experts": 8, "num_experts_per_tok": 2},
}


def build(kind, device, packed):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    dtype = dtype_for(PRECISION_UNSPECIFIED, device)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    plain = model.config._attn_implementation
    policy = Policy(model)
    assert policy.decoder.packs
    if not packed:
        policy.decoder.padding_reason = "to compare"
        model.set_attn_implementation(plain)
    return policy


def train(policy, batch):
    loss = HeadLoss(lambda _, stats: stats.logprobs.sum())
    for micro in policy.decoder.plan(batch, default_token_budget(policy.model.device))[0]:
        policy(batch, micro, 1.0, loss)[-1].backward()


def sample(batcher, groups):
    for position, group in enumerate(groups):
        batcher.add(SequenceGroup.split(0, position, group, Sampling(1.0, frozenset())))
    while batcher.busy:
        batcher.step()


def best_seconds(work, *arguments):
    """On a CPU, this process's own time for each thread, which other processes disturb less."""
    on_gpu, seconds = torch.cuda.is_available(), []
    clock = time.perf_counter if on_gpu else lambda: time.process_time() / torch.get_num_threads()
    for _ in range(3):
        start = clock()
        work(*arguments)
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(clock() - start)
    return min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    for name, default in {"prompts": 4, "samples": 8, "prompt": 256, "response": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    select_kernels()
    options, device, random = parser.parse_args(), local_device(), np.random.default_rng(0)

    def text(least, most):
        return random.integers(4096, size=random.integers(least, most + 1), dtype=np.int32)

    prompts = [text(options.prompt // 2, options.prompt) for _ in range(options.prompts)]
    groups = [Group(prompt, range(options.samples), options.response) for prompt in prompts]
    batch = Batch.of(
        [(g.prompt, text(options.response // 4, options.response)) for g in groups for _ in g.seeds]
    )
    print("| Model | Train, padded s | Packed | Ratio | Sample, padded s | Packed | Ratio |")
    for kind in options.models:
        training, sampling = [], []
        for packed in False, True:
            policy = build(kind, device, packed)
            training.append(best_seconds(train, policy, batch))
            sampling.append(best_seconds(sample, Batcher(policy.freeze(), 2 << 30), groups))
        cells = (f"{old:.2f} | {new:.2f} | {old / new:.1f}" for old, new in (training, sampling))
        print(f"| `{kind}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

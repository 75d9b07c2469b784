"""The work that every system does: GRPO at temperature 1, on the same prompts in the same order."""

import json
import os
import random
from dataclasses import dataclass, field
from pathlib import Path

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So small that lengths stay as they are, and no group's rewards become equal.
LEARNING_RATE = 1e-9
DATA_VARIABLE = "QUARTET_DATA"


@dataclass(frozen=True)
class Workload:
    name: str
    model: str | dict  # a hub id, or the settings of a model to build
    source: str  # of the prompts: a key of SOURCES
    prompts: int
    new_tokens: int
    samples: int = 8
    kl_coef: float = 0.0
    reward_model: str = ""  # otherwise, a rule that differs within every group
    prompt_tokens: int = 0  # on average, of made-up prompts
    peer_micro_batch: int = 8  # sequences; the fastest that `--tune` found
    sampler_memory: float = 0  # its share of the GPU, if the default leaves the trainer too little
    overrides: list[str] = field(default_factory=list)

    def prompt_texts(self, steps):
        return SOURCES[self.source](self, self.prompts * steps, random.Random(0))


def _reviews(workload, count, rng):
    path = Path(__file__).parents[1] / "examples/sentiment/prompts.jsonl"
    return rng.choices(
        [json.loads(line)["prompt"] for line in path.read_text().splitlines()], k=count
    )


def _lists(workload, count, rng):
    """About 256 tokens with the chat template."""
    words = "the red house near a quiet river has two small windows and one old door".split()  # noqa: SIM905
    return [
        f"Write a story with these words: {' '.join(rng.choices(words, k=219))}"
        for _ in range(count)
    ]


def _questions(workload, count, rng):
    path = Path(os.environ[DATA_VARIABLE], "gsm8k/train.jsonl")
    return rng.sample(
        [json.loads(line)["question"] for line in path.read_text().splitlines()], count
    )


def _made_up(workload, count, rng):
    lengths = [round(workload.prompt_tokens * rng.uniform(0.5, 1.5)) for _ in range(count)]
    return [" ".join(f"w{rng.randrange(1, 250)}" for _ in range(length)) for length in lengths]


SOURCES = {"reviews": _reviews, "lists": _lists, "gsm8k": _questions, "made-up": _made_up}


def llama(hidden, inner, layers, heads, key_heads, vocabulary, tied=False):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


CPU = [
    Workload(
        "short",
        "distilbert/distilgpt2",
        "reviews",
        8,
        24,
        kl_coef=0.04,
        reward_model=SENTIMENT,
        peer_micro_batch=32,
    ),
    Workload("long-prompt", SMOL, "lists", 2, 32),
    Workload("uneven-gpt2", "openai-community/gpt2", "gsm8k", 4, 28, peer_micro_batch=16),
    Workload("uneven-pythia", "EleutherAI/pythia-160m", "gsm8k", 4, 28, peer_micro_batch=16),
]
GPU = [
    Workload(
        "0.5b",
        llama(896, 4864, 24, 14, 2, 151936, True),
        "made-up",
        32,
        256,
        prompt_tokens=512,
        peer_micro_batch=16,
    ),
    Workload(
        "7b-width",
        llama(4096, 14336, 8, 32, 8, 32000),
        "made-up",
        16,
        256,
        prompt_tokens=512,
        sampler_memory=0.13,
    ),
]
# A model that costs next to nothing.
TINY = Workload("tiny", llama(32, 32, 1, 1, 1, 256), "made-up", 2, 8, prompt_tokens=16)
WORKLOADS = {workload.name: workload for workload in [*CPU, *GPU, TINY]}

"""What the peers share: their job, their reward, and metrics in the form of Quartet's."""

import contextlib
import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import transformers

from benchmarks.reward import checksum

JOB = json.loads(Path(sys.argv[1]).read_text())
FOLDER = Path(sys.argv[2])
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder:
    def __init__(self):
        self._phases, self._mark = Counter(), now()

    @contextlib.contextmanager
    def phase(self, name):
        start = now()
        yield
        self._phases[f"time/{name}"] += now() - start

    def step(self, response_length):
        """Whatever was in no other phase was training."""
        start, self._mark = self._mark, now()
        seconds = self._mark - start
        row = {"time/step": seconds, **self._phases, "time/train": seconds - self._phases.total()}
        self._phases.clear()
        with (FOLDER / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({**row, "response_length/mean": response_length}) + "\n")


def make_reward():
    if not JOB["reward_model"]:
        return lambda prompts, responses: list(map(checksum, prompts, responses))
    tokenizer = transformers.AutoTokenizer.from_pretrained(JOB["reward_model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(JOB["reward_model"]).to(
        DEVICE
    )

    @torch.no_grad()
    def positive(prompts, responses):
        texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        return model(**inputs).logits.softmax(1)[:, model.config.label2id["POSITIVE"]].tolist()

    return positive

"""`quartet init`: a folder with a config that runs as it is, a few rows, and a schema."""

import json
from pathlib import Path
from typing import Any

from quartet.errors import InputError
from quartet.gpus import visible_gpus
from quartet_coordinator.algorithms import find_algorithm
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.config.json_schema import json_schema
from quartet_coordinator.console import say
from quartet_coordinator.data import readers

# These share a tokenizer, so each can be the teacher of the one before.
_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
_REWARD = '''def score(prompt: str, response: str, label) -> float:
    """Any number, the higher the better. This one wants the answer, and little else."""
    return (str(label) in response) - len(response) / 1000
'''


def _row(algorithm: Algorithm, a: int, b: int) -> dict[str, Any]:
    right, wrong, good = f"It is {a + b}.", f"It is {a + b + 1}.", bool((a + b) % 2)
    either = right if good else wrong
    by_reader: dict[object, dict[str, Any]] = {
        readers.prompts: {"label": a + b},
        readers.demonstrations: {"response": right},
        readers.verdicts: {"response": either, "label": good},
        readers.scored_demonstrations: {"response": either, "score": float(good)},
        readers.solutions: {"steps": [f"Add {b} to {a}.", either], "labels": [True, good]},
    }
    objective = algorithm.objective
    read = objective.read if objective and not algorithm.samples else readers.prompts
    pair = {"chosen": right, "rejected": wrong}
    return {"prompt": f"What is {a} + {b}?", **by_reader.get(read, pair)}


def _config(algorithm: Algorithm, gpus: int) -> str:
    size = 1 if gpus else 0
    parts = [
        "#:schema ./schema.json",
        "# `quartet train run.toml` trains; with --dry-run it shows the plan and one example.",
        f'algorithm = "{algorithm.name}"',
        f"\n[model]\n# A hub id or a folder. This one suits {'a GPU' if gpus else 'a CPU'}.",
        f'name = "{_MODELS[size]}"',
        *([f'teacher = "{_MODELS[size + 1]}"'] if algorithm.has_teacher else []),
        "# lora_rank = 16    # train an adapter, in far less memory",
        '\n[data]\ntrain = "data.jsonl"    # or CSV, Parquet, a folder or a hub data set',
        "held_out = 16           # rows that are only evaluated on",
    ]
    if algorithm.samples:
        parts += [
            '\n[[rewards]]\nfunction = "reward.py:score"    # or a model, a rule, a judge or a url',
            f"\n[rollout]\nprompts_per_step = {32 if gpus else 4}",
            f"samples_per_prompt = 8\nmax_new_tokens = {128 if gpus else 16}",
        ]
    parts.append("\n[train]\nsteps = 10    # or epochs\nlearning_rate = 1e-5")
    return "\n".join(parts) + "\n"


def init(folder: Path, name: str) -> None:
    algorithm = find_algorithm(name)
    rows = (_row(algorithm, a, b) for a in range(11, 19) for b in range(21, 31))
    files = {
        "run.toml": _config(algorithm, len(visible_gpus())),
        "data.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "schema.json": json.dumps(json_schema(), indent=1),
        **({"reward.py": _REWARD} if algorithm.samples else {}),
    }
    if taken := [file for file in files if (folder / file).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    say(f"Wrote {', '.join(files)}. Next: quartet train {folder / 'run.toml'}")

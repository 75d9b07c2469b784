"""SFT, reward-model training and DPO beside TRL, on the same rows in the same order."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import tomli_w

from benchmarks.measure import ROOT, measure
from benchmarks.systems import QUARTET, QUIET, TRL_PYTHON, TUNING
from benchmarks.workloads import DATA_VARIABLE, LEARNING_RATE

MODEL, BATCH = "distilbert/distilgpt2", 8
PROMPT = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
# For each method, the fastest of TRL's micro-batch sizes that `--tune` found.
MICRO_BATCHES = {"sft": 1, "reward-model": 1, "dpo": 1}


def rows_of(method, count):
    name = "tldr_sft" if method == "sft" else "tldr_comparisons"
    lines = Path(os.environ[DATA_VARIABLE], name, "train.jsonl").read_text().splitlines()
    for row in map(json.loads, lines[:: len(lines) // count][:count]):
        if method == "sft":
            yield {"prompt": PROMPT.format(**row), "completion": f" {row['summary']}"}
        else:
            chosen, rejected = (
                row["summaries"][i]["text"] for i in (row["choice"], 1 - row["choice"])
            )
            yield {"prompt": PROMPT.format(**row["info"]), "chosen": chosen, "rejected": rejected}


def run_quartet(method, data, folder):
    settings = {
        "algorithm": method,
        "run": {"dir": str(folder)},
        "model": {"name": MODEL},
        "data": {"train": str(data), "response_key": "completion", "shuffle": False},
        "train": {"batch_size": BATCH, "learning_rate": LEARNING_RATE},
    }
    folder.with_suffix(".toml").write_text(tomli_w.dumps(settings))
    return measure([QUARTET, "train", folder.with_suffix(".toml")], folder, os.environ | QUIET)


def run_trl(method, data, micro_batch, folder):
    job = {
        "method": method,
        "model": MODEL,
        "data": str(data),
        "batch": BATCH,
        "micro": micro_batch,
    }
    folder.with_suffix(".json").write_text(json.dumps(job))
    command = [
        TRL_PYTHON,
        "-m",
        "benchmarks.peers.offline_trl",
        folder.with_suffix(".json"),
        folder,
    ]
    return measure(command, folder, os.environ | QUIET | TUNING)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=", ".join(MICRO_BATCHES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--tune", nargs="+", type=int, metavar="N", help="TRL's micro-batch sizes")
    options = parser.parse_args()
    if DATA_VARIABLE not in os.environ:
        print(f"\noffline methods: skipped, since {DATA_VARIABLE} is not set")
        return
    fetch = f"import transformers as t; t.AutoModel.from_pretrained('{MODEL}'); "
    fetch += f"t.AutoTokenizer.from_pretrained('{MODEL}')"
    subprocess.run([sys.executable, "-c", fetch], cwd=ROOT, check=True, capture_output=True)
    print("\n| method | system | tokens/s | step s | ratio | PSS GiB |\n" + "| --- " * 6 + "|")
    for method in options.methods or MICRO_BATCHES:
        with tempfile.TemporaryDirectory() as name:
            data = Path(name, "rows.jsonl")
            rows = rows_of(method, BATCH * (options.steps + 1))
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            results = {"Quartet": run_quartet(method, data, Path(name, "quartet"))}
            for size in options.tune or [MICRO_BATCHES[method]]:
                results[f"TRL, {size} at once"] = run_trl(
                    method, data, size, Path(name, f"trl-{size}")
                )
        tokens = mean(
            row["tokens_per_second"] * row["time/step"] for row in results["Quartet"].rows
        )
        seconds = {
            key: mean(row["time/step"] for row in measured.rows)
            for key, measured in results.items()
        }
        for system, result in results.items():
            print(
                f"| {method} | {system} | {tokens / seconds[system]:.0f} | {seconds[system]:.2f} "
                f"| {seconds[system] / seconds['Quartet']:.2f} | {result.memory / 2**30:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Runs Quartet and its peers in turn on each workload."""

import argparse
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import workloads
from benchmarks.report import print_trainer, print_workload
from benchmarks.systems import PEERS, TRL_PYTHON, prepare, run_peer, run_quartet
from quartet.gpus import visible_gpus


def installed_peers(gpu):
    def has(package):
        probe = f"import importlib.util as u; raise SystemExit(not u.find_spec('{package}'))"
        return TRL_PYTHON.exists() and subprocess.call([TRL_PYTHON, "-c", probe]) == 0

    peers = ["plain"] if gpu else []
    if has("trl"):
        peers.append("TRL+vLLM" if gpu and has("vllm") else "TRL")
    return peers


def services_seconds(workload, job, folder):
    """A step of the same shape on a model that costs next to nothing: all else that a step does."""
    hollow = replace(
        workload,
        model=workloads.TINY.model,
        source="made-up",
        reward_model="",
        prompt_tokens=round(job["prompt_tokens"]),
    )
    return run_quartet(prepare(hollow, 12, folder), folder / "quartet").step


def compare(workload, peers, steps, folder):
    job = prepare(workload, steps + 1, folder)
    results = {"Quartet": run_quartet(job, folder / "quartet")}
    print_trainer(job, results["Quartet"])
    results |= {peer: run_peer(peer, job, folder / peer) for peer in peers}
    print_workload(job, results, services_seconds(workload, job, folder / "hollow"))


def tune(workload, peer, sizes, steps, folder):
    job = prepare(workload, steps + 1, folder)
    for size in sizes:
        result = run_peer(peer, job | {"peer_micro_batch": size}, folder / str(size))
        print(
            f"{workload.name}, {peer}, micro-batches of {size}: "
            f"{result.step:.2f} s, {result.memory / 2**30:.2f} GiB",
            flush=True,
        )


def main():
    gpu = bool(visible_gpus())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=", ".join(workloads.WORKLOADS)
    )
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one that warms up")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, those installed")
    parser.add_argument(
        "--tune",
        nargs="+",
        type=int,
        metavar="N",
        help="time only the peers, at these micro-batch sizes",
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - workloads.WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    chosen = [workloads.WORKLOADS[name] for name in options.workloads] or (
        workloads.GPU if gpu else workloads.CPU
    )
    peers = installed_peers(gpu) if options.peers is None else options.peers
    if gpu:
        # Every system gets one card.
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus()[0]
    for workload in chosen:
        if workload.source == "gsm8k" and workloads.DATA_VARIABLE not in os.environ:
            print(f"\n{workload.name}: skipped, since {workloads.DATA_VARIABLE} is not set")
            continue
        with tempfile.TemporaryDirectory() as folder:
            if not options.tune:
                compare(workload, peers, options.steps, Path(folder, "job"))
            for peer in peers if options.tune else ():
                tune(workload, peer, options.tune, options.steps, Path(folder, peer))


if __name__ == "__main__":
    main()

"""Benchmarks: one file each, found through this table."""

from quartet_coordinator.evaluation.suites import gsm8k, ifeval, mt_bench, pairwise, reward, rouge
from quartet_coordinator.evaluation.suites.base import Benchmark

SUITES: dict[str, Benchmark] = {
    "reward": reward.REWARD,
    "gsm8k": gsm8k.GSM8K,
    "rouge": rouge.ROUGE,
    "ifeval": ifeval.IFEVAL,
    "mt-bench": mt_bench.MT_BENCH,
    "arena-hard": pairwise.ARENA_HARD,
    "win-rate": pairwise.WIN_RATE,
}

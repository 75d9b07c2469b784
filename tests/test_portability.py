"""Quartet runs on a Python that was built against an old C library, as conda-forge's is."""

import os
import re
from pathlib import Path

import torch.distributed as dist

from quartet_coordinator.environments.hosts import WorkerProcess
from quartet_coordinator.environments.workers import Worker
from quartet_trainer.rank_info import RankInfo

ROOT = Path(__file__).parents[1]
# What conda-forge's Python 3.12 lacks of `os`, `signal`, `fcntl`, `mmap`, `select` and `socket`,
# but for the constants of other protocols than TCP.
MISSING = re.compile(
    r"\b(memfd_create|MFD_\w+|copy_file_range|RWF_\w+|pidfd_\w+|P_PIDFD|F_\w*SEAL\w*|MADV_FREE"
    r"|EPOLLEXCLUSIVE|IPPROTO_MPTCP|SO_INCOMING_CPU|TCP_NOTSENT_LOWAT)\b"
)


def test_the_source_uses_no_name_that_such_a_python_lacks():
    folders = ["benchmarks", "compat", "examples", "lib", "services"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    assert len(files) > 100
    assert [(file, name) for file in files for name in MISSING.findall(file.read_text())] == []


def test_a_trainers_ranks_meet_in_a_file_without_a_name(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    rank_info = RankInfo.first(2, "127.0.0.1:0")
    first, second = (
        dist.FileStore(rank_info.file, 2),
        dist.FileStore(rank_info.following(1).file, 2),
    )
    first.set("key", "value")
    assert second.get("key") == b"value"
    assert Path(rank_info.file).stat().st_nlink == 0


async def test_an_environments_worker_starts(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    worker = Worker([], WorkerProcess(tmp_path / "log", count=1), timeout=60, state={})
    try:
        await worker.ready
        assert worker.is_alive
    finally:
        worker.stop()

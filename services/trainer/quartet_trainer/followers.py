"""The processes of a command's ranks after its first. If any rank ends, all of them end."""

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from quartet.rpc.process import exit_now
from quartet.warm.process import WarmProcess, fork_helper
from quartet_trainer.rank_info import RankInfo

_MODULE = "quartet_trainer.follower"


def start_followers(first: RankInfo, ranks: int, functions: Sequence[str]) -> None:
    for rank_info in map(first.following, range(1, ranks)):
        arguments = [json.dumps(asdict(rank_info)), *functions]
        passed = [int(Path(rank_info.file).name)] if rank_info.file else []
        process = fork_helper(_MODULE, arguments, passed) or subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE, *arguments],
            stdin=subprocess.PIPE,
            pass_fds=passed,
        )
        threading.Thread(target=_watch, args=(rank_info.rank, process), daemon=True).start()


def _watch(rank: int, process: subprocess.Popen[bytes] | WarmProcess) -> None:
    exit_with_error(f"rank {rank} ended with status {process.wait()}")


def exit_with_error(cause: str) -> NoReturn:
    """Ends this process, since the ranks cannot go on once one of them is lost."""
    print(f"error: {cause}", file=sys.stderr)
    exit_now(1)

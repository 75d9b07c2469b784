"""The processes of ranks 1 and up. They end with rank 0, and rank 0 with any of them."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence

from quartet.rpc.process import exit_now


def start_followers(ranks: int, functions: Sequence[str]) -> str:
    """Returns the file through which the ranks find each other. It has no name to leave behind."""
    descriptor = os.memfd_create("quartet-ranks")
    meeting_file = f"/dev/fd/{descriptor}"
    for rank in range(1, ranks):
        arguments = [
            "-P",
            "-m",
            "quartet_trainer.follower",
            str(rank),
            str(ranks),
            meeting_file,
            *functions,
        ]
        process = subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.PIPE, pass_fds=[descriptor]
        )
        threading.Thread(target=_watch, args=(rank, process), daemon=True).start()
    return meeting_file


def _watch(rank: int, process: subprocess.Popen[bytes]) -> None:
    status = process.wait()
    print(f"error: rank {rank} ended with status {status}", file=sys.stderr)
    exit_now(1)

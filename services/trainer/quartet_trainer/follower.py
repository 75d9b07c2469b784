"""A rank other than 0: it carries out the commands that rank 0 broadcasts."""

import logging
import signal
import sys

from quartet.errors import DamagedError, InputError
from quartet.functions import Registry
from quartet.rpc.process import exit_now, hold_lifeline, start_logging


def follow(rank: int, size: int, meeting_file: str, functions: Registry) -> None:
    from quartet_trainer.host import Host
    from quartet_trainer.ranks import Ranks

    ranks = Ranks(rank, size, meeting_file)
    host = Host(ranks, functions)
    while True:
        command = ranks.receive_command()
        try:
            host.execute(command)
        except (InputError, DamagedError) as error:
            # Every rank meets these at the same point, and rank 0 reports them.
            logging.warning("rank %d: %s", rank, error)


if __name__ == "__main__":
    hold_lifeline(lambda: exit_now(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start_logging()
    try:
        follow(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Registry(sys.argv[4:]))
    except Exception:
        logging.exception("rank %s failed", sys.argv[1])
        exit_now(1)

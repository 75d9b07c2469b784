"""A rank other than 0: it carries out the commands that rank 0 broadcasts."""

import json
import logging
import signal
import sys
from typing import NoReturn

from quartet.errors import DamagedError, InputError, QuartetError, lacks_memory, out_of_memory
from quartet.functions import Registry
from quartet.kernels import use_only_installed_kernels
from quartet.rpc.process import exit_now, hold_lifeline, outlast_sigterm
from quartet.start_up import importing_libraries
from quartet.telemetry.export import start_exporting, start_logging
from quartet.telemetry.spans import note, remote_span
from quartet_trainer.followers import exit_with_error
from quartet_trainer.rank_info import RankInfo


def follow(rank_info: RankInfo, functions: Registry) -> NoReturn:
    with importing_libraries():
        from quartet.models.device import select_kernels
        from quartet_trainer.rank_worker import RankWorker
        from quartet_trainer.ranks import Ranks

    select_kernels()
    ranks = Ranks(rank_info)
    outlast_sigterm()
    worker = RankWorker(ranks, functions, None)
    while True:
        command = ranks.receive_command()
        try:
            with remote_span("rank", command.trace):
                note(rank=rank_info.rank)
                worker.execute(command)
        except (InputError, DamagedError) as error:
            # Every rank raises these errors at the same point, and rank 0 reports them.
            logging.warning("rank %d: %s", rank_info.rank, error)


if __name__ == "__main__":
    hold_lifeline(lambda: exit_now(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    rank_info = RankInfo(**json.loads(sys.argv[1]))
    start_logging()
    use_only_installed_kernels()
    start_exporting("trainer")
    try:
        follow(rank_info, Registry(sys.argv[2:]))
    except QuartetError as failure:
        exit_with_error(str(failure))
    except Exception as failure:
        logging.exception("rank %d failed", rank_info.rank)
        if lacks_memory(failure):
            exit_with_error(out_of_memory("trainer"))
        exit_now(1)

import argparse
import signal
from pathlib import Path

from quartet.errors import InputError
from quartet.functions import Registry
from quartet.gpus import visible_gpus
from quartet.rpc.process import (
    add_batch_option,
    add_function_option,
    add_interface_option,
    run_service,
    service_parser,
)
from quartet.start_up import importing_libraries
from quartet.telemetry.meters import watch_gpus
from quartet_trainer.follower import follow
from quartet_trainer.followers import exit_with_error, start_followers
from quartet_trainer.rank_info import RankInfo


async def main(options: argparse.Namespace) -> None:
    rank_info, functions = RankInfo.first(options.ranks, options.listen), Registry(options.function)
    gpus = visible_gpus()[rank_info.local_rank :][: options.ranks]
    # This comes first, so that all ranks import torch at the same time.
    start_followers(rank_info, options.ranks, options.function)
    if rank_info.rank:
        # Python's own handler would wait for the end of a collective.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        watch_gpus(gpus)
        follow(rank_info, functions)

    with importing_libraries():
        from quartet.models.device import select_kernels
        from quartet.rpc.info import Profile
        from quartet.rpc.lease import Leases
        from quartet.rpc.rendezvous import Rendezvous
        from quartet.rpc.server import serve
        from quartet_trainer.service import TrainerService

    select_kernels()
    root = options.root.resolve()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the --root {root}: {error.strerror}") from error
    rendezvous = Rendezvous(lambda: exit_with_error("a rank has died or is cut off; see its log"))
    service = TrainerService(root, functions, rendezvous, options.max_batch_mib)
    await serve(
        options,
        Profile("trainer", gpus, functions.messages, root, service.devices),
        service,
        Leases(service.unload),
        rendezvous,
        prepare=lambda address: service.join_ranks(rank_info.at_port_of(address)),
    )


if __name__ == "__main__":
    parser = service_parser(
        "trainer",
        "Train a policy or a critic. To span hosts, run the same command on each, with RANK, "
        "WORLD_SIZE and MASTER_ADDR set, or under torchrun.",
    )
    parser.add_argument(
        "--ranks", type=int, default=1, help="processes to start here, one per GPU (default: 1)"
    )
    parser.add_argument(
        "--root",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="run folders must lie under this one (default: the current folder)",
    )
    parser.add_argument(
        "--critic",
        action="store_const",
        const="critic",
        dest="role",
        default="trainer",
        help="name it so in traces, and let it claim the GPUs that another trainer has",
    )
    add_function_option(parser, "loss")
    add_interface_option(parser)
    add_batch_option(parser)
    run_service(parser.parse_args(), main)

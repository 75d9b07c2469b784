import argparse
from pathlib import Path

from quartet.errors import InputError
from quartet.functions import Registry
from quartet.rpc.process import add_function_option, run_service, service_parser
from quartet_trainer.followers import start_followers


async def main(options: argparse.Namespace) -> None:
    if options.ranks < 1:
        raise InputError("--ranks must be at least 1")
    functions = Registry(options.function)
    # First, so that all ranks import torch at the same time.
    meeting_file = start_followers(options.ranks, options.function)

    from quartet.rpc.lease import Lease
    from quartet.rpc.server import serve
    from quartet.rpc.worker import Worker
    from quartet.v1.trainer_pb2_grpc import add_TrainerServiceServicer_to_server
    from quartet_trainer.ranks import Ranks
    from quartet_trainer.service import TrainerService

    # A thread has its own current GPU, so the ranks are joined on the thread that will use them.
    worker = Worker()
    ranks = await worker.run(Ranks, 0, options.ranks, meeting_file)
    service = TrainerService(ranks, worker, options.root.resolve(), functions)
    await serve(
        options.listen,
        options.address_fd,
        ["TrainerService"],
        lambda server: add_TrainerServiceServicer_to_server(service, server),
        Lease(service.unload),
        service.rendezvous,
    )


if __name__ == "__main__":
    parser = service_parser("trainer", "Train a policy or a critic.")
    parser.add_argument("--ranks", type=int, default=1, help="processes, one per GPU (default: 1)")
    parser.add_argument(
        "--root",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="run folders must lie under this one (default: the current folder)",
    )
    add_function_option(parser, "loss")
    run_service(parser.parse_args(), main)

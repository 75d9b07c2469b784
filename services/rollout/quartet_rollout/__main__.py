import argparse

from quartet.gpus import visible_gpus
from quartet.rpc.process import add_gpus_option, add_interface_option, run_service, service_parser
from quartet.start_up import importing_libraries


async def main(options: argparse.Namespace) -> None:
    with importing_libraries():
        from quartet.models.device import select_kernels
        from quartet.rpc.info import Profile
        from quartet.rpc.lease import Leases
        from quartet.rpc.server import serve
        from quartet_rollout.service import RolloutService

    select_kernels()
    service = RolloutService()
    try:
        await serve(options, Profile("rollout", visible_gpus()), service, Leases(service.unload))
    finally:
        service.shut_down()


if __name__ == "__main__":
    parser = service_parser("rollout", "Sample from a policy.")
    add_interface_option(parser)
    add_gpus_option(parser)
    run_service(parser.parse_args(), main)

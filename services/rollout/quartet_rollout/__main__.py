import argparse

from quartet.rpc.process import run_service, service_parser


async def main(options: argparse.Namespace) -> None:
    from quartet.rpc.lease import Lease
    from quartet.rpc.server import serve
    from quartet.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
    from quartet_rollout.service import RolloutService

    service = RolloutService()
    try:
        await serve(
            options.listen,
            options.address_fd,
            ["RolloutService"],
            lambda server: add_RolloutServiceServicer_to_server(service, server),
            Lease(service.unload),
        )
    finally:
        service.shut_down()


if __name__ == "__main__":
    run_service(service_parser("rollout", "Sample from a policy.").parse_args(), main)

import argparse

from quartet.rpc.process import add_function_option, run_service, service_parser


async def main(options: argparse.Namespace) -> None:
    import grpc

    from quartet.functions import Registry
    from quartet.rpc.server import serve
    from quartet.v1 import reward_pb2_grpc as stubs
    from quartet_reward.service import RewardService

    if options.expect_models:
        import quartet_reward.classifier
        import quartet_reward.reference  # noqa: F401

    service = RewardService(Registry(options.function))

    def register(server: grpc.aio.Server) -> None:
        stubs.add_ScoringServiceServicer_to_server(service, server)
        stubs.add_ScorerRegistryServiceServicer_to_server(service, server)
        stubs.add_ReferenceServiceServicer_to_server(service, server)

    names = ["ScoringService", "ScorerRegistryService", "ReferenceService"]
    await serve(options.listen, options.address_fd, names, register)


if __name__ == "__main__":
    parser = service_parser("reward", "Score responses, and serve a reference model.")
    add_function_option(parser, "scoring")
    # For launchers: import torch while the other services do, and not at the first request.
    parser.add_argument("--expect-models", action="store_true", help=argparse.SUPPRESS)
    run_service(parser.parse_args(), main)

import argparse

from quartet.gpus import visible_gpus
from quartet.rpc.process import (
    add_batch_option,
    add_function_option,
    add_gpus_option,
    run_service,
    service_parser,
)


async def main(options: argparse.Namespace) -> None:
    from quartet.functions import Registry
    from quartet.rpc.info import Profile
    from quartet.rpc.server import serve
    from quartet_reward.service import RewardService

    if options.expect_models:
        import quartet_reward.classifier
        import quartet_reward.reference  # noqa: F401

    functions = Registry(options.function)
    service = RewardService(functions, options.max_batch_mib)
    profile = Profile("reward", visible_gpus(), functions.messages)
    await serve(options, profile, service, service.leases)


if __name__ == "__main__":
    parser = service_parser("reward", "Score responses, and serve a reference model.")
    add_function_option(parser, "scoring")
    add_batch_option(parser)
    add_gpus_option(parser)
    # Launchers pass this so that torch is imported at the start, and not at the first request.
    parser.add_argument("--expect-models", action="store_true", help=argparse.SUPPRESS)
    run_service(parser.parse_args(), main)

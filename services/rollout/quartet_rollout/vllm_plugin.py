"""Quartet's entry in `vllm.general_plugins`. Any vLLM process here loads it, so it does no more."""

BACKEND = "quartet"


def register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(
        BACKEND, "quartet_rollout.vllm_engine.transfer", "RouteTransferEngine"
    )

"""Failures with a known cause. Their messages are shown to the user as they are."""

import re


class QuartetError(Exception):
    """The command exits with status 1."""


class InputError(QuartetError):
    """The config, the data or a request is bad. The command exits with status 2."""


class StateError(QuartetError):
    """The request is sound, but the service is not in the state that it needs."""


class NotLoadedError(QuartetError):
    """The request names something that the service does not hold."""


class EvictedError(QuartetError):
    """Another coordinator of the same run has taken over."""


class ForbiddenError(QuartetError):
    """The request reaches outside what the service was started with."""


class LimitError(QuartetError):
    """The request is larger than the service takes."""


class DamagedError(QuartetError):
    """Stored or received data is not what was written or sent."""


class BadRow(ValueError):
    """A row, a sample or a message cannot be used. Whoever read it adds where it is."""


class TemplateError(BadRow):
    """The row is sound, but the chat template cannot show it."""


def summary(error: BaseException) -> str:
    """Returns an exception's type and the start of its message, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


_LESS_MEMORY = {
    "trainer": "lower train.micro_batch_tokens, or set train.zero_stage = 3, train.offload or "
    "model.lora_rank",
    "rollout": "lower rollout.gpu_memory_fraction or rollout.max_new_tokens, or raise "
    "rollout.tensor_parallel",
    "reward": "raise placement.reward_gpus, or lower data.max_length",
}
_LESS_MEMORY["critic"] = _LESS_MEMORY["trainer"]
# These are the words of CUDA, torch's CPU allocator, vLLM and C++.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|bad_alloc|No available memory"
    r"|available KV cache memory|less than desired GPU memory"
)


def lacks_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


# These are the words of CUDA, its libraries and torch's checks of devices.
_DEVICE_FAULT = re.compile(r"CUDA|CUBLAS|cuDNN|CUDNN|NCCL|[Gg]loo|same device|kernel image")


def is_device_error(error: BaseException) -> bool:
    return lacks_memory(error) or bool(_DEVICE_FAULT.search(str(error)))


def memory_advice(role: str) -> str:
    return f"{_LESS_MEMORY.get(role, _LESS_MEMORY['reward'])}; `quartet plan` shows what fits"


def out_of_memory(role: str) -> str:
    return f"the {role} ran out of memory; {memory_advice(role)}"

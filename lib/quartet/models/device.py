"""The device that this process computes on."""

import os
import socket
from pathlib import Path

import numpy as np
import torch

from quartet.errors import InputError
from quartet.files import SHARED_MEMORY
from quartet.models.onednn import take_over_products
from quartet.precision import bfloat16_refusal, has_bfloat16
from quartet.v1 import types_pb2

DTYPES = {
    types_pb2.PRECISION_FLOAT32: torch.float32,
    types_pb2.PRECISION_BFLOAT16: torch.bfloat16,
    types_pb2.PRECISION_FLOAT16: torch.float16,
}


def select_kernels() -> None:
    """Chooses torch's kernels for the whole process. Call it before the first model is loaded."""
    if torch.cuda.is_available():
        # By default cuDNN rounds a float32 convolution's inputs to TF32, as in a vision tower.
        torch.backends.cudnn.allow_tf32 = False
    else:
        take_over_products()


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def to_device(
    array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Copies through pinned memory, since an ordinary copy waits for all queued GPU kernels."""
    tensor = torch.as_tensor(array, dtype=dtype)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def has_bfloat16_units(device: torch.device) -> bool:
    """Returns whether the device is a GPU with native bfloat16."""
    if device.type != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return has_bfloat16(10 * major + minor)


def dtype_for(precision: types_pb2.Precision.ValueType, device: torch.device) -> torch.dtype:
    """Returns the dtype. Older GPUs default to float32, since float16 does not suit every run."""
    native = has_bfloat16_units(device)
    if precision == types_pb2.PRECISION_UNSPECIFIED:
        return torch.bfloat16 if native else torch.float32
    if precision == types_pb2.PRECISION_BFLOAT16 and device.type == "cuda" and not native:
        raise InputError(bfloat16_refusal(torch.cuda.get_device_name(device)))
    return DTYPES[precision]


def describe(device: torch.device) -> types_pb2.Device:
    # Machines can share a host name, and containers on one can have separate shared memory.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    host = f"{socket.gethostname()}/{boot}/{SHARED_MEMORY.stat().st_dev}"
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    return types_pb2.Device(host=host, gpu=gpu)

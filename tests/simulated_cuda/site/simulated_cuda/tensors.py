"""The parts of torch's Python interface that name a device, which C++ would answer with `cpu`."""

import contextlib
import functools

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from simulated_cuda import memory
from simulated_cuda.dispatch import check_transfer, watch_this_thread
from simulated_cuda.memory import CPU, is_gpu, location, resolve
from simulated_cuda.streams import running_kernel, wait_for_gpu

_Real = torch._C.TensorBase
_FACTORIES = (
    "arange", "empty", "empty_strided", "eye", "full", "linspace", "ones",
    "rand", "randint", "randn", "randperm", "scalar_tensor", "zeros",
)  # fmt: skip
_LIKE_FACTORIES = ("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like")
_NEW_METHODS = ("new_empty", "new_full", "new_ones", "new_zeros")


def device_of(tensor):
    if memory.thread.in_kernel:
        return memory.real_device(tensor)
    watch_this_thread()
    return location(tensor) or CPU


@contextlib.contextmanager
def _allocating_on(device):
    watch_this_thread()
    before, memory.thread.target = memory.thread.target, device
    try:
        yield
    finally:
        memory.thread.target = before


class _Transfer(torch.autograd.Function):
    """A copy to another device. Its gradient goes back to where the tensor was."""

    @staticmethod
    def forward(ctx, tensor, device, options):
        ctx.source = tensor.device, tensor.dtype
        return _copy_to(tensor, device, options)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(*ctx.source), None, None


def _copy_to(tensor, device, options):
    with _allocating_on(device):
        return _Real.to(tensor, **options | {"copy": True})


def to(tensor, *args, **options):
    args = list(args)
    if args and isinstance(args[0], Tensor):
        args[:1] = args[0].device, args[0].dtype
    device = options.pop("device", None)
    if args and not isinstance(args[0], torch.dtype):
        device = args.pop(0)
    options |= zip(("dtype", "non_blocking", "copy"), args, strict=False)
    if device is None or (device := resolve(device)) == tensor.device:
        return _Real.to(tensor, **options)
    if tensor.is_meta or device.type == "meta":
        return _Real.to(tensor, device=CPU if is_gpu(device) else device, **options)
    if CPU in (device, tensor.device) and tensor.numel():
        check_transfer(tensor, options.get("non_blocking"))
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Transfer.apply(tensor, device, options)
    return _copy_to(tensor, device, options)


def _default_device():
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), CPU)


def _factory(make, like=False):
    @functools.wraps(make)
    def simulated(*args, device=None, pin_memory=False, **options):
        if memory.thread.target is not memory.UNKNOWN:
            # A torch function mode has looked the method up again, and so called this twice.
            return make(*args, device=device, **options)
        if device is None:
            device = (args[0] if args else options["input"]).device if like else _default_device()
        if (device := resolve(device)).type == "meta":
            return make(*args, device=device, **options)
        with _allocating_on(device):
            tensor = make(*args, device=CPU, **options)
        return _mark_pinned(tensor) if pin_memory else tensor

    return simulated


def _factory_from_data(make):
    """The data is gathered on the host, and then copied."""

    @functools.wraps(make)
    def simulated(data, *args, device=None, pin_memory=False, requires_grad=False, **options):
        is_tensor = isinstance(data, Tensor)
        if device is None:
            device = data.device if is_tensor else _default_device()
        if resolve(device).type == "meta":
            tensor = make(data, *args, device=device, **options)
        else:
            tensor = to(make(data, *args, device=CPU, **options), device)
        tensor = _mark_pinned(tensor) if pin_memory else tensor
        return tensor.requires_grad_() if requires_grad else tensor

    return simulated


def _new_tensor(tensor, data, dtype=None, device=None, **options):
    device = tensor.device if device is None else device
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device, **options)


def _mark_pinned(tensor):
    if tensor.is_cuda:
        raise RuntimeError("only dense CPU tensors can be pinned")
    tensor.untyped_storage().pinned = True
    return tensor


def _is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "pinned")


def _numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return _Real.numpy(tensor.cpu(), force=force)


def _tolist(tensor):
    if tensor.is_cuda:
        wait_for_gpu("tolist")
    return _Real.tolist(tensor)


def _storage_device(storage):
    real = torch._C.StorageBase.device.__get__(storage)
    return real if memory.thread.in_kernel else getattr(storage, "simulated_device", real) or CPU


def _resize_storage(storage, size):
    torch._C.StorageBase.resize_(storage, size)
    memory.notice_resize(storage)
    return storage


def _clone_storage(storage):
    with running_kernel():
        copy = UntypedStorage(storage.nbytes()).copy_(storage)
    memory.place(copy, storage.device)
    return copy


def install():
    Tensor.device = property(device_of)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else -1
    Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.new_tensor = to, _numpy, _tolist, _new_tensor
    Tensor.cpu = lambda tensor, **options: to(tensor, CPU, **options)
    Tensor.cuda = lambda tensor, device=None, **options: to(tensor, resolve(device), **options)
    Tensor.is_pinned = _is_pinned
    Tensor.pin_memory = lambda t, device=None: t if t.is_pinned() else _mark_pinned(t.clone())
    Tensor.record_stream = lambda tensor, stream: None
    UntypedStorage.device = property(_storage_device)
    UntypedStorage.resize_, UntypedStorage.clone = _resize_storage, _clone_storage
    for name in _FACTORIES + _LIKE_FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name), like=name in _LIKE_FACTORIES))
    for name in _NEW_METHODS:
        setattr(Tensor, name, _factory(getattr(Tensor, name), like=True))
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _factory_from_data(getattr(torch, name)))

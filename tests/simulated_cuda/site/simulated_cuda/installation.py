"""Puts the simulation into torch, right after torch has been imported."""

from simulated_cuda import machine


def install():
    if not machine.visible_gpus():
        return
    # Both make lists of torch's own functions, so they have to come before those are wrapped.
    import torch._dynamo
    import torch.utils._device

    from simulated_cuda import dispatch, ipc, nccl, runtime, tensors

    torch.utils._device._device_constructors()
    for part in (runtime, tensors, nccl, ipc, dispatch):
        part.install()

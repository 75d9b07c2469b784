import os

import torch
from vllm.platforms.cpu import CpuPlatform

from quartet_test_platform import KERNELS_VARIABLE

# The kernels are built for AVX2, but vLLM picks among them by what the CPU has.
torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False


class TritonFreeCpu(CpuPlatform):
    """vLLM's CPU platform, with the model runner that it normally keeps for other CPU families."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(os.environ[KERNELS_VARIABLE])

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # Importing this needs the platform, so it cannot be done at the top.
        from vllm import triton_utils

        # The check insists on Triton on x86, though that runner never calls it.
        installed, triton_utils.HAS_TRITON = triton_utils.HAS_TRITON, True
        try:
            super().check_and_update_config(vllm_config)
        finally:
            triton_utils.HAS_TRITON = installed

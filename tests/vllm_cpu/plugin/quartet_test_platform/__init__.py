import os

KERNELS_VARIABLE = "QUARTET_TEST_KERNELS"


def choose():
    """The platform's class, once kernels have been built. Naming it spares importing vLLM here."""
    return f"{__name__}.cpu.TritonFreeCpu" if os.environ.get(KERNELS_VARIABLE) else None

import pytest

gpu, vllm = pytest.mark.gpu, pytest.mark.vllm


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("torch", ""), id="torch"),
        pytest.param(("torch", "0"), id="torch-cuda", marks=gpu),
        pytest.param(("vllm", ""), id="vllm", marks=vllm),
        pytest.param(("vllm", "0"), id="vllm-cuda", marks=[gpu, vllm]),
    ],
)
def engine_and_gpus(request):
    return request.param

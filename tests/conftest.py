import functools
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import settings

from quartet.concurrency import together
from quartet.kernels import use_only_installed_kernels
from quartet.warm.folder import WARM_VARIABLE
from tests.support.models import save_model
from tests.support.runs import REWARD_ARGUMENTS, Run, quartet
from tests.support.services import Services

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
# The models that give the expected values would otherwise fetch kernels from the hub.
use_only_installed_kernels()
# No test may use the developer's `quartet up`. Those of warm starts name a folder of their own.
os.environ[WARM_VARIABLE] = "off"
SIMULATED = "SIMULATED_STATE" in os.environ
gpu, vllm = pytest.mark.gpu, pytest.mark.vllm


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Each of xdist's workers has one core, on which a second thread would only spin.
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The long tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("chaos", "e2e", "gpu", "trainer"))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (count := mark.args[0] if mark.args else 1):
            pytest.skip(f"needs {count} GPUs" if count > 1 else "needs a GPU")
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("needs tests/simulated_cuda/run")
    if item.get_closest_marker("real_gpu") and SIMULATED:
        pytest.skip("needs what the simulated GPU lacks")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vLLM")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by architecture."""

    @functools.cache
    def folder(architecture="llama", **changes):
        return save_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return folder


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    started = Services(tmp_path_factory.getbasetemp())
    yield started
    started.stop()


@pytest.fixture(scope="session")
async def addresses(services):
    """A `[services]` table of running services, which outlive each run."""
    trainer, critic, rollout, reward = await together(
        [
            services.address("trainer", "--ranks", "1"),
            services.address("trainer", "--ranks", "1", name="critic"),
            services.address("rollout"),
            services.address("reward", *REWARD_ARGUMENTS),
        ]
    )
    return {"trainer": trainer, "critic": critic, "rollout": [rollout], "reward": [reward]}


@pytest.fixture
def run(tmp_path, tiny, addresses):
    return Run(tmp_path, tiny(), addresses)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    quartet("certs", folder)
    return folder


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    """Variables under which a process finds the GPUs of support/nvml.c."""
    if torch.cuda.is_available() or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and no real GPU")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).parent / "support/nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0,1,2"}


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

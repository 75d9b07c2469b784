"""What the Dockerfile gives the CUDA images, against the libraries that will look for it."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution, version
from pathlib import Path

import pytest

pytestmark = pytest.mark.vllm
DOCKERFILE = (Path(__file__).parents[2] / "deploy/Dockerfile").read_text().replace("\\\n", "")


def instructions(stage, keyword):
    text = re.search(rf" AS {stage}\n(.*?)(\n\n|\Z)", DOCKERFILE, re.S)[1]
    return re.findall(rf"^{keyword} (?:--\S+ +)*(.*)", text, re.M)


@pytest.fixture
def environment(tmp_path):
    """The variables of the images with torch, with `tmp_path` as their root."""
    words = " ".join(instructions("with-torch", "ENV")).replace("=/", f"={tmp_path}/").split()
    (tmp_path / "home").mkdir()
    variables = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"]}
    return dict(word.split("=") for word in words) | variables


def test_the_rollout_image_installs_the_kernels_of_its_own_flashinfer(environment, tmp_path):
    def plan(stack):
        command = ["sh", "-c", f"{instructions('rollout', 'RUN')[-1]} --dry-run"]
        return subprocess.check_output(command, env=environment | {"STACK": stack}, text=True)

    assert plan("cpu") == ""
    release = version("flashinfer-python")
    cuda = "".join(re.search(r"nvidia/cuda:(\d+)\.(\d+)", DOCKERFILE).groups())
    assert re.findall(r"pip install .* (\S+==\S+)", plan("cuda")) == [
        f"flashinfer-cubin=={release}",
        f"flashinfer-jit-cache=={release}+cu{cuda}",
    ]
    assert list((tmp_path / "srv/cache").rglob("flashinfer"))
    assert not list((tmp_path / "home").iterdir())


def test_triton_keeps_what_it_compiles_in_the_cache_volume(environment, tmp_path):
    command = [sys.executable, "-c", "import triton; print(triton.knobs.cache.dir)"]
    folder = subprocess.check_output(command, env=environment, text=True).strip()
    assert Path(folder).is_relative_to(tmp_path / "srv/cache")


def test_the_images_have_the_libraries_that_nccl_loads_for_infiniband():
    nccl = distribution("nvidia-nccl-cu13").locate_file("nvidia/nccl/lib/libnccl.so.2").read_bytes()
    packages = {b"libibverbs.so.1": "libibverbs1", b"libmlx5.so.1": "ibverbs-providers"}
    (step,) = instructions("os-cuda", "RUN")
    for library, package in packages.items():
        assert library in nccl
        assert package in step.split()

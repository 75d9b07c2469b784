"""Compile vLLM's CPU kernels from its source distribution, for the installed vLLM and torch.

vLLM's wheel holds only CUDA kernels, and its own CPU build needs oneDNN and triton-cpu, which no
package index has. The kernels built here are enough for its Triton-free model runner. The result
is cached by version; its path is printed.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution, version
from pathlib import Path

UNITS = [
    "cpu_attn",
    "sgl-kernels/fla",
    "cpu_fused_moe",
    "activation",
    "block_table",
    "cpu_isa",
    "dynamic_4bit_int_moe_cpu",
    "fp8_quant",
    "input_batch",
    "layernorm",
    "mamba_cpu",
    "mla_decode",
    "pos_encoding",
    "sampling_kernels",
    "spec_decode_utils",
    "topk_topp_exact",
    "torch_bindings",
    "utils",
]
DEFINES = [
    "NDEBUG",
    "Py_LIMITED_API=3",
    "TORCH_EXTENSION_NAME=_C",
    "VLLM_CPU_EXTENSION",
    "VLLM_NUMA_DISABLED",
    "VLLM_STANDALONE_CPU_MRV2",
]


def unpack_sources(work):
    release = f"vllm-{version('vllm')}"
    fetch = [sys.executable, "-m", "unearth", "--no-binary", "--download", work]
    subprocess.run([*fetch, f"vllm=={version('vllm')}"], check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(work / f"{release}.tar.gz") as archive:
        wanted = [member for member in archive if member.name.startswith(f"{release}/csrc/")]
        archive.extractall(work, wanted, filter="data")
    cpu = work / release / "csrc" / "cpu"
    subprocess.run(
        [sys.executable, "generate_cpu_attn_dispatch.py"], cwd=cpu, check=True, stdout=sys.stderr
    )
    # The quantisation operators are the ones that need oneDNN.
    bindings = cpu / "torch_bindings.cpp"
    bindings.write_text(re.sub(r"(?ms)^  // Quantization$.*?^#endif.*?$", "", bindings.read_text()))
    return cpu


def build(target):
    torch = Path(distribution("torch").locate_file("torch"))
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        work = Path(folder)
        cpu = unpack_sources(work)
        command = ["g++", "-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
        command += [f"-D{name}" for name in DEFINES] + [f"-I{cpu}", f"-I{cpu.parent}"]
        for include in ("include", "include/torch/csrc/api/include"):
            command += ["-isystem", torch / include]
        command += ["-isystem", sysconfig.get_path("include")]

        def compile_unit(unit):
            output = work / f"{Path(unit).name}.o"
            subprocess.run([*command, "-c", cpu / f"{unit}.cpp", "-o", output], check=True)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_unit, UNITS))
        libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
        linked = work / target.name
        subprocess.run(
            ["g++", "-shared", "-fopenmp", *objects, *libraries, "-o", linked], check=True
        )
        linked.replace(target)


if __name__ == "__main__":
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "quartet"
    cache.mkdir(parents=True, exist_ok=True)
    kernels = cache / f"vllm-{version('vllm')}-torch-{version('torch')}-avx2.so"
    if not kernels.exists():
        print("Compiling vLLM's CPU kernels once; it takes several minutes.", file=sys.stderr)
        build(kernels)
    print(kernels)

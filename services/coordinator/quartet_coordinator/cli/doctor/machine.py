"""What `quartet doctor` checks on the machine that it runs on."""

import asyncio
import os
import shutil
import sys
from asyncio.subprocess import PIPE
from datetime import UTC, datetime, timedelta
from importlib import metadata
from pathlib import Path

from cryptography import x509
from packaging.requirements import Requirement

from quartet.errors import QuartetError
from quartet.files import SHARED_MEMORY
from quartet.gpus import driver_version, read_gpus, visible_gpus
from quartet.precision import has_bfloat16
from quartet.rpc.credentials import CERTS_VARIABLE, TLS_NAME, TOKEN_VARIABLE, Credentials
from quartet.rpc.info import versions
from quartet.v1 import info_pb2
from quartet_coordinator.cli.checklist import CheckWarning

_SHARED_BYTES = 1 << 30
_CUDA_PROBE = "import torch; torch.ones(1, device='cuda').add(1).item(); print(torch.version.cuda)"


async def run_python(*arguments: str) -> str:
    """Runs Python in a subprocess, so that torch stays out of this process."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", *arguments, stdout=PIPE, stderr=PIPE
    )
    output, errors = (part.decode(errors="replace").strip() for part in await process.communicate())
    if process.returncode:
        raise QuartetError(
            errors.partition("error: ")[2] or errors[-300:] or f"exit status {process.returncode}"
        )
    return output


async def packages() -> str:
    wrong = set()
    for requirement in map(Requirement, metadata.requires("quartet-rlhf") or ()):
        try:
            installed = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            if not requirement.marker:
                wrong.add(f"{requirement.name} is missing")
            continue
        if not requirement.specifier.contains(installed, prereleases=True):
            wrong.add(f"{requirement.name} is {installed}, not {requirement.specifier}")
    if wrong:
        raise QuartetError(
            f"{'; '.join(sorted(wrong))}; install Quartet again, with its constraints"
        )
    return ", ".join(f"{name} {version}" for name, version in versions().items())


def _describe_gpu(gpu: info_pb2.Gpu) -> str:
    older = "" if has_bfloat16(gpu.compute_capability) else ", no bfloat16"
    return f"{gpu.name} ({gpu.memory_total / 2**30:.0f} GiB{older})"


async def gpus() -> str:
    if not driver_version():
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise QuartetError(
                "there is a GPU, but NVML does not load; reinstall the NVIDIA driver"
            )
        raise CheckWarning(
            "no NVIDIA driver, so services here use the CPU; a container needs GPUs passed to it"
        )
    if not (visible := read_gpus(visible_gpus())):
        raise CheckWarning("none is visible; see CUDA_VISIBLE_DEVICES")
    listed = ", ".join(map(_describe_gpu, visible))
    if "torch" not in versions():
        raise CheckWarning(f"{listed}, but no torch to use them; install a service's extra")
    try:
        cuda = await run_python("-c", _CUDA_PROBE)
    except QuartetError as error:
        raise QuartetError(
            f"torch cannot use {listed}; install its CUDA build, and a driver new enough for that "
            f"(580 for CUDA 13; this is {driver_version()}). It said: {error}"
        ) from error
    if "vllm" not in versions():
        raise CheckWarning(f"{listed}, but no vLLM, so sampling is slow; install the `vllm` extra")
    return f"{listed}, CUDA {cuda}"


async def shared_memory() -> str:
    free = shutil.disk_usage(SHARED_MEMORY).free
    if free < _SHARED_BYTES:
        raise CheckWarning(
            f"only {free >> 20} MiB free in {SHARED_MEMORY}; give a container shm_size: 16gb"
        )
    return f"{free / 2**30:.0f} GiB free"


async def credentials() -> str:
    if not (os.environ.get(TOKEN_VARIABLE) or os.environ.get(CERTS_VARIABLE)):
        return "none, and a run that starts its own services needs none"
    if not (tls := Credentials.from_environment().tls):
        return "a token, which is enough on loopback"
    folder = Path(os.environ[CERTS_VARIABLE])
    certificate = x509.load_pem_x509_certificate(tls.certificate or b"")
    end, remedy = certificate.not_valid_after_utc, "make new ones with `quartet certs`"
    extensions = (extension.value for extension in certificate.extensions)
    names = [value for value in extensions if isinstance(value, x509.SubjectAlternativeName)]
    if not any(x509.DNSName(TLS_NAME) in alternatives for alternatives in names):
        raise QuartetError(f"the certificate is not for the name `{TLS_NAME}`; {remedy}")
    if end < datetime.now(UTC):
        raise QuartetError(f"the certificate ended on {end:%F}; {remedy}")
    if end < datetime.now(UTC) + timedelta(days=30):
        raise CheckWarning(f"the certificate ends on {end:%F}; {remedy}")
    if folder.stat().st_mode & 0o001 and (folder / "tls.key").stat().st_mode & 0o004:
        raise CheckWarning(f"other users can read the key; run chmod 700 {folder}")
    return f"a token and mutual TLS, until {end:%F}"

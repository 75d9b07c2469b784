"""Whether a template's imports are what a fresh process would get from its own."""

import contextlib
import os
import resource
import site
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

LIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Variables that are read at the start by native code, or found by a search for their prefix.
_PREFIXES = (
    *("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LANG", "LC_", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ARROW_", "GRPC_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "ONEDNN_", "DNNL_", "TQDM_", "FSSPEC_"),
)
# A template sets the first for its imports, and the others only affect the layout of messages.
_IGNORED = (NVML_CHECK, "TERM", "COLUMNS", "LINES")


def _effect(environment: Mapping[str, str], name: str) -> object:
    """Until CUDA starts, it only matters whether the GPUs are hidden, and not which are visible."""
    value = environment.get(name)
    return value in ("", "-1") if name == "CUDA_VISIBLE_DEVICES" else value


def circumstances(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns what a child of this process would inherit, and a fork cannot take on later."""
    paths = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    values = {
        "cores": sorted(os.sched_getaffinity(0)),
        "priority": os.nice(0),
        "groups": (os.getegid(), sorted(os.getgroups())),
        "limits": [resource.getrlimit(limit)[1] for limit in LIMITS],
        "import path": list(map(os.path.abspath, paths)),
    }
    return {name: repr(value) for name, value in values.items()}


class _Listed(str):
    """A name from a listing of all variables. Reading it shows no interest in that variable."""


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    plain: Any = type(os.environ)

    class Noting(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            return map(_Listed, super().__iter__())

        def __getitem__(self, name: str) -> Any:
            if not isinstance(name, _Listed):
                names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = plain


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class Imports:
    """It runs a template's imports, and remembers all that they depended on."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._before, self._read = dict(os.environ), set[str]()
        self._circumstances = circumstances(self._before)
        with _noting_reads(self._read):
            load()
        # The variables that the imports have set, which each fork must have too.
        self.written = dict(os.environ.items() - self._before.items())
        files = [vars(m).get("__file__") for m in list(sys.modules.values()) if m is not None]
        # Installing or removing a package changes these folders.
        files += [*site.getsitepackages(), site.getusersitepackages()]
        self._stamps = {file: _stamp(file) for file in files if isinstance(file, str)}

    def are_outdated(self) -> bool:
        return any(_stamp(file) != stamp for file, stamp in self._stamps.items())

    def differences(self, environment: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
        """Names what the imports depended on, and is otherwise for the one who asks."""
        after = self._before | self.written
        return [
            name
            for name in sorted({*environment, *after}.difference(_IGNORED))
            if name in self._read or name.startswith(_PREFIXES)
            if _effect(environment, name) not in (_effect(self._before, name), _effect(after, name))
        ] + [name for name, value in self._circumstances.items() if theirs.get(name) != value]

"""The host memory that this process may use.

A container or a Slurm job sees all of the machine's memory, but is killed at its cgroup's limit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_THIS_PROCESS = Path("/proc/self")
# For each file system, this names the files with the limit and the usage, and the prefix of the
# counters in memory.stat that include a cgroup's descendants.
_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


@dataclass(frozen=True)
class HostMemory:
    total: int
    available: int


def host_memory(process: Path = _THIS_PROCESS) -> HostMemory:
    """Returns the tightest of the machine's and the cgroups' limits for a folder of /proc."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for kind, folder in _cgroups(process):
        limit_file, usage_file, prefix = _FILES[kind]
        limit = path.read_text().strip() if (path := folder / limit_file).exists() else "max"
        if limit == "max" or int(limit) >= machine.total:
            continue
        # The usage includes cached files, which the kernel drops before it kills anything.
        cached = _cached_files(folder, prefix)
        used = max(0, int((folder / usage_file).read_text()) - cached)
        total, available = min(total, int(limit)), min(available, max(0, int(limit) - used))
    return HostMemory(total, available)


def _cached_files(cgroup: Path, prefix: str) -> int:
    # Sandboxes such as gVisor have a limit but no statistics.
    lines = path.read_text().splitlines() if (path := cgroup / "memory.stat").exists() else []
    counters = dict(line.split() for line in lines)
    return sum(int(counters.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def _cgroups(process: Path) -> Iterator[tuple[str, Path]]:
    """Yields the file system and folder of the memory cgroup, and of each visible ancestor."""
    if not (process / "cgroup").exists():
        return
    paths = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind = file_system.split()[0]
        # A container may have only its own part of the hierarchy mounted.
        if kind in paths and paths[kind].is_relative_to(root):
            cgroup = paths[kind].relative_to(root)
            yield from ((kind, mount_point / folder) for folder in (cgroup, *cgroup.parents))

"""Limits in the files of both versions of cgroups, laid out as the kernel has them."""

import psutil
import pytest

from quartet.host_memory import HostMemory, host_memory

MIB = 1 << 20
V1_UNLIMITED = 9223372036854771712


def process_in(root, cgroups, mounts, files):
    """Returns a folder like /proc/self. Each mount is a file system, its root, and a folder."""
    lines = [f"30 24 0:26 {at} {root / to} rw shared:4 - {kind} none rw" for kind, at, to in mounts]
    files = {"self/cgroup": "\n".join(cgroups), "self/mountinfo": "\n".join(lines), **files}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root / "self"


def test_a_slurm_step_is_bound_by_its_jobs_limit_and_cached_files_count_as_free(tmp_path):
    files = {
        "fs/job/step/memory.max": "max",
        "fs/job/memory.max": 100 * MIB,
        "fs/job/memory.current": 90 * MIB,
        "fs/job/memory.stat": f"shmem {5 * MIB}\nactive_file {20 * MIB}\ninactive_file {30 * MIB}",
    }
    process = process_in(tmp_path, ["0::/job/step"], [("cgroup2", "/", "fs")], files)
    assert host_memory(process) == HostMemory(100 * MIB, 60 * MIB)


def test_a_container_with_its_own_namespace_has_its_limit_at_the_root(tmp_path):
    files = {"fs/memory.max": 64 * MIB, "fs/memory.current": 65 * MIB}
    process = process_in(tmp_path, ["0::/"], [("cgroup2", "/", "fs")], files)
    assert host_memory(process) == HostMemory(64 * MIB, 0)


@pytest.mark.parametrize(("root", "folder"), [("/", "memory/docker/a"), ("/docker/a", "memory")])
def test_version_one_is_read_wherever_the_cgroup_is_mounted(tmp_path, root, folder):
    files = {
        f"{folder}/memory.limit_in_bytes": 80 * MIB,
        f"{folder}/memory.usage_in_bytes": 50 * MIB,
        f"{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}",
    }
    mounts = [("cgroup", "/", "cpu"), ("cgroup", root, "memory"), ("cgroup2", "/", "unified")]
    process = process_in(tmp_path, ["4:memory:/docker/a", "1:cpu:/", "0::/"], mounts, files)
    assert host_memory(process) == HostMemory(80 * MIB, 40 * MIB)


def test_without_a_limit_it_is_the_machines_memory(tmp_path):
    files = {"memory/memory.limit_in_bytes": V1_UNLIMITED}
    process = process_in(tmp_path, ["4:memory:/"], [("cgroup", "/", "memory")], files)
    assert host_memory(process).total == psutil.virtual_memory().total
    assert 0 < host_memory().available <= host_memory().total <= psutil.virtual_memory().total

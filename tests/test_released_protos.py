"""`make lint` holds the protos to those that were released."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).parents[1]
BUF = Path(sys.executable).with_name("buf")
COMMIT, RELEASED = "98a8be9", ROOT / "tests/released/protos.binpb"


def test_the_compiled_protos_are_those_of_the_released_commit(tmp_path):
    archive = tmp_path / "released.tar"
    if subprocess.run(["git", "archive", "-o", archive, COMMIT, "protos"], cwd=ROOT).returncode:
        pytest.skip(f"this checkout lacks commit {COMMIT}")
    options = ["--exclude-source-info", "--as-file-descriptor-set", "--output=-"]
    built = subprocess.check_output([BUF, "build", f"{archive}#subdir=protos", *options])
    assert FileDescriptorSet.FromString(built) == FileDescriptorSet.FromString(
        RELEASED.read_bytes()
    )


@pytest.mark.parametrize(
    ("edited", "complaint"),
    [
        ("string lease_id = 1;", ""),
        ("string lease_id = 9;", "was deleted"),
        ("uint64 lease_id = 1;", "changed type"),
        ("string lease = 1;", "changed name"),
    ],
)
def test_only_a_breaking_edit_fails_and_no_history_is_needed(tmp_path, edited, complaint):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    file = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "quartet/v1/lease.proto"
    file.write_text(file.read_text().replace("string lease_id = 1;", edited))
    command = [BUF, "breaking", "--against", RELEASED]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert bool(result.returncode) == bool(complaint), result.stdout + result.stderr
    assert complaint in result.stdout

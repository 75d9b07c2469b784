"""What `make generate` writes must be what is committed."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_generated_code_matches_the_protos(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["scripts/generate_protos.sh", tmp_path]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "PATH": path}, check=True)

    def files(folder):
        return {file.name: file.read_text() for file in (folder / "quartet/v1").glob("*.py*")}

    assert files(ROOT / "lib") == files(tmp_path)


def test_the_config_reference_matches_the_schema():
    command = [sys.executable, "-m", "quartet_coordinator.config.reference"]
    assert (ROOT / "docs/config.md").read_text() == subprocess.check_output(command, text=True)

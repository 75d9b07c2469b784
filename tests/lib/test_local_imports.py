import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.local_imports import local_sources

FILES = {
    "reward.py": (
        "import json, importlib, helper\n"
        "from graders import style\n"
        "import spaced.deep.leaf\n"
        "importlib.import_module('by_name')\n"
        "def score():\n"
        "    from late import VALUE\n"
    ),
    "helper.py": "import reward, second",
    "second.py": "",
    "late.py": "VALUE = 1",
    "by_name.py": "",
    "graders/__init__.py": "from .words import *",
    "graders/words.py": "",
    "graders/style.py": "from . import marks\nfrom .rules.short import LIMIT",
    "graders/marks.py": "",
    "graders/rules/short.py": "from ..limits import LIMIT",
    "graders/limits.py": "LIMIT = 1",
    "spaced/deep/leaf.py": "",
    "json.py": "",
    "unused.py": "",
    "graders/unused.py": "",
}
# As a service runs the file: its folder comes last on the path.
IMPORT = """
import json, sys
sys.path.append(sys.argv[1])
import reward
reward.score()
print(json.dumps([getattr(module, "__file__", None) or "" for module in sys.modules.values()]))
"""


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)


def test_the_files_are_those_that_python_imports(tmp_path):
    write(tmp_path, FILES)
    loaded = json.loads(subprocess.check_output([sys.executable, "-IS", "-c", IMPORT, tmp_path]))
    expected = {file for file in loaded if file.startswith(str(tmp_path))}
    assert len(expected) == len(FILES) - 3
    assert set(map(str, local_sources(tmp_path / "reward.py"))) == expected


START = """
import importlib, os, runpy, sys
from pathlib import Path
HERE, task = Path(__file__).parent, "marks"
def score(): pass
"""


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("sys.path.insert(0, str(HERE / 'lib')); import marks", "own/lib"),
        ("sys.path += [os.path.join(HERE, 'src', 'lib')]; import marks", "own/src/lib"),
        ("sys.path.append(str(HERE.parent)); from common import marks", "common"),
        ("sys.path.append(os.path.join(HERE, '..', 'common')); import marks", "common"),
        ("importlib.import_module(f'graders.{task}')", "own/graders"),
        ("importlib.import_module('graders.' + task)", "own/graders"),
        ("__import__(task)", "own"),
        ("sys.path.append(str(HERE / 'graders')); __import__(task)", "own/graders"),
        ("runpy.run_path(str(HERE / 'graders' / 'marks.py'))", "own/graders"),
    ],
)
def test_a_changed_path_or_a_computed_name_hides_no_file(tmp_path, source, place):
    marks, reward = f"{place}/marks.py", "own/reward.py"
    write(tmp_path, {reward: START + source, marks: "print('ran')", "unused.py": ""})
    command = [sys.executable, "-IS", "-c", IMPORT, tmp_path / "own"]
    assert subprocess.check_output(command).startswith(b"ran")
    assert set(local_sources(tmp_path / reward)) == {tmp_path / reward, tmp_path / marks}


def test_a_program_that_a_grader_writes_is_not_its_code(tmp_path):
    write(tmp_path, {"reward.py": "open('solution.py', 'w')", "solution.py": ""})
    assert list(local_sources(tmp_path / "reward.py")) == [tmp_path / "reward.py"]


PIECES = ["import ", "from ", ".", "..", "a", "*", "\n", "__import__('", "')", "/", "\0", " "]


@given(st.binary(max_size=30) | st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode))
def test_any_source_gives_files_within_its_folder(tmp_path_factory, source):
    file = tmp_path_factory.getbasetemp() / "any-source" / "a.py"
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(source)
    assert local_sources(file) == {file: source}

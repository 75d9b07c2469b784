import json
import subprocess
import sys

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


def test_the_files_are_those_that_python_imports(tmp_path):
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    loaded = json.loads(subprocess.check_output([sys.executable, "-IS", "-c", IMPORT, tmp_path]))
    expected = {file for file in loaded if file.startswith(str(tmp_path))}
    assert len(expected) == len(FILES) - 3
    assert set(map(str, local_sources(tmp_path / "reward.py"))) == expected


PIECES = ["import ", "from ", ".", "..", "a", "*", "\n", "__import__('", "')", "/", "\0", " "]


@given(st.binary(max_size=30) | st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode))
def test_any_source_gives_files_within_its_folder(tmp_path_factory, source):
    file = tmp_path_factory.getbasetemp() / "any-source" / "a.py"
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(source)
    assert local_sources(file) == {file: source}

"""Giving an export the code that its model was run with."""

import shutil
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from quartet.pretrained import find_file, own_classes
from quartet.remote_code import is_trusted


def copy_code(name: str, folder: Path) -> None:
    """Copies the modules that the model's settings name, and those that they import."""
    # A class in another repository is still named by that repository's id.
    references = [r for r in own_classes(name) if "--" not in r] if is_trusted() else []
    modules = list(dict.fromkeys(reference.rpartition(".")[0] for reference in references))
    for module in modules:
        if module.replace("-", "_").isidentifier() and (file := find_file(name, f"{module}.py")):
            shutil.copyfile(file, folder / file.name)
            modules += set(get_relative_imports(file)) - set(modules)

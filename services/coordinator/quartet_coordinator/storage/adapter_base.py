"""Making an exported adapter stop where its run did.

peft and transformers never read the generation config in an adapter's folder, only that of the base
model which it names. If that lacks a stop token, the adapter names a folder of links to the base
model's files instead, which has the run's generation config.
"""

import json
import shutil
from pathlib import Path

from quartet.errors import summary
from quartet.files import write_durably
from quartet.pretrained import base_of, find_file, load_generation_config, stop_ids_of
from quartet.saved_adapter import SETTINGS, base_settings
from quartet_coordinator.console import report

_GENERATION = "generation_config.json"


def link_base(adapter: Path, name: str, destination: Path) -> None:
    """`adapter` is an export from the model `name`, and is about to be renamed to `destination`."""
    if not (adapter / SETTINGS).exists():
        return
    name = base_of(name)
    if Path(name).is_dir():
        # A trainer on another host has named its own copy of the folder.
        _set_base(adapter, name)
    if not (adapter / _GENERATION).exists():
        return
    exported, base = (stop_ids_of(load_generation_config(model)) for model in (str(adapter), name))
    if exported == base and not _holds_links(Path(name)):
        return
    links = destination.resolve().with_name(f"{destination.name}-base")
    try:
        _link_files(_folder_of(name), links)
        shutil.copyfile(adapter / _GENERATION, links / _GENERATION)
    except OSError as error:
        report(
            f"{name} lacks one of the run's stop tokens, and cannot be linked to here "
            f"({summary(error)}). Give `generate` the adapter's {_GENERATION}; see docs/tokens.md."
        )
        return
    _set_base(adapter, str(links))
    report(
        f"The base model lacks one of the run's stop tokens, so the adapter loads it through "
        f"{links}. See docs/tokens.md before you take the adapter to another machine."
    )


def _set_base(adapter: Path, folder: str) -> None:
    settings = json.loads((adapter / SETTINGS).read_bytes()) | base_settings(folder, is_folder=True)
    write_durably(adapter / SETTINGS, json.dumps(settings, indent=2).encode())


def _holds_links(folder: Path) -> bool:
    """Returns whether another export made the folder. This one must not depend on it."""
    return folder.name.endswith("-base") and (folder / "config.json").is_symlink()


def _folder_of(name: str) -> Path:
    config = find_file(name, "config.json", download=False)
    if not (config and any(f.suffix in (".safetensors", ".bin") for f in config.parent.iterdir())):
        raise FileNotFoundError("its weights are not on this machine")
    return config.parent.absolute()


def _link_files(base: Path, links: Path) -> None:
    links.mkdir(exist_ok=True)
    earlier = list(links.iterdir())
    if not all(file.is_symlink() or file.name == _GENERATION for file in earlier):
        raise FileExistsError(f"{links} holds other files")
    for file in earlier:
        file.unlink()
    for file in base.iterdir():
        if file.is_file() and file.name != _GENERATION:
            is_indirect = _holds_links(base) and file.is_symlink()
            (links / file.name).symlink_to(file.readlink() if is_indirect else file)

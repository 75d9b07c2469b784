"""An adapter as a service needs it, naming its base model as that service's host knows it."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from quartet.files import cache_folder
from quartet.pretrained import own_file
from quartet.saved_adapter import SETTINGS, SavedAdapter, base_settings

# From the hub, these are fetched beside the adapter's own two files.
_OTHER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
    *("generation_config.json", "processor_config.json", "preprocessor_config.json"),
)


def with_base(
    adapter: SavedAdapter, base: str, *, is_folder: bool, shared: Path | None = None
) -> Path:
    """Returns a folder with the adapter's files, whose settings name `base`.

    An upload reaches only a trainer's first host, so its folder goes under `shared`, which all see.
    """
    for file in _OTHER_FILES:
        own_file(adapter.name, file)
    source = adapter.weights.parent.absolute()
    files = sorted(path for path in source.iterdir() if path.is_file() and path.name != SETTINGS)
    changed = base_settings(base, is_folder=is_folder)
    settings = json.dumps(json.loads((source / SETTINGS).read_bytes()) | changed)
    key = hashlib.sha256(repr((files, settings)).encode()).hexdigest()
    folder = (shared or cache_folder()) / "adapters" / key
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch, "adapter")).mkdir()
        (partial / SETTINGS).write_text(settings)
        for path in files:
            if shared and not Path(adapter.name).is_dir():
                # Other hosts do not see this one's downloads.
                shutil.copyfile(path, partial / path.name)
            else:
                (partial / path.name).symlink_to(path)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder

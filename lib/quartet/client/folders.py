"""Putting what a session saves or exports where the user asks, without losing other files."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quartet.errors import InputError
from quartet.files import sync_folder, write_durably

# It lists the files that a session wrote, so that only such a folder is ever replaced.
_MANIFEST = "quartet.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _MANIFEST).read_bytes()))
    return {}


def check_replaceable(folder: Path, kind: str) -> None:
    if not folder.exists():
        return
    manifest = read_manifest(folder)
    written = {_MANIFEST, *manifest["files"]} if manifest.get("kind") == kind else set()
    if not folder.is_dir() or any(path.name not in written for path in folder.iterdir()):
        raise InputError(f"{folder} holds more than an earlier {kind}; choose another path")


def deliver(written: Path, folder: Path, kind: str, facts: Mapping[str, object]) -> None:
    """Moves `written` to `folder`. What was there is removed only once the new one is whole."""
    files = sorted(path.name for path in written.iterdir())
    manifest = {"format_version": 1, "kind": kind, "files": files, **facts}
    write_durably(written / _MANIFEST, json.dumps(manifest, indent=2).encode())
    new, old = (folder.with_name(f".{folder.name}.{secrets.token_hex(4)}") for _ in range(2))
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.move(written, new)
        sync_folder(new)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)

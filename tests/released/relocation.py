"""Moving the stored project, whose run folder names its inputs by their absolute paths."""

import json
import zlib
from pathlib import Path

PROJECT = Path(__file__).with_name("project")
PLACEHOLDER = "/PROJECT"


def relocate(home, old, new):
    """Replaces the path in each file, and renews the manifests' checksums as the release would."""
    for path in home.rglob("*"):
        if path.is_file() and old.encode() in (content := path.read_bytes()):
            path.write_bytes(content.replace(old.encode(), new.encode()))
    for path in home.rglob("manifest.json"):
        manifest = json.loads(path.read_bytes())
        del manifest["checksum"]
        manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
        path.write_text(json.dumps(manifest, indent=2))

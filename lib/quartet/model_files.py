"""A model as a folder of files that can be sent to another host."""

import hashlib
from pathlib import Path

# None of these is run or unpickled.
SENT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".spm", ".tiktoken", ".txt", ".vocab")
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14


def model_files(folder: Path, suffixes: tuple[str, ...] = SENT_SUFFIXES) -> list[Path]:
    return sorted(
        path for path in folder.glob("[!.]*") if path.suffix in suffixes and path.is_file()
    )


def fingerprint(folder: Path, *, times: bool = True) -> str:
    """Of the files' names, sizes and times, and of a MiB from all over each.

    Hashing all of a large model would take minutes, on every host and for every run.
    """
    digest = hashlib.sha256()
    for path in model_files(folder, (*SENT_SUFFIXES, ".bin")):
        status = path.stat()
        digest.update(repr((path.name, status.st_size, status.st_mtime_ns * times)).encode())
        with path.open("rb") as file:
            for start in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

"""A model as a folder of files that can be identified, and sent to another host."""

import contextlib
import hashlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quartet.files import cache_folder
from quartet.remote_code import runs_code_of

# None of these is run or unpickled.
SENT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".spm", ".tiktoken", ".txt", ".vocab")
CODE_SUFFIX = ".py"
_HASHED_SUFFIXES = (*SENT_SUFFIXES, ".bin")
_MIN_CACHED_BYTES = 32 << 20
# File times can be this coarse, so a file that is younger could change again and keep its times.
_SETTLED_SECONDS = 2
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14


def model_files(folder: Path, suffixes: tuple[str, ...] = SENT_SUFFIXES) -> list[Path]:
    """Returns the files of those kinds, and the model's code if that is to be run."""
    if runs_code_of(folder):
        suffixes = (*suffixes, CODE_SUFFIX)
    return sorted(
        path for path in folder.glob("[!.]*") if path.suffix in suffixes and path.is_file()
    )


def fingerprint(folder: Path) -> str:
    """Returns a SHA-256 of the names and the whole content of the model's files."""
    files = model_files(folder, _HASHED_SUFFIXES)
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as threads:
        digests = list(threads.map(_cached_digest, files))
    named = [(path.name, digest) for path, digest in zip(files, digests, strict=True)]
    return hashlib.sha256(repr(named).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cached_digest(path: Path) -> str:
    """Returns a file's SHA-256. A host reads a large file only once, until the file changes.

    The cache's key holds the inode's change time, which every write advances and which, unlike
    the modification time, no program can set back.
    """
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _digest(path)
    key = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    entry = cache_folder() / "digests" / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := entry.read_text()):
            return digest
    digest = _digest(path)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
    return digest


def sampled_fingerprint(folder: Path, *, times: bool) -> str:
    """Returns the fingerprint that release 0.1.0 stored, which reads a MiB of each file."""
    digest = hashlib.sha256()
    for path in model_files(folder, _HASHED_SUFFIXES):
        status = path.stat()
        modified = status.st_mtime_ns if times else 0
        digest.update(repr((path.name, status.st_size, modified)).encode())
        with path.open("rb") as file:
            for start in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

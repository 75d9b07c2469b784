"""Checking a path that a command is to write to."""

import re
from pathlib import Path

from quartet.errors import InputError

# As a path, `s3://bucket/run` is a folder `s3:` with `bucket/run` in it.
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:")


def local_output(
    path: Path,
    setting: str,
    advice: str = "mount that storage, or copy the result there afterwards",
) -> Path:
    """Refuses a URL, and expands a `~/` that the shell left alone, as in `--out=~/file`."""
    if scheme := next(filter(_SCHEME.fullmatch, path.parts), None):
        raise InputError(f"{setting} is a URL ({scheme}//...), but must be a local path; {advice}")
    return path.expanduser() if path.parts[:1] == ("~",) else path

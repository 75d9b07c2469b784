"""The user's own code in a run, and whether it has been edited."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from quartet.caller.link import Caller
from quartet.caller.references import is_in_caller
from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.local_imports import local_sources
from quartet_coordinator.settings.schema import Config

# This maps each function or template that a config names to its files' SHA-256 digests by path.
CodeDigests = Mapping[str, Mapping[str, str]]
ACCEPT_OPTION = "--accept-code-changes"


def code_digests(config: Config) -> CodeDigests:
    templates = [config.environment.response_template, config.data.chat_template]
    digests = function_digests(config.functions)
    for path in map(Path, filter(None, templates)):
        if path.is_absolute() and path.is_file():
            digests[str(path)] = _hashed({path: path.read_bytes()})
    return digests


def _digests_of(reference: str) -> Mapping[str, str]:
    if is_in_caller(reference):
        return Caller.current.request.digests.get(reference, {}) if Caller.current else {}
    return _hashed(local_sources(FunctionFile.read(reference).path))


def function_digests(references: Iterable[str]) -> dict[str, Mapping[str, str]]:
    try:
        return {name: _digests_of(name) for name in references}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _hashed(sources: Mapping[Path, bytes]) -> dict[str, str]:
    return {str(path): hashlib.sha256(sources[path]).hexdigest() for path in sorted(sources)}


def changed_files(before: CodeDigests, now: CodeDigests) -> list[str]:
    """Returns the files that were edited, added or removed, for the functions that both have."""
    differing = (before[name].items() ^ now[name].items() for name in before.keys() & now.keys())
    return sorted({path for files in differing for path, _ in files})


def have_changed(files: Sequence[str]) -> str:
    return f"{', '.join(files)} {'has' if len(files) == 1 else 'have'} changed"


def require_unchanged(before: CodeDigests, *references: str | None) -> None:
    """Call this before a function is loaded again in mid-run, which would pick up an edit."""
    if files := changed_files(before, function_digests(filter(None, references))):
        raise InputError(
            f"{have_changed(files)} while the command was running, and had to be loaded again. "
            f"Restore the code and repeat the command, or repeat it with {ACCEPT_OPTION}."
        )

"""`quartet report`: one page for one or more runs."""

import time
from collections.abc import Sequence
from pathlib import Path

from quartet.errors import InputError
from quartet_coordinator.console import say
from quartet_coordinator.monitoring.report.page import write_report
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.permissions import masked, privacy_mask

_FOLLOW_SECONDS = 5
_TITLE = b"<title>Quartet report</title>"


def write_private_report(folders: Sequence[RunFolder], out: Path, refresh: float = 0) -> None:
    """The page quotes the runs' transcripts, so it is no more readable than they are."""
    transcripts = (path for folder in folders for path in folder.transcripts)
    with masked(privacy_mask(transcripts, out.parent)):
        write_report(folders, out, refresh)


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            start = file.read(4096)
        if not start or _TITLE in start:
            return
    if out.exists():
        raise InputError(f"{out} exists, and is not a report; choose another --out")


def report(runs: Sequence[Path], out: Path | None, *, follow: bool) -> None:
    folders = [RunFolder(run.resolve()) for run in runs]
    for run, folder in zip(runs, folders, strict=True):
        if not folder.metrics.exists():
            raise InputError(f"{run} has no metrics.jsonl; if it has stages, name one's folder")
    out = out or folders[0].report
    try:
        _check_replaceable(out)
        live = follow and any(folder.is_live() for folder in folders)
        write_private_report(folders, out, _FOLLOW_SECONDS if live else 0)
        say(f"The report is {out}" + (". It follows the run, until that ends." if live else ""))
        while live:
            time.sleep(_FOLLOW_SECONDS)
            live = any(folder.is_live() for folder in folders)
            write_private_report(folders, out, _FOLLOW_SECONDS if live else 0)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error

"""The report's HTML page, with its style, its scripts and the runs' digests inlined."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from quartet.errors import InputError, summary
from quartet_coordinator.monitoring.report.digest import digest
from quartet_coordinator.storage.folder import RunFolder


def _asset(name: str) -> str:
    return files("quartet_coordinator.monitoring.report").joinpath(name).read_text("utf-8")


def write_report(folders: Sequence[RunFolder], out: Path, refresh_seconds: float = 0) -> None:
    """Writes a page that may run only its two inlined scripts, and may load nothing."""
    shared, runs = os.path.commonpath([folder.path.parent for folder in folders]), []
    for folder in folders:
        try:
            runs.append(digest(folder, str(folder.path.relative_to(shared))))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"a file of {folder.path} is damaged: {summary(error)}") from error
    plotly = files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    scripts = {"plotly": plotly, "script": _asset("report.js")}
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()) for s in scripts.values())
    page = Template(_asset("report.html")).substitute(
        **scripts,
        style=_asset("report.css"),
        allowed=" ".join(f"'sha256-{value.decode()}'" for value in hashes),
        data=json.dumps({"runs": runs, "refresh": refresh_seconds}).replace("<", "\\u003c"),
    )
    # A run and a command that follows it may both be writing.
    partial = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        partial.write_text(page, "utf-8")
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)

"""A batch job, which writes lines in the order of its rows and resumes after an interruption."""

import asyncio
import base64
import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from quartet.errors import InputError
from quartet.pretrained import pin_revision
from quartet_coordinator.cli.input_models import InputModels
from quartet_coordinator.cli.job_record import CodeChange, JobRecord
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.cluster.cluster import Cluster
from quartet_coordinator.config.load import anchored, make_config, overridden
from quartet_coordinator.console import say
from quartet_coordinator.data.formats import describe_folder
from quartet_coordinator.data.readers import Reading
from quartet_coordinator.data.rows import Row, read_rows
from quartet_coordinator.data.store import Store
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.preflight import layout_of
from quartet_coordinator.runtime.services import Services, start_services
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import Roles
from quartet_coordinator.sizing.workload import StepShape, Workload
from quartet_coordinator.storage.code import ACCEPT_OPTION, changed_files, have_changed
from quartet_coordinator.storage.folder import INPUT_MODELS, RunFolder
from quartet_coordinator.storage.permissions import restrict

Record = Mapping[str, Any]
# This takes some rows' inputs, and returns the fields to add to each of their lines.
Work = Callable[[Sequence[Any]], Coroutine[None, None, Sequence[Record]]]


@dataclass(frozen=True)
class Item:
    record: Record
    input: Any

    def __repr__(self) -> str:
        """The data's fingerprint hashes this text, so it holds only the row."""
        return repr(self.record)


@dataclass(frozen=True)
class Worker:
    work: Work
    rows_at_once: int
    calls_at_once: int


def job_config(job: str, raw: dict[str, Any], overrides: Sequence[str], folder: Path) -> Config:
    return make_config(overridden({"algorithm": "sft", **raw}, overrides), folder, job, job)


def batch_config(
    job: str, model: str, data: str, out: Path, overrides: Sequence[str], **raw: Any
) -> Config:
    raw |= {"model": {"name": anchored(model, "model.name")}}
    raw |= {"data": {"train": anchored(data, "data.train")}}
    config = job_config(job, raw, overrides, out.parent / f".{out.name}.job")
    # A job that resumes must tokenise as it began: at its model's commit, and on its date.
    earlier = JobRecord.read(Path(config.run.dir)) if _has_lines(out) else None
    config = InputModels(Path(config.run.dir), resumes=bool(earlier)).resolve(config)
    if earlier and earlier.commit and earlier.settings["model"]["name"] == config.model.name:
        pin_revision(config.model.name, earlier.commit)
    return config.dated((earlier and earlier.template_date) or datetime.now())


def _has_lines(out: Path) -> bool:
    return out.is_file() and out.stat().st_size > 0


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return str(value)


def _line(record: Record, added: Record) -> str:
    """A field that the job would overwrite is kept under another name."""
    kept = dict(record)
    for name in added.keys() & kept.keys():
        spare = (f"{'original_' * count}{name}" for count in itertools.count(1))
        kept[next(other for other in spare if other not in kept)] = kept[name]
    return json.dumps(kept | dict(added), ensure_ascii=False, default=_as_text) + "\n"


class Job:
    def __init__(
        self,
        config: Config,
        out: Path,
        read: Callable[[Row], Any],
        field: str,
        lines_per_row: int = 1,
    ) -> None:
        """`field` names the field that the job adds to each row."""
        self._field = field
        self._config, self._out, self._lines_per_row = config, out, lines_per_row
        self._folder = RunFolder(Path(config.run.dir))
        data = config.data
        self.store = Store[Item](drop_unshown=data.template_errors == "drop")
        rows = itertools.islice(read_rows(str(data.train), data.split, data), data.rows)
        self.store.add(rows, lambda row: Reading([Item(row.record, read(row))], ""))
        if files := describe_folder(str(data.train), data.split, data.subset, data.subfolder):
            say(f"reading {files}", sys.stderr)
        for reason, count in self.store.left_out.items():
            say(f"{count} rows left out, with {reason}", sys.stderr)
        if not len(self.store):
            raise InputError(f"{data.train} has no rows")

    def _prepare_output(self, accept_code_changes: bool) -> int:
        """Returns how many rows are done, and leaves only their lines in the file."""
        folder, out = self._folder.path, self._out
        digest = hashlib.sha256(self.store.column("content").data).hexdigest()
        current = JobRecord.of(self._config, digest)
        if not _has_lines(out):
            current.write(folder)
            out.touch(0o666 & ~self._folder.mask)
            return 0
        if (earlier := JobRecord.read(folder)) is None:
            raise InputError(f"{out} exists, and is not this job's; choose another --out")
        if changes := list(earlier.differences(current)):
            raise InputError(
                f"{out} was begun otherwise: {'; '.join(changes[:3])}.\n"
                "Remove it, or choose another --out."
            )
        rows, size = self._rows_written()
        history = list(earlier.changed_code)
        if changed := changed_files(earlier.code, current.code):
            if not accept_code_changes:
                keep = f", or keep those lines by {ACCEPT_OPTION}" if self._field == "score" else ""
                raise InputError(
                    f"{have_changed(changed)} since {rows} rows of {out} were written. Remove "
                    f"that file to do them again, or choose another --out{keep}."
                )
            history.append(CodeChange(after_row=rows, files=changed))
            say(
                f"{have_changed(changed)}; the first {rows} rows stay as the earlier code left them"
            )
        current.model_copy(update={"changed_code": history}).write(folder)
        os.truncate(out, size)
        return rows

    def _rows_written(self) -> tuple[int, int]:
        """Counts the complete rows in the file and their bytes. Each line must be this job's."""
        rows = size = position = 0
        with self._out.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not self._wrote(line, (number - 1) // self._lines_per_row):
                    raise InputError(
                        f"{self._out} exists, and its line {number} is not this job's; remove the "
                        "file, or choose another --out"
                    )
                position += len(line)
                if line.endswith(b"\n") and number % self._lines_per_row == 0:
                    rows, size = rows + 1, position
        return rows, size

    def _wrote(self, line: bytes, row: int) -> bool:
        if row >= len(self.store):
            return False
        record = self.store[row].record
        if not line.endswith(b"\n"):
            # A crash cut the line short, and after a power cut it may end in zeros.
            lines = [_line(record, {self._field: value}) for value in (0, 1)]
            known = os.path.commonprefix(lines).encode()  # noqa: RUF071
            return known.startswith(line.rstrip(b"\0")[: len(known)])
        try:
            return line == _line(record, {self._field: json.loads(line)[self._field]}).encode()
        except (ValueError, TypeError, KeyError, RecursionError):
            return False

    def run(
        self,
        start: Callable[[Services], Worker],
        roles: Roles,
        encoder: Encoder | None = None,
        max_length: int = 0,
        *,
        accept_code_changes: bool = False,
    ) -> None:
        """`max_length` is the most tokens in a prompt with its response, if the job samples."""
        longest = max(1, max_length - self._config.rollout.max_new_tokens)
        shape = StepShape.of_prompts(self._config, longest, longest)
        workload = Workload.of(self._config, shape, roles)
        placements = layout_of(workload).placements

        async def work() -> None:
            if done:
                say(f"going on after row {done}")
            starting = start_services(workload, placements, self._folder, encoder, max_length)
            async with starting as services:
                await services.load()
                await self._write(start(services), done, services.cluster)

        if self._out.is_dir():
            raise InputError(f"--out is {self._out}, which is a folder")
        with self._folder.lock():
            self._folder.protect(self._config)
            done = self._prepare_output(accept_code_changes)
            restrict(self._out, self._folder.mask)
            if done < len(self.store):
                run_logged(self._folder, work)
            shutil.rmtree(self._folder.path / INPUT_MODELS, ignore_errors=True)
        say(f"{len(self.store) * self._lines_per_row} lines are in {self._out}")

    async def _results(self, worker: Worker, done: int) -> AsyncIterator[Iterator[str]]:
        """Windows start at fixed rows, so a resume computes the same batches."""
        size, total = worker.rows_at_once, len(self.store)
        starts = deque(range(done - done % size, total, size))
        running: deque[tuple[int, list[Item], asyncio.Task[Sequence[Record]]]] = deque()
        try:
            while starts or running:
                while starts and len(running) < worker.calls_at_once:
                    first = starts.popleft()
                    items = [self.store[row] for row in range(first, min(total, first + size))]
                    task = asyncio.create_task(worker.work([item.input for item in items]))
                    running.append((first, items, task))
                first, items, task = running.popleft()
                records = (item.record for item in items for _ in range(self._lines_per_row))
                lines = map(_line, records, await task)
                yield itertools.islice(lines, max(0, done - first) * self._lines_per_row, None)
        finally:
            for _, _, task in running:
                task.cancel()

    async def _write(self, worker: Worker, done: int, cluster: Cluster) -> None:
        total = len(self.store)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(*columns, disable=not sys.stdout.isatty())
        task = bar.add_task("rows", total=total, completed=done)
        with (
            self._out.open("a", encoding="utf-8") as file,
            contextlib.nullcontext() if bar.disable else bar,
        ):
            async for window in self._results(worker, done):
                lines = list(window)
                file.writelines(lines)
                file.flush()
                cluster.note_progress()
                done += len(lines) // self._lines_per_row
                bar.update(task, completed=done)
                if bar.disable:
                    say(f"{done}/{total} rows")

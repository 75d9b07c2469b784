"""Getting a run ready: its store, its parent and the runs that it uses as models."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from quartet.errors import InputError
from quartet_coordinator.cli.input_models import InputModels
from quartet_coordinator.runtime.branch import Parent
from quartet_coordinator.runtime.image_columns import with_image_columns
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage import provenance
from quartet_coordinator.storage.checkpoints import Checkpoints
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.object_store import ObjectStore
from quartet_coordinator.storage.restore import OwnStore
from quartet_coordinator.storage.sources import open_run


@dataclass(frozen=True)
class Prepared:
    preflight: Preflight
    store: ObjectStore | None
    # A dry run uses this folder in place of run.dir for all that it would have to write.
    scratch: Path
    run_dir: str

    def shown(self, text: str) -> str:
        return text.replace(str(self.scratch), self.run_dir)


@contextlib.contextmanager
def prepared(
    config: Config, *, dry_run: bool, is_preview: bool = False, stand_in: bool = False
) -> Iterator[Prepared]:
    """In a preview, some models are placeholders. With `stand_in`, the policy is one of them."""
    folder = RunFolder(Path(config.run.dir))
    folder.check_place()
    with contextlib.ExitStack() as stack:
        temporary = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quartet-")))
        scratch, url = temporary / folder.path.name, config.run.store
        own = OwnStore(url, folder, temporary / ".stored") if url else None
        # A stored stage was trained on the real models, so a preview cannot be compared with it.
        resumed = None if is_preview else own
        try:
            config, parent = _gather(config, resumed, scratch if dry_run else None, stack)
            preflight = _preflight(config, parent, stand_in=stand_in)
            yield Prepared(preflight, own.store if own else None, scratch, str(folder.path))
        except InputError as error:
            if str(scratch) not in str(error):
                raise
            raise InputError(str(error).replace(str(scratch), str(folder.path))) from error


def _gather(
    config: Config, own: OwnStore | None, scratch: Path | None, stack: contextlib.ExitStack
) -> tuple[Config, Parent | None]:
    """Brings what the run starts from to its folder, or in a dry run to `scratch`."""
    folder = RunFolder(Path(config.run.dir))
    is_stored = bool(own and own.is_ahead)
    source = None
    if config.run.branch_from and not (is_stored or folder.has_had_checkpoint()):
        source = stack.enter_context(open_run(config.run.branch_from))
    resumes = is_stored or folder.has_progress() or folder.is_live()
    earlier = source or (own.run if own else None)
    config = InputModels(folder.path, resumes, earlier, scratch).resolve(config)
    config = with_image_columns(config)
    if own:
        own.check(config)
    if own and is_stored and scratch:
        own.outline(RunFolder(scratch))
        return config.changed(run={"dir": str(scratch)}), None
    if own and is_stored:
        with folder.lock():
            own.restore()
    folder.check(config)
    if not source:
        return config, None
    copy = RunFolder(scratch or stack.enter_context(folder.scratch()))
    return config, Parent.read(source, config, copy, dry_run=bool(scratch))


def _preflight(config: Config, parent: Parent | None, *, stand_in: bool) -> Preflight:
    """A run that resumes must tokenise as it began: at its models' commits, and on its date."""
    folder, date = RunFolder(Path(config.run.dir)), None
    if folder.has_progress() and provenance.is_of_first_release(folder):
        folder.require_checkpoint()
    if parent:
        provenance.pin_hub_models(parent.state.models)
        date = parent.template_date
    elif state := Checkpoints(folder.checkpoints, config.train.keep_checkpoints).latest():
        provenance.pin_hub_models(state.models)
        date = provenance.template_date(folder)
    return Preflight.make(config.dated(date or datetime.now()), stand_in=stand_in, parent=parent)

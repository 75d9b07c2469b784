"""What a run was made from: its models, data, code and software, as `provenance.json` has them."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from quartet.errors import InputError
from quartet.files import write_durably
from quartet.model_files import fingerprint, sampled_fingerprint
from quartet.pretrained import base_of, pin_revision
from quartet.rpc.info import versions
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.code import ACCEPT_OPTION, CodeDigests, changed_files, have_changed
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.moves import Moves

_NO_MOVES = Moves()
_LOGGED_START = re.compile(rb"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d),\d+ INFO \S+: method ", re.M)


def pinned(name: str) -> str:
    """Adds the commit to a hub id, so that a service loads the same model however late it joins."""
    return f"{name.partition('@')[0]}@{commit}" if (commit := pin_revision(name)) else name


def pin_hub_models(earlier: Mapping[str, str]) -> None:
    for name, revision in earlier.items():
        if revision and not Path(name).is_absolute():
            pin_revision(name, revision)


def revisions(config: Config, earlier: Mapping[str, str]) -> dict[str, str]:
    """A hub model stays at its `earlier` commit. A folder cannot, so a change to one is refused."""
    model, current = config.model, {}
    names = [model.name, model.reference, model.critic, model.teacher]
    names += [frozen.model for frozen in config.colocated_models]
    # `[eval]` may change, and so may its folders.
    names += [r.model for r in config.eval.rewards if r.model and not Path(r.model).is_dir()]
    pin_hub_models(earlier)
    named = list(filter(None, [*names, *(reward.model for reward in config.rewards)]))
    # An adapter's base model must stay the same too.
    for name in dict.fromkeys([*named, *map(base_of, named)]):
        if not (folder := Path(name)).is_dir():
            current[name] = pin_revision(name)
            continue
        current[name] = fingerprint(folder)
        stored = earlier.get(name, current[name])
        if stored != current[name] and stored != sampled_fingerprint(folder, times=False):
            raise InputError(
                f"{name} has changed since {config.run.dir} was begun with it; restore it, or "
                "choose another run.dir"
            )
    return current


def read_entries(folder: RunFolder) -> list[dict[str, Any]]:
    """Returns one entry for each start of the run."""
    try:
        entries = list(map(dict, json.loads(folder.provenance.read_bytes())))
        if not all(isinstance(entry.get("after_step"), int) for entry in entries):
            raise ValueError("an entry has no step")
    except FileNotFoundError:
        return []
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{folder.provenance} is damaged; restore it, or remove it to go on without a check "
            "of your code"
        ) from error
    return entries


def is_of_first_release(folder: RunFolder) -> bool:
    """Release 0.1.0 recorded neither a run's code nor that it had had a checkpoint."""
    return any("code" not in entry for entry in read_entries(folder))


def wrote_in_first_release(folder: RunFolder, step: int) -> bool:
    """Returns whether release 0.1.0 took the run up to `step`."""
    earlier = [entry for entry in read_entries(folder) if entry["after_step"] < step]
    return bool(earlier) and "code" not in earlier[-1]


def template_date(folder: RunFolder) -> datetime | None:
    """Returns the date that the run's chat template has been writing."""
    with contextlib.suppress(IndexError, KeyError):
        return datetime.fromisoformat(read_entries(folder)[-1]["template_date"])
    # Release 0.1.0 used the date of each start, which it recorded only in the log.
    with contextlib.suppress(FileNotFoundError, IndexError):
        logged = _LOGGED_START.findall((folder.logs / "coordinator.log").read_bytes())
        return datetime.fromisoformat(logged[-1].decode())
    return None


def code_changes(
    folder: RunFolder, step: int, code: CodeDigests, *, accept: bool, moves: Moves = _NO_MOVES
) -> list[str]:
    """Returns the files that have changed since the run was last started.

    Changes are refused, unless the user accepts them or they restore the code that led to `step`.
    """
    entries = [entry for entry in read_entries(folder) if "code" in entry]
    if not (step and entries):
        return []
    changed = changed_files(moves.of_code(entries[-1]["code"]), code)
    earlier = [entry["code"] for entry in entries if entry["after_step"] < step]
    restored = earlier and not changed_files(moves.of_code(earlier[-1]), code)
    if changed and not (accept or restored):
        raise InputError(
            f"{have_changed(changed)} since {folder.path} was trained up to step {step}. Restore "
            f"the code, choose another run.dir, or go on with the new code by {ACCEPT_OPTION}."
        )
    return changed


def record(
    folder: RunFolder,
    step: int,
    origin: Mapping[str, object],
    services: Iterable[DescribeResponse] = (),
) -> None:
    """Adds an entry for a start of the run."""
    software = {"coordinator": versions()}
    software |= {service.role: dict(sorted(service.versions.items())) for service in services}
    entries = [*read_entries(folder), {"after_step": step, **origin, "versions": software}]
    write_durably(folder.provenance, json.dumps(entries, indent=2).encode())

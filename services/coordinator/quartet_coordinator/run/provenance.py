"""What a run was made from: each model's revision, its data, and the software."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from transformers.utils.hub import cached_file

from quartet.errors import InputError
from quartet.files import write_durably
from quartet.model_files import fingerprint
from quartet.rpc.info import versions
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.config.schema import Config
from quartet_coordinator.run.folder import RunFolder

# By hub id. Every service loads this commit, however much later it joins or is restarted.
_commits: dict[str, str] = {}


def _commit(name: str) -> str:
    """Empty for a model that only a service's host can find."""
    if name not in _commits:
        _commits[name] = ""
        repository, _, revision = name.partition("@")
        with contextlib.suppress(OSError, ValueError):
            file = cached_file(repository, "config.json", revision=revision or None)
            _commits[name] = Path(str(file)).parent.name
    return _commits[name]


def pinned(name: str) -> str:
    return f"{name.partition('@')[0]}@{commit}" if (commit := _commit(name)) else name


def revisions(config: Config, earlier: Mapping[str, str]) -> dict[str, str]:
    """A hub model stays at its `earlier` commit. A folder cannot, so a change to one is refused."""
    model, found = config.model, {}
    names = [model.name, model.reference, model.critic, model.teacher]
    names += [guest.model for guest in config.guests]
    # `[eval]` may change, and so may its folders.
    names += [
        own.model for own in config.eval.rewards if own.model and not Path(own.model).is_dir()
    ]
    for name in filter(None, [*names, *(reward.model for reward in config.rewards)]):
        if not Path(name).is_dir():
            _commits.update({name: earlier[name]} if earlier.get(name) else {})
            found[name] = _commit(name)
            continue
        found[name] = fingerprint(Path(name), times=False)
        if earlier.get(name, found[name]) != found[name]:
            raise InputError(
                f"{name} has changed since {config.run.dir} was begun with it; restore it, or "
                "choose another run.dir"
            )
    return found


def record(
    folder: RunFolder, step: int, origin: Mapping[str, object], services: Iterable[DescribeResponse]
) -> None:
    """Adds an entry for each start of the run."""
    try:
        entries = json.loads(folder.provenance.read_bytes())
    except (FileNotFoundError, ValueError):
        entries = []
    software = {"coordinator": versions()} | {
        s.role: dict(sorted(s.versions.items())) for s in services
    }
    entries.append({"after_step": step, **origin, "versions": software})
    write_durably(folder.provenance, json.dumps(entries, indent=2).encode())

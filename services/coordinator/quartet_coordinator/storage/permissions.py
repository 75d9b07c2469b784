"""Files that quote prompts are no more readable than the data that the prompts came from."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from quartet_coordinator.data.formats import local_files
from quartet_coordinator.settings.schema import Config

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def data_mask(config: Config, folder: Path) -> int:
    """Returns the permission bits to withhold from files in `folder` that quote the run's data."""
    names = [name for suite in config.eval.suites for name in (suite.data, suite.against)]
    names += [name for s in config.data.sources for name in (s.train, s.eval, s.reference)]
    return privacy_mask((file for name in names if name for file in local_files(name)), folder)


def privacy_mask(sources: Iterable[Path], folder: Path) -> int:
    """Returns the permission bits to withhold from a file in `folder` that quotes `sources`."""
    folder = folder.resolve()
    # A common ancestor protects the new file as well as the source, so it adds no bits.
    shared = [folder, *folder.parents]
    parent = next(path for path in shared if path.exists()).stat()
    group = parent.st_gid if parent.st_mode & stat.S_ISGID else os.getegid()
    mask = 0
    for source in filter(Path.exists, map(Path.resolve, sources)):
        ancestors = [(path, stat.S_IXOTH) for path in source.parents if path not in shared]
        for path, needed in [(source, stat.S_IROTH), *ancestors]:
            status = path.stat()
            if not status.st_mode & needed:
                group_may = status.st_gid == group and status.st_mode & needed << 3
                mask |= _OTHERS if group_may else _OTHERS | _GROUP
    return mask


def restrict(path: Path, mask: int) -> None:
    """Takes the bits of `mask` from a file, if it exists and is this user's to change."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & mask:
            path.chmod(mode & ~mask)


@contextlib.contextmanager
def masked(mask: int) -> Iterator[None]:
    """Files that are created in the block lack these bits. The block must not await anything."""
    usual = os.umask(0o077)
    os.umask(usual | mask)
    try:
        yield
    finally:
        os.umask(usual)

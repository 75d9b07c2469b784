"""A `quartet up` of a test's own."""

import contextlib
import subprocess

import psutil

from quartet.warm.folder import WARM_VARIABLE
from tests.support.runs import QUARTET, alive, quartet


def warm_processes(root):
    """All templates under `root`, with their keepers and forks, which show the same command."""
    found = psutil.process_iter(["cmdline"])
    commands = ((process, " ".join(process.info["cmdline"] or ())) for process in found)
    return alive(p for p, text in commands if "quartet.warm.template" in text and str(root) in text)


@contextlib.contextmanager
def kept_warm(root, environment):
    """Yields the environment of a user who has run `quartet up`."""
    environment = environment | {WARM_VARIABLE: str(root)}
    # This stops it even if the caller is killed.
    with subprocess.Popen(
        ["sh", "-c", 'cat; exec "$0" down', QUARTET],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ):
        said = quartet("up", env=environment)
        assert "coordinator, trainer, rollout, reward" in said, said
        yield environment

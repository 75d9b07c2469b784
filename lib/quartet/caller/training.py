"""`quartet.train`. The run gets a process of its own, away from a notebook's event loop."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from quartet.caller.events import Callback
from quartet.caller.link import Request
from quartet.caller.objects import Objects, name_of, without_none
from quartet.caller.progress import Progress
from quartet.caller.references import PREFIX
from quartet.caller.server import Methods, Server
from quartet.caller.source import source_digests
from quartet.caller.state import has_state, holder_of, saved
from quartet.client import pipe
from quartet.client.calls import Channel
from quartet.environment.worker import hosting_episodes
from quartet.errors import InputError, QuartetError
from quartet.rewards.function import is_async
from quartet.run import Run

_Work = Callable[[], object]


def _holders(
    objects: Objects, callbacks: Sequence[Callback], state: Mapping[str, object]
) -> dict[str, Any]:
    """Returns, by name, all that has state to keep in the checkpoints."""
    if not isinstance(state, Mapping):
        raise InputError(f"state must be a dict of names and what to keep, not {state!r:.60}")
    for name, holder in state.items():
        if not (has_state(holder) or isinstance(holder, MutableMapping)):
            raise InputError(
                f"state[{name!r}] must be a dict, or have state_dict and load_state_dict, so that "
                "it can be restored in place; give it as in state={'curriculum': curriculum}"
            )
    holders: dict[str, Any] = {str(name): holder for name, holder in state.items()}
    for function in [*objects.functions.values(), *callbacks]:
        holder = holder_of(function)
        if holder is not None and not any(holder is other for other in holders.values()):
            name = type(holder).__name__
            earlier = sum(other.partition(" ")[0] == name for other in holders)
            holders[f"{name} {earlier + 1}" if earlier else name] = holder
    saved(holders)
    return holders


def _checked(callbacks: Iterable[Callback] | Callback) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not callable(callback) or isinstance(callback, type) or is_async(callback):
            raise InputError(
                f"the callback {name_of(callback)} must be a plain function, or an object with "
                "__call__, that takes a quartet.Event; see docs/python.md"
            )
    return listed


def _serve(process: subprocess.Popen[str], server: Server) -> bool:
    """Shows the run's lines and answers its calls. Returns whether the user interrupted it."""
    work, progress = SimpleQueue[_Work | None](), Progress(sys.stdout)

    def read_lines(output: IO[str]) -> None:
        for line in output:
            work.put(partial(progress.show, line))
        work.put(None)

    threading.Thread(target=read_lines, args=[process.stdout], daemon=True).start()
    threading.Thread(target=server.listen, args=[work.put], daemon=True).start()
    is_interrupted = False
    while True:
        try:
            for task in iter(work.get, None):
                task()
            return is_interrupted
        except KeyboardInterrupt:
            is_interrupted = True
            process.send_signal(signal.SIGINT)
            if process.poll() is not None:
                work.put(None)


def _run(request: Request, make_methods: Callable[[socket.socket], Methods]) -> None:
    message = pipe.encode(request)
    command = [sys.executable, "-P", "-m", "quartet_coordinator", "train-for-python"]
    with contextlib.ExitStack() as stack:
        pairs = *socket.socketpair(), *socket.socketpair()
        ours, theirs, descriptors, their_descriptors = map(stack.enter_context, pairs)
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        socket.send_fds(ours, [b"\0"], [their_descriptors.fileno()])
        # A process group of its own keeps Ctrl-C away until it is passed on.
        process = subprocess.Popen(
            command,
            env=pipe.child_environment(),
            stdin=theirs.fileno(),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            process_group=0,
        )
        theirs.close()
        their_descriptors.close()
        stack.callback(process.wait)
        # If this thread fails, the run saves and stops.
        stack.callback(process.terminate)
        with contextlib.suppress(ConnectionError):
            ours.sendall(message, socket.MSG_NOSIGNAL)
        channel, methods = Channel(ours.dup()), make_methods(descriptors)
        stack.callback(channel.hang_up)
        if _serve(process, stack.enter_context(contextlib.closing(Server(channel, methods)))):
            raise KeyboardInterrupt
        if methods.callback_error:
            raise methods.callback_error
        if status := process.wait():
            errors.seek(0)
            cause = errors.read().strip().removeprefix("error: ")
            cause = cause.replace("--accept-code-changes", "accept_code_changes=True")
            kind, error = InputError if status == 2 else QuartetError, methods.last_error
            is_cause = error and type(error).__name__ in cause
            raise kind(cause or f"the run ended with status {status}") from (
                error if is_cause else None
            )


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    folder: str | os.PathLike[str],
    settings: Mapping[str, object] = {},
    *,
    callbacks: Iterable[Callback] = (),
    state: Mapping[str, object] = {},
    dry_run: bool = False,
    accept_code_changes: bool = False,
) -> Run:
    """Trains in `folder`, or resumes the run there. An interruption saves the run.

    `config` is a TOML file or a dict, and `settings` changes it by dotted keys. In both, data may
    be a `datasets.Dataset` or a list of dicts, and a function may be a callable. Each callback
    gets every `Event`. `state` names dicts and objects to keep in the checkpoints.
    """
    objects, callbacks = Objects(), _checked(callbacks)
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config must be a TOML file or a dict, not a {type(config).__name__}")
    # These go first, so that their data sets and functions take the names of those they replace.
    changes = objects.plain({**settings, "run.dir": folder})
    tables = objects.plain(without_none(config))
    holders = _holders(objects, callbacks, state)
    request = Request(
        tables,
        changes,
        dry_run=dry_run,
        accept_code_changes=accept_code_changes,
        digests={name: source_digests(function) for name, function in objects.functions.items()},
        references=[*objects.functions, *objects.data_sets],
        has_callbacks=bool(callbacks),
        has_state=bool(holders),
    )
    for reference in objects.environments:
        if not is_async(objects.functions[reference]):
            name = reference.removeprefix(PREFIX)
            raise InputError(f"the environment {name} must be an `async def` that takes an episode")
    with hosting_episodes() if objects.environments else contextlib.nullcontext():
        _run(request, partial(Methods, objects, callbacks, holders))
    return Run(Path(folder).expanduser().absolute())

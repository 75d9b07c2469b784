"""The child process of `quartet.connect`. It holds the session, and answers on standard input."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shutil
import socket
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from quartet_coordinator.cli.errors import importing_without_torch
from quartet_coordinator.cli.stand_in import hand_over

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
if __name__ == "__main__":
    hand_over("quartet_coordinator.cli.session_host")
with importing_without_torch():
    import grpc

    from quartet.client import pipe
    from quartet.client.api import SessionApi
    from quartet.concurrency import task_group
    from quartet.errors import InputError, QuartetError, summary
    from quartet.rpc.peer import ServiceError
    from quartet.telemetry.spans import span
    from quartet.url_secrets import hide_secrets
    from quartet_coordinator.cli.input_models import InputModels
    from quartet_coordinator.cli.process import run_logged
    from quartet_coordinator.cli.streams import guard_standard_streams, on_closed_pipe
    from quartet_coordinator.config.load import anchored, dotted, make_config
    from quartet_coordinator.console import say
    from quartet_coordinator.data.tokens import Encoder
    from quartet_coordinator.runtime.frontend import ConfigFrontend
    from quartet_coordinator.runtime.preflight import check_endpoints, layout_of
    from quartet_coordinator.runtime.services import Services, start_services
    from quartet_coordinator.runtime.trained_tokens import describe_tokens, plan_tokens
    from quartet_coordinator.settings.schema import Config
    from quartet_coordinator.sizing.roles import reference_roles, scoring_roles
    from quartet_coordinator.sizing.workload import StepShape, Workload
    from quartet_coordinator.storage.folder import RunFolder

log = logging.getLogger("quartet_coordinator.session")

_MAX_LENGTH = 8192
# Any other call changes the trainer or writes files, so it runs to its end.
_CANCELLABLE = ("sample", "score")


def _config(model: str, settings: Mapping[str, object], folder: Path) -> Config:
    raw: dict[str, Any] = {
        "model": {"name": anchored(model, "model.name")},
        "data": {"max_length": _MAX_LENGTH},
        "rollout": {"samples_per_prompt": 1},
    }
    if "algorithm" in settings:
        raise InputError("algorithm does not apply to a session, where your own loop is that")
    # JSON turns tuples into the lists that a config has.
    raw = dotted({"algorithm": "sft", **raw}, json.loads(json.dumps(settings)))
    return make_config(raw, folder, "settings", "session").dated(datetime.now())


def _for_the_user(error: BaseException) -> QuartetError:
    """Returns an error that the user's process can rebuild."""
    refused = isinstance(error, ServiceError) and error.code is grpc.StatusCode.INVALID_ARGUMENT
    kind = InputError if refused or isinstance(error, InputError) else QuartetError
    return kind(hide_secrets(str(error) if isinstance(error, QuartetError) else summary(error)))


class _Host:
    def __init__(self, connection: socket.socket, config: Config, reference: bool) -> None:
        check_endpoints(config)
        self._connection, self._encoder = connection, Encoder.of(config)
        self._config = config = config.with_tokens(plan_tokens(config, self._encoder, None))
        roles = {"trainer", "rollout", *scoring_roles(config)}
        roles |= reference_roles(config) if reference else set()
        rollout, length = config.rollout, self._encoder.max_length
        # What the user will sample is not known, so memory is planned for a usual step.
        response = min(rollout.max_new_tokens, length // 2)
        samples = max(8, rollout.samples_per_prompt)
        shape = StepShape(rollout.prompts_per_step, samples, response, response, length)
        self._workload = Workload.of(config, shape, roles)
        self._placements = layout_of(self._workload).placements
        self._calls: dict[int, asyncio.Task[None]] = {}
        self.has_failed = False  # whether the logs are worth keeping

    async def serve(self, folder: RunFolder) -> None:
        """Returns when the user's process closes its end, even if the services are starting."""
        on_closed_pipe(lambda: None)
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection.dup())
        messages = asyncio.Queue[tuple[int, str, dict[str, Any]]]()
        async with task_group() as tasks:
            answering = tasks.create_task(self._answer_all(folder, messages))
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (size,) = pipe.HEADER.unpack(await reader.readexactly(pipe.HEADER.size))
                    messages.put_nowait(pipe.decode(await reader.readexactly(size)))
            answering.cancel()

    async def _answer_all(
        self, folder: RunFolder, messages: asyncio.Queue[tuple[int, str, dict[str, Any]]]
    ) -> None:
        encoder = self._encoder
        async with (
            start_services(
                self._workload, self._placements, folder, encoder, encoder.max_length
            ) as services,
            task_group() as tasks,
        ):
            with span("load"):
                await services.load(lazy_reference=True)
                await services.session.reconnect_trainers(reload=False)
                await services.session.weights.publish(0)
            say("\n".join(services.describe() + describe_tokens(encoder, self._config.tokens)))
            api = SessionApi(services.session, ConfigFrontend(self._config, encoder, services))
            self._writer.write(pipe.encode((0, None)))
            while True:
                number, method, arguments = await messages.get()
                if method != "cancel":
                    task = tasks.create_task(self._answer(api, services, number, method, arguments))
                    if method in _CANCELLABLE:
                        self._calls[number] = task
                elif number in self._calls:
                    self._calls.pop(number).cancel()

    async def _answer(
        self, api: SessionApi, services: Services, number: int, method: str, arguments: Any
    ) -> None:
        try:
            with span(f"session.{method}"):
                outcome = await getattr(api, method)(**arguments)
            services.cluster.note_progress()
        except Exception as error:
            if not isinstance(outcome := _for_the_user(error), InputError):
                log.exception("%s failed", method)
                self.has_failed = True
        self._calls.pop(number, None)
        self._writer.write(pipe.encode((number, outcome)))


def _hold_session(connection: socket.socket) -> None:
    _, _, arguments = pipe.receive(connection)
    scratch = Path(f".quartet-session-{secrets.token_hex(4)}").resolve()
    config = _config(arguments["model"], arguments["settings"], scratch)
    folder = RunFolder(Path(config.run.dir))
    if folder.has_progress():
        raise InputError(f"{folder.path} holds a run; choose another run.dir")
    try:
        host = _Host(connection, InputModels(folder.path).resolve(config), arguments["reference"])
        with folder.lock():
            run_logged(folder, lambda: host.serve(folder))
    except InputError:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    if host.has_failed:
        say(f"The session's logs are in {folder.logs}")
    else:
        shutil.rmtree(scratch, ignore_errors=True)


def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    guard_standard_streams()
    try:
        _hold_session(connection)
    except (Exception, KeyboardInterrupt) as error:
        connection.setblocking(True)
        with contextlib.suppress(OSError):
            connection.sendall(pipe.encode((None, _for_the_user(error))))


if __name__ == "__main__":
    main()

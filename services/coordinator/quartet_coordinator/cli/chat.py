"""`quartet chat`: a conversation in the terminal."""

import asyncio
import contextlib
import itertools
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from quartet.client.types import Prompt, SampleRequest, seeds
from quartet.errors import BadRow
from quartet_coordinator.cli.batch_job import job_config
from quartet_coordinator.cli.generate import sampling_of
from quartet_coordinator.cli.input_models import with_temporary_models
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.config.load import anchored
from quartet_coordinator.console import printable, say
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.preflight import layout_of
from quartet_coordinator.runtime.services import start_services
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.workload import StepShape, Workload
from quartet_coordinator.storage.folder import RunFolder

_MOST_TOKENS = 8192


async def _next_line() -> str | None:
    """Reads a line on a daemon thread, which does not hold up the exit."""
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()
    # It is unbuffered, since Python cannot exit while a thread holds the lock of stdin's buffer.
    read = open(0, "rb", buffering=0, closefd=False).readline  # noqa: SIM115
    if sys.stdin.isatty():
        print("> ", end="", flush=True)
    threading.Thread(target=lambda: line.set_result(read()), daemon=True).start()
    text = (await asyncio.wrap_future(line)).decode(sys.stdin.encoding, "replace")
    return text.rstrip("\r\n") if text else None


def _prompt(history: list[dict[str, str]], encoder: Encoder) -> Prompt:
    """The oldest turns are forgotten until a whole reply fits."""
    while len(history) > 1:
        try:
            prompt = encoder.prompt(history, 0, "null")
            if prompt.max_new_tokens >= min(encoder.max_new_tokens, encoder.max_length // 2):
                return prompt
        except BadRow:
            pass
        del history[:2]
    return encoder.prompt(history if encoder.chat else history[0]["content"], 0, "null")


async def _converse(config: Config, encoder: Encoder, folder: RunFolder) -> None:
    shape = StepShape(1, 1, 1, encoder.max_length, encoder.max_length)
    workload = Workload.of(config, shape, {"rollout"})
    placements, sampling = layout_of(workload).placements, sampling_of(config, encoder)
    starting = start_services(workload, placements, folder, encoder, encoder.max_length)
    async with starting as services:
        await services.load()
        kind = "`clear` forgets the conversation" if encoder.chat else "it continues each line"
        say(f"{config.model.name}: {kind}, and `exit` ends.", sys.stderr)
        history: list[dict[str, str]] = []
        for turn in itertools.count():
            line = await _next_line()
            if line is None or line.strip() == "exit":
                return
            if line.strip() == "clear" or not encoder.chat:
                history.clear()
            if line.strip() in ("", "clear"):
                continue
            history.append({"role": "user", "content": line})
            try:
                prompt = _prompt(history, encoder)
            except BadRow as error:
                say(f"error: {error}", sys.stderr)
                history.pop()
                continue
            request = SampleRequest(0, prompt, seeds(1, config.run.seed, "chat", turn))
            (reply,) = await services.session.sampler.answer([request], sampling)
            services.cluster.note_progress()
            history.append({"role": "assistant", "content": reply.text.strip()})
            print(printable(reply.text.strip(), keep="\n\t"), flush=True)


def chat(model: str, overrides: Sequence[str]) -> None:
    raw = {
        "run": {"seed": secrets.randbits(31)},
        "model": {"name": anchored(model, "model.name")},
        "data": {"max_length": _MOST_TOKENS},
        "rollout": {"replicas": 1, "temperature": 0.7},
    }
    folder = RunFolder(Path(tempfile.gettempdir(), f"quartet-chat-{secrets.token_hex(4)}"))
    config = job_config("generate", raw, overrides, folder.path)
    with with_temporary_models(config) as config:
        encoder = Encoder.of(config)
        folder.path.mkdir(mode=0o700)
        with contextlib.suppress(KeyboardInterrupt):
            run_logged(folder, lambda: _converse(config, encoder, folder))
    shutil.rmtree(folder.path)

"""The life of a service's process: its options, its log, and how it ends."""

import argparse
import asyncio
import contextlib
import logging
import os
import select
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

import psutil

from quartet import remote_code
from quartet.errors import InputError, QuartetError, lacks_memory, out_of_memory
from quartet.gpus import CLAIMS_VARIABLE, claim_gpus, visible_gpus
from quartet.kernels import use_only_installed_kernels
from quartet.parent_death import signal_on_parent_death
from quartet.rpc.credentials import Credentials
from quartet.rpc.network import bind_collectives, split_address
from quartet.rpc.settings import DRAIN_SECONDS, MAX_BATCH_MIB
from quartet.telemetry.export import flush_exports, start_exporting, start_logging
from quartet.warm.process import helper_pids

_CHECK_SECONDS, _FROZEN_CHECKS = 3, 4


def service_parser(role: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"quartet serve {role}", description=description)
    parser.add_argument(
        "--listen",
        required=True,
        metavar="HOST:PORT",
        help="beyond loopback this needs QUARTET_CERTS; port 0 picks a free port",
    )
    parser.add_argument(
        remote_code.OPTION,
        action="store_true",
        help="run a model's own Python code for a run that sets model.trust_remote_code; whoever "
        "has the token can then run any code here",
    )
    parser.set_defaults(role=role, ranks=1)
    # Launchers use these to get the bound address, and to end the service by closing its stdin.
    parser.add_argument("--address-fd", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--lifeline", action="store_true", help=argparse.SUPPRESS)
    return parser


def add_interface_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interface",
        metavar="NAME",
        help="where NCCL and gloo listen (default: that of --listen, or of the default route)",
    )


def add_gpus_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpus",
        type=int,
        default=1,
        dest="ranks",
        metavar="N",
        help="how many of the visible GPUs to spread a model over (default: 1)",
    )


def add_batch_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-batch-mib",
        type=int,
        default=MAX_BATCH_MIB,
        metavar="N",
        help=f"the largest batch that a call may bring (default: {MAX_BATCH_MIB})",
    )


def add_function_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--function",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help=f"a {purpose} function that runs may use; may be repeated",
    )


def hold_lifeline(end: Callable[[], None]) -> None:
    """Calls `end` when standard input closes, as it does however the parent dies."""
    # A stopped process would never notice, so the parent's death also wakes it.
    signal_on_parent_death(signal.SIGCONT)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        end()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def end_frozen_children() -> NoReturn:
    """Kills stopped children, which would hold up a service that still answers its pings."""
    checks: Counter[psutil.Process] = Counter()
    while True:
        time.sleep(_CHECK_SECONDS)
        children = psutil.Process().children(recursive=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            children += map(psutil.Process, helper_pids())
        stopped = filter(is_stopped, children)
        checks = Counter({child: checks[child] + 1 for child in stopped})
        for child in (child for child, count in checks.items() if count > _FROZEN_CHECKS):
            logging.error("process %d has been stopped for too long, and is killed", child.pid)
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def outlast_sigterm() -> None:
    """Delays a rank's exit at SIGTERM, so that its run can save. It ends when rank 0 does."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    # A handler would run only after a collective, but the wakeup pipe is written to at once.
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, lambda *_: None)

    def end() -> None:
        os.read(reader, 1)
        select.select([reader], [], [], DRAIN_SECONDS)
        exit_now(0)

    threading.Thread(target=end, name="sigterm", daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Exits without joining threads, which may be in a collective or a user's function."""
    flush_exports()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _set_up(options: argparse.Namespace) -> None:
    host, _ = split_address(options.listen)
    Credentials.from_environment().check_protects(options.listen)
    remote_code.let_service_trust_code(options.trust_remote_code)
    if "interface" in options:
        bind_collectives(host, options.interface)
    if claims := os.environ.get(CLAIMS_VARIABLE):
        try:
            gpus = claim_gpus(Path(claims), options.role, options.ranks)
        except OSError as error:
            raise InputError(f"cannot write to {claims}: {error.strerror}") from error
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        logging.getLogger(__name__).info("claimed GPU %s", ", ".join(gpus))
    elif options.role in ("rollout", "reward") and (gpus := visible_gpus()):
        if not 0 < options.ranks <= len(gpus):
            raise InputError(f"--gpus is {options.ranks}, but {len(gpus)} are visible")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[: options.ranks])
    start_exporting(options.role)


def run_service(
    options: argparse.Namespace, main: Callable[[argparse.Namespace], Coroutine[Any, Any, None]]
) -> NoReturn:
    """Runs `main`, which imports the heavy libraries itself, so bad options are refused at once."""
    if options.lifeline:
        # The launcher gave this process a group of its own, which holds all its descendants.
        hold_lifeline(lambda: os.killpg(0, signal.SIGKILL))
    start_logging()
    use_only_installed_kernels()
    try:
        _set_up(options)
        asyncio.new_event_loop().run_until_complete(main(options))
    except QuartetError as error:
        print(f"error: {error}", file=sys.stderr)
        exit_now(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        exit_now(1)
    except Exception as error:
        logging.exception("the service failed")
        if lacks_memory(error):
            print(f"error: {out_of_memory(options.role)}", file=sys.stderr)
        exit_now(1)
    exit_now(0)

"""The life of a service's process: its options, its log, and how it ends."""

import argparse
import asyncio
import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from quartet.errors import InputError
from quartet.rpc.settings import loopback_host, read_token

_PR_SET_PDEATHSIG = 1


def service_parser(role: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"quartet serve {role}", description=description)
    parser.add_argument(
        "--listen",
        required=True,
        metavar="HOST:PORT",
        help="a loopback address; port 0 picks a free port",
    )
    # For launchers: where to write the bound address, and to exit when standard input closes.
    parser.add_argument("--address-fd", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--lifeline", action="store_true", help=argparse.SUPPRESS)
    return parser


def add_function_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--function",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help=f"a {purpose} function that runs may use; may be repeated",
    )


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in ("quartet", "quartet_reward", "quartet_rollout", "quartet_trainer"):
        logging.getLogger(package).setLevel(logging.INFO)


def hold_lifeline(end: Callable[[], None]) -> None:
    """Call `end` when standard input closes, as it does however the parent dies."""
    # A stopped process would never notice, so the parent's death also wakes it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        end()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Exit without joining threads, which may be in a collective or a user's function."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def run_service(
    options: argparse.Namespace,
    main: Callable[[argparse.Namespace], Coroutine[Any, Any, None]],
) -> NoReturn:
    """Run `main`. It imports the heavy libraries itself, so bad options are refused at once."""
    if options.lifeline:
        # The launcher gave this process a group of its own, which holds all its descendants.
        hold_lifeline(lambda: os.killpg(0, signal.SIGKILL))
    start_logging()
    try:
        loopback_host(options.listen)
        read_token()
        asyncio.new_event_loop().run_until_complete(main(options))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        exit_now(2)
    except KeyboardInterrupt:
        exit_now(1)
    except Exception:
        logging.exception("the service failed")
        exit_now(1)
    exit_now(0)

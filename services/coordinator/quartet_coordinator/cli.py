"""The `quartet` command. Each subcommand imports what it needs, so that --help is quick."""

import contextlib
import enum
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from quartet.errors import InputError, QuartetError
from quartet_coordinator.terminal import say

app = typer.Typer(
    help="Train language models from feedback.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class Role(enum.StrEnum):
    rollout = enum.auto()
    trainer = enum.auto()
    reward = enum.auto()


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    # A model may write characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    except QuartetError as error:
        say(f"error: {error}", sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes from the last checkpoint.", sys.stderr)
        raise typer.Exit(1) from None


def _keep_torch_out() -> None:
    """transformers imports torch if it can, which costs seconds and is of no use here."""
    import logging

    sys.modules["torch"] = None  # type: ignore[assignment]
    logging.disable(logging.WARNING)
    import transformers

    logging.disable(logging.NOTSET)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A TOML file.", metavar="CONFIG")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Settings such as train.steps=100.", metavar="[KEY=VALUE]..."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check config and data, print the plan, load no model."),
    ] = False,
) -> None:
    """Train a model, or resume the run in its folder."""
    with _reporting():
        from quartet_coordinator.config.load import load_config

        settings = load_config(config, overrides or [])
        _keep_torch_out()
        from quartet_coordinator.train import train

        train(settings, dry_run=dry_run)


@app.command(
    context_settings={
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "allow_interspersed_args": False,
    }
)
def serve(context: typer.Context, role: Role) -> None:
    """Start one service, empty until a run loads it.

    It needs --listen HOST:PORT and the QUARTET_TOKEN variable. `quartet serve ROLE --help` lists a
    role's options.
    """
    from quartet_coordinator.launch.environment import service_command, service_environment

    os.execve(sys.executable, [*service_command(role), *context.args], service_environment())

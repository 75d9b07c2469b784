"""The commands that this package adds to `quartet`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from quartet_coordinator.cli.errors import importing_without_torch, reporting


def openrlhf(
    script: Annotated[Path, typer.Argument(help="It is read, and not run.", metavar="SCRIPT")],
    out: Annotated[Path, typer.Option(help="A new TOML file.", metavar="CONFIG")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own.", metavar="[ARGUMENT]...")
    ] = None,
) -> None:
    """Turn an OpenRLHF launch script into a config, and say what became of each flag."""
    with reporting():
        with importing_without_torch():
            from quartet_openrlhf.scripts.convert import convert_file

        convert_file(script, arguments or [], out)


def get_reward(
    scorer: Annotated[
        str, typer.Argument(help="A reward model, FILE.py[:NAME] or rule:NAME.", metavar="SCORER")
    ],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:5000",
    label: Annotated[str, typer.Option(help="The model's class or head.")] = "",
    raw: Annotated[bool, typer.Option("--raw", help="Do not normalise its scores.")] = False,
    public: Annotated[bool, typer.Option("--public", help="Listen beyond loopback.")] = False,
) -> None:
    """Serve a scorer by OpenRLHF's HTTP protocol."""
    with reporting():
        from quartet_openrlhf.server import check_address, load_scorer, serve

        check_address(listen, public=public)
        asyncio.run(serve(load_scorer(scorer, label, raw=raw), listen))

"""The dry run's check that each reward function can be called on the data."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from quartet.caller.references import is_in_caller
from quartet.errors import InputError
from quartet.rpc.credentials import TOKEN_VARIABLE
from quartet_coordinator.cluster.launchers.process import START_SECONDS
from quartet_coordinator.scoring.in_caller import description_of
from quartet_coordinator.scoring.needs import ScoredData
from quartet_coordinator.settings.schema import Config


def _describe(references: Sequence[str]) -> dict[str, Any]:
    """Imports the files in another process, since they may import torch or never return."""
    with tempfile.NamedTemporaryFile() as out:
        command = [sys.executable, "-P", "-m", "quartet.rewards.describe", out.name, *references]
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        quiet = subprocess.DEVNULL
        try:
            subprocess.run(
                command,
                env=environment,
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                timeout=START_SECONDS,
            )
            return dict(json.load(out))
        except (subprocess.TimeoutExpired, ValueError):
            error = f"importing {', '.join(references)} ended its process, or took too long"
            return {name: {"error": error, "is_imported": False} for name in references}


def check_signatures(config: Config, data: ScoredData) -> Iterator[str]:
    """Raises for a function that cannot be called. Yields a line for each unchecked one."""
    functions = {reward.title: reward.function for reward in config.scorers if reward.function}
    files = [reference for reference in functions.values() if not is_in_caller(reference)]
    descriptions = _describe(files) if files else {}
    for title, reference in functions.items():
        description: Any = descriptions.get(reference) or description_of(reference)
        if "error" not in description:
            data.check(title, description["inputs"], description["columns"])
        elif description["is_imported"] or not (config.services.reward or config.ray.address):
            raise InputError(description["error"])
        else:
            # The reward service's host may have packages that this one lacks.
            yield f"unchecked {title}, since {description['error']}"

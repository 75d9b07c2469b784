"""A program that imports reward functions, and writes their descriptions or errors as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.kernels import use_only_installed_kernels
from quartet.parent_death import signal_on_parent_death
from quartet.rewards.calling import reward_function


def _describe(reference: str) -> object:
    file = FunctionFile.read(reference)
    try:
        function = file.find()
    except InputError as error:
        return {"error": str(error), "is_imported": False}
    try:
        return reward_function(function, file.name).description
    except InputError as error:
        return {"error": f"{file.path}: {error}", "is_imported": True}


if __name__ == "__main__":
    signal_on_parent_death(signal.SIGKILL)
    use_only_installed_kernels()
    out, *references = sys.argv[1:]
    del sys.argv[1:]
    Path(out).write_text(json.dumps({name: _describe(name) for name in references}))
    # The user's threads could otherwise keep the process alive.
    os._exit(0)

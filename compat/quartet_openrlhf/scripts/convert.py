"""`quartet openrlhf`."""

import copy
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from quartet.errors import InputError
from quartet_coordinator.config.load import MODEL_KEYS, make_config, map_texts
from quartet_coordinator.console import say
from quartet_coordinator.storage.outputs import local_output
from quartet_openrlhf.scripts import common, data, offline, reinforcement
from quartet_openrlhf.scripts.flags import REFUSAL, Flags
from quartet_openrlhf.scripts.shell import Command, Script
from quartet_openrlhf.scripts.syntax import read_script

_MOST_COMMANDS = 32
_SHARED = [common.model, common.adapter, common.optimizer, common.schedule, common.run]
_INSTEAD = {
    "batch_inference": "use `quartet generate` and `quartet score`, or for the whole loop the "
    "algorithm rejection-sampling, iterative-dpo or conditional-sft",
    "lora_combiner": "use `quartet export --merged`",
    "interactive_chat": "use `quartet chat`",
}


def _server(flags: Flags) -> None:
    name = flags.path(flags.need("reward.model_name_or_path"), may_be_id=True)
    port, raw = flags.get("port", 5000), not flags.on("reward.normalize_enable")
    address = f"{flags.get('host', '127.0.0.1')}:{port}"
    switches = {"--raw": raw, "--public": "host" in flags}
    words = [name, "--listen", address, *(switch for switch, is_on in switches.items() if is_on)]
    flags.set("the command below", True)
    flags.excuse("data.max_len", "a text may be as long as the model's context")
    flags.notes.append(f"In its place, run: quartet get-reward {shlex.join(words)}")


def translate(command: Command) -> Flags:
    flags, program = Flags(command), command.program
    if program == "serve_rm":
        flags.translate([_server])
    elif program == "train_ppo_ray":
        flags.translate([*_SHARED, data.sets, data.text, *reinforcement.PARTS])
    elif program in offline.PROGRAMS:
        flags.translate([*_SHARED, data.sets, data.text, offline.sizes, offline.PROGRAMS[program]])
    else:
        raise InputError(f"{program} trains nothing; {_INSTEAD.get(program, 'leave it out')}")
    return flags


def _check(settings: dict[str, Any], origin: str) -> list[str]:
    """Returns the files that are missing here. The config may be for another machine."""
    missing = []

    def present(text: str, key: str) -> str:
        if key.endswith(".function") and not Path(text.rpartition(":")[0]).is_file():
            missing.append(text.rpartition(":")[0])
            return f"{__file__}:missing"
        return text

    raw = map_texts(copy.deepcopy(settings), "", present)
    raw.get("run", {}).pop("log_to", None)
    raw["data"].pop("chat_template", None)
    make_config(raw, Path(), origin)
    return missing


def _as_stages(runs: Sequence[Flags]) -> dict[str, Any]:
    """Returns a config with a stage for each run. An earlier run's output becomes `stage:NAME`."""
    stages: dict[str, Any] = {}
    written: dict[str, str] = {}

    def staged(text: str, key: str) -> str:
        return written.get(text, text) if key in MODEL_KEYS else text

    for number, flags in enumerate(runs, 1):
        name = f"{number}-{flags.settings['algorithm'].replace('+', 'p')}"
        stages[name] = map_texts(flags.settings, "", staged)
        if folder := stages[name]["run"].pop("dir", None):
            spellings = folder, os.path.relpath(folder, flags.folder)
            written |= dict.fromkeys(spellings, f"stage:{name}")
    return {"stages": stages}


def _commands(script: Script, path: Path) -> list[Command]:
    commands = script.commands
    if not commands:
        hint = "; it exits first, so it may need its arguments" if script.early_end else ""
        if "\N{NO-BREAK SPACE}" in read_script(path):
            hint += "; replace its no-break spaces"
        raise InputError(f"{path} starts nothing of openrlhf.cli, as far as reading can tell{hint}")
    if len(commands) > _MOST_COMMANDS:
        raise InputError(f"{path} has over {_MOST_COMMANDS} commands of OpenRLHF's")
    return commands


def _require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists; choose another --out")


def convert_file(path: Path, arguments: Sequence[str], out: Path) -> None:
    out = local_output(out, "--out")
    _require_new(out)
    script = Script(path, arguments)
    translated = list(map(translate, _commands(script, path)))
    runs = [flags for flags in translated if flags.program != "serve_rm"]
    if len(runs) > 1 and not all(command.certain for command in script.commands):
        raise InputError(
            f"only running {path} would tell which of its commands run; keep just those"
        )
    notes = [
        f"{flag} is cut off from its command, so bash drops it too." for flag in script.stray_flags
    ]
    notes += [f"{name} is not set, and was taken as empty." for name in script.taken_as_empty]
    refusals = []
    for flags in translated:
        say(flags.program)
        for spelling, outcome, detail in flags.account():
            say(f"  {spelling:<42} {outcome}: {detail}")
            if outcome == REFUSAL:
                refusals.append(f"{spelling}: {detail}")
        notes += flags.notes
    if refusals:
        raise InputError("\n  ".join([f"{path} cannot be taken as it is:", *refusals]))
    for flags in runs:
        missing = _check(flags.settings, f"the config for {flags.program}")
        notes += [f"{file} is not here; put it there, or change the config." for file in missing]
    for note in dict.fromkeys(notes):
        say(f"note: {note}")
    if runs:
        _write(runs, out)
        say(f"Wrote {out}. Next: quartet train {shlex.quote(str(out))} --dry-run")


def _write(runs: Sequence[Flags], out: Path) -> None:
    files = {}
    for number, flags in enumerate(runs, 1):
        if template := flags.settings["data"].get("chat_template"):
            files[file := out.with_suffix(f".{number}.jinja")] = template
            _require_new(file)
            flags.settings["data"]["chat_template"] = file.name
    settings = runs[0].settings if len(runs) == 1 else _as_stages(runs)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        for file, text in (files | {out: tomli_w.dumps(settings)}).items():
            file.write_text(text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error

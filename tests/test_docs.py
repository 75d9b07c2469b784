"""The commands, configs, code and links of every page."""

import ast
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import pytest
import typer

from quartet_coordinator.cli.app import app
from quartet_coordinator.config.load import known_keys, merged, overridden
from quartet_coordinator.config.stages import load_stages
from quartet_coordinator.settings.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
KEYS = set(known_keys(Config))
LEAST = {"run": {"dir": "r"}, "model": {"name": "m"}, "data": {}}
every_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w+)\n(.*?)^ *```", page.read_text(), re.S | re.M)
    return [textwrap.dedent(text) for language, text in found if language in languages]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def check_settings(settings):
    for stage in settings.pop("stages", {"": {}}).values():
        raw = merged(LEAST, merged(settings, stage))
        raw.pop("extends", None)
        Config.model_validate(raw)


@every_page
def test_its_configs_are_valid(page):
    for text in blocks(page, "toml"):
        check_settings(tomllib.loads(text))


def commands(page, program):
    lines = "\n".join(blocks(page, "sh", "console")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if re.search(rf"(^|[ /]){program} ", line)):
        words = shlex.split(line, comments=True)
        starts = [at for at, word in enumerate(words) if Path(word).name == program]
        if starts and words[0] not in ("helm", "docker"):
            yield [word for word in words[starts[0] + 1 :] if word != "&"]


@every_page
def test_its_commands_are_understood(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    known = typer.main.get_command(app).commands
    for name, *words in commands(page, "quartet"):
        given = known[name].make_context(name, words).params
        overrides = list(given.get("overrides") or ())
        if str(given.get("config")).startswith("examples/"):
            load_stages(Path(given["config"]), overrides)
        else:
            check_settings(overridden({"rewards": [{"rule": "exact"}]}, overrides))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for target in re.findall(r"(?:^|`)make ([a-z][\w-]*)", page.read_text(), re.M):
        assert target in targets
    for name in re.findall(r"`quartet ([a-z][\w-]*)", prose(page)):
        assert name in known


@every_page
def test_its_code_parses_and_its_imports_exist(page):
    for text in blocks(page, "python"):
        tree = ast.parse(text)
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                exec(ast.unparse(node), {})
        if page.name == "CONTRIBUTING.md":
            exec(text, {})


@every_page
def test_its_links_paths_and_settings_exist(page):
    text = prose(page)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]
    for path in re.findall(r"\b(?:examples|deploy|tests|protos)/[\w/*+.-]*[\w*]", page.read_text()):
        assert path.startswith(("examples/data", "deploy/.env")) or any(ROOT.glob(path)), path
    sections = "|".join(Config.model_fields)
    # verl has tables of the same names, and a test of its own checks this one.
    text = text.partition("| verl | In Quartet")[0]
    for key in re.findall(rf"`((?:{sections})\.[a-z_.]+)[` ]", text):
        assert key in KEYS or re.search(r"\.(json|jsonl|toml|py|log|proto)$", key), key

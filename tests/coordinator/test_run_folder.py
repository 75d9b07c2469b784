"""What a command refuses to write, and who can read what it does write."""

import contextlib
import os
import stat
import string
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import quartet
from quartet.errors import InputError
from quartet.url_secrets import hide_secrets
from quartet_coordinator.cli.app import app
from quartet_coordinator.cli.report import report
from quartet_coordinator.config.load import load_config
from quartet_coordinator.storage.code import code_digests
from quartet_coordinator.storage.folder import RunFolder, differences
from quartet_coordinator.storage.permissions import privacy_mask
from quartet_coordinator.storage.provenance import code_changes, record
from quartet_coordinator.storage.sources import is_run
from tests.released.relocation import PROJECT


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://b/r", "https://host/run", "file:///run"])
def test_a_url_is_no_run_folder(configure, url):
    config = configure(f"run.dir={url}")
    with pytest.raises(InputError, match=r"run\.dir is a URL"):
        RunFolder(Path(config.run.dir)).check(config)


@pytest.mark.parametrize(
    "command",
    [
        "generate model rows.jsonl --out",
        "score rule:exact rows.jsonl --out",
        "eval model --suite gsm8k --data rows.jsonl --out",
        "export run --out",
        "report run --out",
        "init",
        "certs",
    ],
)
def test_a_url_is_no_output(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    # This process has torch already, and needs to keep it.
    monkeypatch.setattr(
        "quartet_coordinator.cli.app.importing_without_torch", contextlib.nullcontext
    )
    result = CliRunner().invoke(app, [*command.split(), "s3://bucket/out"])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "is a URL (s3://...)" in result.output


def test_a_report_replaces_only_a_report(tmp_path):
    (notes := tmp_path / "notes.html").write_text("<title>Notes</title>")
    with pytest.raises(InputError, match="is not a report"):
        report([PROJECT / "runs/run"], notes, follow=False)
    assert notes.read_text() == "<title>Notes</title>"
    for _ in range(2):
        report([PROJECT / "runs/run"], tmp_path / "report.html", follow=False)


def test_a_project_with_a_config_and_logs_is_not_taken_for_a_run(tmp_path, configure):
    (tmp_path / "config.toml").write_text("mine = true")
    (tmp_path / "logs").mkdir()
    with pytest.raises(InputError, match="not a run's"):
        RunFolder(tmp_path).check(configure())


def test_a_key_in_a_url_is_not_kept_and_is_asked_for_again(tmp_path, configure):
    url = "https://host/score?api-version=2024-10-21&code=hunter2"
    config = configure(
        f"rewards=[{{url='{url}'}}]", f"frozen=[{{name='j', model='m', url='{url}'}}]"
    )
    RunFolder(tmp_path).begin(config)
    stored = load_config(tmp_path / "config.toml")
    hidden = "https://host/score?api-version=2024-10-21&code=REDACTED"
    assert (stored.rewards[0].url, stored.frozen[0].url) == (hidden, hidden)
    assert stat.S_IMODE((tmp_path / "config.toml").stat().st_mode) == 0o600
    with pytest.raises(InputError, match="give the url again"):
        RunFolder(tmp_path).check(stored)


KEYS = st.text(string.ascii_lowercase + string.digits + "%-_.=+/", min_size=20, max_size=60)


@given(KEYS, st.sampled_from(["?k=", "?a=1&k=", "?k"]), st.sampled_from(["", "&b=2", ": refused"]))
def test_a_long_value_of_any_name_is_hidden_in_a_message(key, before, after):
    key = key.replace("=", "") + "0" * 20 if before == "?k" else key
    message = hide_secrets(f"cannot reach https://host:8443/score{before}{key}{after}")
    assert message.startswith("cannot reach https://host:8443/score?")
    assert key not in message


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "withheld"),
    [(0o755, 0o644, 0), (0o755, 0o640, 0o007), (0o755, 0o600, 0o077), (0o700, 0o644, 0o077)],
)
def test_those_who_cannot_read_the_data_cannot_read_its_quotes(
    tmp_path, folder_mode, file_mode, withheld
):
    (tmp_path / "data").mkdir()
    (rows := tmp_path / "data/rows.jsonl").touch()
    rows.chmod(file_mode)
    rows.parent.chmod(folder_mode)
    assert privacy_mask([rows], tmp_path / "runs/new") == withheld
    if os.geteuid() == 0 and file_mode == 0o640:
        os.chown(rows, -1, os.getegid() + 1)
        assert privacy_mask([rows], tmp_path / "runs/new") == 0o077


@pytest.mark.parametrize(
    "setting",
    [
        "rewards=[{function='%s'}]",
        "eval={rewards=[{function='%s'}]}",
        "environment.function=%s",
        "data.environment=%s",
        "train.loss=%s",
        "train.estimator=%s",
    ],
)
def test_an_edit_to_any_function_or_its_import_is_refused(tmp_path, configure, setting):
    (tmp_path / "own.py").write_text("from helper import function")
    (helper := tmp_path / "helper.py").write_text("function = min")
    config = configure(setting % f"{tmp_path}/own.py:function", "data.held_out=1")
    folder = RunFolder(tmp_path)

    def start(step, accept=False):
        changed = code_changes(folder, step, code := code_digests(config), accept=accept)
        record(folder, step, {"code": code})
        return changed

    assert start(0) == []
    (tmp_path / "unrelated.py").write_text("")
    assert start(4) == []
    helper.write_text("function = max")
    with pytest.raises(InputError, match=f"^{helper} has changed"):
        start(8)
    assert start(8, accept=True) == [str(helper)]
    assert start(8) == []
    # No checkpoint has the edit yet, so it can be taken back.
    helper.write_text("function = min")
    assert start(8) == [str(helper)]

    folder.provenance.write_text("[{")
    with pytest.raises(InputError, match="is damaged"):
        start(8)


def test_none_from_python_does_not_become_the_text_null(tmp_path):
    with pytest.raises(InputError, match="cannot be None"):
        quartet.train("run.toml", tmp_path, {"data.system_prompt": None})


def test_a_further_reward_is_named_as_the_change(configure):
    rule = "{rule='exact'}"
    one, two = (configure(f"rewards=[{tables}]") for tables in (rule, f"{rule}, {{rule='math'}}"))
    changes = differences(one.model_dump(), two.model_dump())
    assert list(changes) == ["the number of tables in rewards was 1, and is now 2"]


@pytest.mark.parametrize("step", ["", "@2"])
def test_a_folder_of_stages_is_no_model_and_its_stages_are_named(tmp_path, step):
    for stage in ("sft", "rl"):
        (tmp_path / stage).mkdir()
        (tmp_path / stage / "provenance.json").write_text("[]")
    with pytest.raises(InputError, match=r"name one of them: .*/rl, .*/sft"):
        is_run(f"{tmp_path}{step}")
    assert is_run(f"{tmp_path}/sft{step}")

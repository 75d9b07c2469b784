"""MLflow as a tracker: on its local store, and on a real server."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_coordinator.monitoring.mlflow_tracker import MLflow, mlflow_name
from quartet_coordinator.storage.folder import RunFolder
from tests.support.runs import free_port, wait_until

SERVER = Path(__file__).parents[2] / ".venv-mlflow/bin/mlflow"
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """The tracker sets variables, which other tests should not inherit."""
    before = dict(os.environ)
    for name in (name for name in before if name.startswith("MLFLOW_")):
        del os.environ[name]
    os.environ.update(OFFLINE)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def only_run(uri, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def history(name):
        return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))

    return run, history


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("a@+é ./:\n", max_size=6) | st.text(min_size=245), min_size=2, unique=True))
def test_mlflow_takes_every_name_and_no_two_become_one(names):
    from mlflow.utils.validation import _validate_metric

    for name in names:
        _validate_metric(mlflow_name(name), 1.0, 0, 0)
    assert len(set(map(mlflow_name, names))) == len(names)


def test_a_resume_sends_what_is_missing_to_the_same_run_and_no_secret(tmp_path, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "resumed")
    folder = RunFolder(tmp_path / "my run")
    rows = [{"step": step, "eval/pass@4": step / 8, "kl": None} for step in range(25)]
    secrets = {
        "rewards": [{"url": "https://me:s3cret@localhost/score?api_key=s3cret"}],
        "frozen": [{"extra_body": {"key": "s3cret"}}],
    }
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        first = MLflow(folder, {"train": {"steps": 2}, **secrets})
        stack.callback(first.close)
        first.add(rows[0])
        first.add(rows[1])
        raise KeyboardInterrupt
    assert only_run(store, "resumed")[0].info.status == "KILLED"

    with contextlib.closing(MLflow(folder, {"train": {"steps": 24}, **secrets})) as second:
        second.rewind(rows[:-1])
        second.add(rows[-1])
    run, history = only_run(store, "resumed")
    assert history("eval/pass_at_4") == [(step, step / 8) for step in range(25)]
    assert (run.info.run_name, run.info.status) == ("my run", "FINISHED")
    assert (run.data.params["train.steps"], run.data.tags["train.steps"]) == ("2", "24")
    assert "rewards.0.url" in run.data.params and "s3cret" not in repr(run)


@pytest.mark.slow
def test_without_a_uri_it_logs_to_the_current_folder_by_experiment_id(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", MlflowClient(uri).create_experiment("by id"))
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(MLflow(RunFolder(tmp_path / "run"), {})) as tracker:
        tracker.add({"step": 1, "reward": 0.5})
    assert only_run(uri, "by id")[1]("reward") == [(1, 0.5)]


def test_a_silent_server_holds_up_no_step(tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://me:s3cret@127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        tracker = MLflow(RunFolder(tmp_path), {})
        with server.accept()[0]:
            tracker.add({"step": 1, "reward": 0.5})
            # The request has not failed yet, so neither call has waited for it.
            assert not capsys.readouterr().out
    tracker.close()
    shown = capsys.readouterr().out
    assert shown.count("Cannot log to MLflow") == 1 and "lacks some of the steps" in shown
    assert "s3cret" not in shown


def test_a_run_logs_to_the_local_store_with_telemetry_off(run, store):
    # MLflow reads the variable as it is imported, so this checks before the import goes on.
    (run.home / "sitecustomize.py").write_text(
        "import os, pathlib, sys\n"
        "def check(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'mlflow':\n"
        "        pathlib.Path('telemetry').write_text(os.environ['MLFLOW_DISABLE_TELEMETRY'])\n"
        "sys.addaudithook(check)\n"
    )
    del run.environment["MLFLOW_DISABLE_TELEMETRY"]
    run.environment |= {"MLFLOW_TRACKING_URI": store, "MLFLOW_EXPERIMENT_NAME": "local"}
    run.environment |= {"PYTHONPATH": str(run.home), "DO_NOT_TRACK": "1"}
    run.train("run.log_to=['mlflow']", "train.steps=2")
    assert (run.home / "telemetry").read_text() == "true"
    assert "mlflow" not in (run.stdout + run.stderr).lower()
    logged, history = only_run(store, "local")
    assert history("entropy") == [(row["step"], row["entropy"]) for row in run.metrics]
    assert logged.data.params["rollout.samples_per_prompt"] == "8"
    assert "abacus" not in repr(logged)


@contextlib.contextmanager
def serving(folder, port):
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = psutil.Popen(
        [SERVER, "server", *options], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    )

    def listens():
        assert server.poll() is None
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    try:
        wait_until(listens, pause=0.2)
        yield
    finally:
        processes = [server, *server.children(recursive=True)]
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=10)


@pytest.mark.slow
def test_a_server_that_was_down_gets_every_step_once(run, tmp_path):
    if not SERVER.exists():
        pytest.skip("needs .venv-mlflow")
    port, logged = free_port(), ["run.log_to=['mlflow']", "data.held_out=2"]
    uri = f"http://127.0.0.1:{port}"
    run.environment |= {"MLFLOW_TRACKING_URI": uri, "MLFLOW_EXPERIMENT_NAME": "team/served"}
    with serving(tmp_path, port):
        run.train(*logged, "train.steps=2")
    run.train(*logged, "train.steps=4")
    assert run.stdout.count("Cannot log to MLflow") == 1 and run.metrics[-1]["step"] == 4
    with serving(tmp_path, port):
        run.train(*logged, "train.steps=6")
        found, history = only_run(uri, "team/served")
        for name in ("entropy", "eval/reward"):
            assert history(name) == [(row["step"], row[name]) for row in run.metrics if name in row]
    assert found.info.status == "FINISHED"

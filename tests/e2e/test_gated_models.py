"""Gated and private models, from a stand-in for the hub."""

import os

import pytest

from tests.support.hub import GATED, HUB_TOKEN, PRIVATE, closed_hub
from tests.support.own_code import CODE_FILES, save_own_model
from tests.support.runs import Run


@pytest.fixture(scope="module")
def endpoint(tiny):
    with closed_hub(tiny()) as address:
        yield address


def on_a_new_host(folder, endpoint, model=GATED, services=None, **variables):
    run = Run(folder, model, services)
    run.environment = {k: v for k, v in run.environment.items() if not k.startswith("HF_")}
    run.environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "hf"), **variables}
    run.environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    return run


def assert_holds_no_token(run):
    files = [path for path in run.dir.rglob("*") if path.is_file()]
    assert len(files) > 10
    assert not [path for path in files if HUB_TOKEN.encode() in path.read_bytes()]
    assert HUB_TOKEN not in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("model", "token", "advice"),
    [
        (GATED, "", "set HF_TOKEN or run `hf auth login`"),
        (GATED, "hf_other", "ask for access"),
        pytest.param(PRIVATE, "", "set HF_TOKEN or run `hf auth login`", marks=pytest.mark.slow),
        pytest.param(PRIVATE, "hf_other", "ask for access", marks=pytest.mark.slow),
    ],
)
def test_the_dry_run_says_what_access_is_missing(tmp_path, endpoint, model, token, advice):
    run = on_a_new_host(tmp_path, endpoint, model, HF_TOKEN=token).train("--dry-run", status=2)
    assert f"{model}: it is gated or private" in run.stderr
    assert advice in run.stderr
    assert "hf_other" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("way", ["variable", "login"])
def test_the_token_reaches_the_runs_services_and_not_its_folder(tmp_path, endpoint, way):
    run = on_a_new_host(tmp_path, endpoint)
    if way == "variable":
        run.environment["HF_TOKEN"] = HUB_TOKEN
    else:
        # This is the file that `hf auth login` writes.
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf/token").write_text(HUB_TOKEN)
    # Only a service downloads the weights.
    assert len(run.train("train.steps=1").metrics) == 1
    assert_holds_no_token(run)


@pytest.mark.slow
async def test_a_service_needs_a_token_of_its_own(tmp_path, endpoint, services):
    host = {"HF_ENDPOINT": endpoint, "HF_HOME": os.fspath(tmp_path / "other"), "HF_TOKEN": ""}
    trainer = await services.address("trainer", **host)
    run = on_a_new_host(tmp_path, endpoint, services={"trainer": trainer}, HF_TOKEN=HUB_TOKEN)
    rows = "data={train='prompts.jsonl', response_key='prompt'}"
    run.train("algorithm=sft", "rewards=[]", rows, status=2)
    services.discard(trainer)
    assert "trainer" in run.stderr
    assert "This host has no token" in run.stderr


@pytest.mark.slow
def test_a_gated_models_own_code_is_fetched_and_exported(tmp_path):
    with closed_hub(save_own_model(tmp_path / "own", tmp_path / "marks")) as address:
        run = on_a_new_host(tmp_path / "run", address, HF_TOKEN=HUB_TOKEN)
        run.train("model.trust_remote_code=true", "train.steps=1", "model.lora_rank=2")
    assert run.gap < 1e-3
    assert {path.name for path in run.dir.glob("model/*.py")} == CODE_FILES
    assert_holds_no_token(run)

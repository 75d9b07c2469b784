import re
import shutil

import pytest

from tests.support.models import make_tokenizer
from tests.support.runs import Run, free_port, quartet


def doctor(run, *overrides, status=1, **variables):
    environment = run.environment | variables
    return quartet("doctor", run.config, *overrides, status=status, env=environment, cwd=run.home)


def test_a_sound_setup_passes(run):
    shown = doctor(run, status=0)
    for check in ("reachability", "credentials", "protocol", "tokenizer"):
        assert len(re.findall(rf"^ok +\w+ at \S+, {check}", shown, re.M)) == 3


def test_each_fault_is_named_with_its_remedy(run, addresses, tmp_path):
    assert "give both the same QUARTET_CERTS or QUARTET_TOKEN" in doctor(run, QUARTET_TOKEN="other")
    assert "needs TLS: run `quartet certs" in doctor(run, "services.trainer=elsewhere.invalid:1")
    (tmp_path / "mine.py").write_text("def score(prompt, response, label): return 1")
    shown = doctor(
        run,
        f"services.rollout=['127.0.0.1:{free_port()}', '{addresses['trainer']}']",
        f"rewards=[{{function='mine.py:score'}}, {{url='http://127.0.0.1:{free_port()}/'}}]",
        "run.dir=/dev/shm/elsewhere",
    )
    for remedy in (
        "refuses connections; is it running",
        "is a trainer service; correct services.rollout",
        "start the service with --function mine.py:score",
        "outside the trainer's --root",
        "does not answer; is it running",
        "5 of the checks failed",
    ):
        assert remedy in shown


@pytest.mark.slow
async def test_a_host_with_another_revision_of_the_tokenizer_is_found(services, tiny, tmp_path):
    def cache(name, tokenizer):
        repository = tmp_path / name / "models--org--model"
        tokenizer.save_pretrained(shutil.copytree(tiny(), repository / "snapshots" / ("0" * 40)))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
        return {"HF_HUB_CACHE": str(tmp_path / name), "HF_HUB_OFFLINE": "1"}

    grown = make_tokenizer()
    grown.add_tokens(["new"])
    theirs = cache("theirs", grown)
    run = Run(
        tmp_path / "work", "org/model", {"reward": [await services.address("reward", **theirs)]}
    )
    rule = "rewards=[{rule='exact'}]"
    assert "has another vocabulary" in doctor(run, rule, **cache("ours", make_tokenizer()))
    assert "tokenizer: the same as here" in doctor(run, rule, status=0, **theirs)


def test_a_torch_that_cannot_use_the_gpus_is_found(run, nvml):
    environment = {"CUDA_VISIBLE_DEVICES": "2", **nvml}
    assert "torch cannot use Card (80 GiB)" in doctor(run, **environment)


@pytest.mark.parametrize(
    "kind",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_the_self_test_trains(monkeypatch, kind):
    if kind == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert re.search("ok +self-test: .*ZeRO-3", quartet("doctor", "--self-test"))

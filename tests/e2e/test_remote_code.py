"""A model's own code runs only where both the run and the service have opted in."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import quartet as library
from quartet.client.upload import upload_model
from quartet.errors import InputError
from quartet.model_files import fingerprint
from quartet.remote_code import trust_code
from quartet.rpc.peer import ServiceError
from quartet.v1 import model_store_pb2, reward_pb2
from quartet.v1.model_store_pb2_grpc import ModelStoreServiceStub
from quartet.v1.reward_pb2_grpc import ReferenceServiceStub, ScorerRegistryServiceStub
from tests.support.own_code import CODE_FILES, importers, save_own_model
from tests.support.runs import Run, quartet, read_lines, write_lines
from tests.support.services import refused

OPTION, SETTING = "--trust-remote-code", "model.trust_remote_code=true"
TRUSTING = {"trust_remote_code": True}
PAIRS = [{"prompt": "the cat", "chosen": " sat", "rejected": f" sang {n}"} for n in range(4)]
# This has its own process, since importing the code changes transformers' tables for good.
PLAIN = """
import json, sys, torch, transformers
folder, task, text = sys.argv[1:]
model = getattr(transformers, "AutoModelFor" + task).from_pretrained(folder, trust_remote_code=True)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
ids = torch.tensor([tokenizer.encode(text)])
value = model(ids, labels=ids).loss if task == "CausalLM" else model(ids).logits[0, 0]
print(json.dumps([type(model).__name__, type(tokenizer).__name__, value.item()]))
"""
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def modules(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.getbasetemp() / "modules"))


@pytest.fixture
def marks(tmp_path):
    return tmp_path / "marks"


@pytest.fixture
def model(tmp_path, marks):
    return save_own_model(tmp_path / "own", marks)


def plain(folder, task, text):
    assert {path.name for path in folder.glob("*.py")} == CODE_FILES
    return json.loads(subprocess.check_output([sys.executable, "-c", PLAIN, folder, task, text]))


async def load_reference(peer, name, **spec):
    request = reward_pb2.LoadReferenceRequest(model={"name": name, **spec})
    await ReferenceServiceStub(peer.channel).LoadReference(request, metadata=peer.metadata)


def test_the_dry_run_runs_no_code_until_its_advice_is_followed(tmp_path, model, marks):
    run = Run(tmp_path / "run", model).train("--dry-run", status=2)
    assert not importers(marks)
    (advice,) = re.findall(r"add the setting (\S+)", run.stderr)
    assert "first prompt" in run.train("--dry-run", advice).stdout.lower()
    assert importers(marks)


async def test_a_request_alone_makes_no_service_run_code(services, model, marks, tiny):
    async with services.trainer() as trainer, services.rollout() as rollout:
        for caller in (trainer, rollout):
            with refused("INVALID_ARGUMENT", OPTION):
                await caller.load(model, spec=TRUSTING)
        with refused("INVALID_ARGUMENT", OPTION):
            await trainer.load(tiny())
            trainer.request.model.MergeFrom(type(trainer.request.model)(name=model, **TRUSTING))
            await trainer.export(marks.parent / "export")
        # A model with no code of its own needs no option.
        await rollout.load(tiny(), spec=TRUSTING)
    async with services.peer("reward") as peer:
        with refused("INVALID_ARGUMENT", OPTION):
            await load_reference(peer, model, **TRUSTING)
        with refused("INVALID_ARGUMENT", OPTION):
            request = reward_pb2.LoadScorerRequest(model={"model": {"name": model, **TRUSTING}})
            stub = ScorerRegistryServiceStub(peer.channel)
            await stub.LoadScorer(request, metadata=peer.metadata)
        with pytest.raises(ServiceError, match=OPTION):
            await peer.examine(tokenizer=model, **TRUSTING)
        with refused("INVALID_ARGUMENT", OPTION):
            piece = model_store_pb2.UploadModelRequest(
                fingerprint="ab" * 32, size=1, name="modeling.py", data=b"#", with_code=True
            )
            await ModelStoreServiceStub(peer.channel).UploadModel([piece], metadata=peer.metadata)
        trust_code(True)
        with pytest.raises(InputError, match=OPTION):
            await upload_model(peer, Path(model), fingerprint(Path(model)))
        trust_code(False)
    assert not importers(marks)


async def test_a_trusting_service_takes_and_runs_code_only_for_a_run_that_opts_in(
    services, tmp_path, model, marks, monkeypatch
):
    # The service has another working folder, so a relative path finds nothing there.
    async with services.peer("reward", OPTION, XDG_CACHE_HOME=str(tmp_path / "cache")) as peer:
        monkeypatch.chdir(tmp_path)
        folder, copies = Path("own"), []
        for trusted in (False, True):
            trust_code(trusted)
            copies.append(Path(await upload_model(peer, folder, fingerprint(folder))))
        trust_code(False)
        assert [{path.name for path in c.glob("*.py")} for c in copies] == [set(), CODE_FILES]
        with refused("INVALID_ARGUMENT", SETTING):
            await load_reference(peer, str(copies[1]))
        assert not importers(marks)
        await load_reference(peer, str(copies[1]), **TRUSTING)
        assert importers(marks) == {services.process(peer.address).pid}
        # By now transformers knows the model's type, and would not ask again.
        with refused("INVALID_ARGUMENT", SETTING):
            await load_reference(peer, model)
        with pytest.raises(ServiceError, match=SETTING):
            await peer.examine(tokenizer=model)
    services.discard(peer.address)


@slow
def test_a_config_that_imports_model_classes_works_by_the_advice(tmp_path, model):
    with Path(model, "configuration_own.py").open("a") as file:
        file.write("from transformers.modeling_utils import PreTrainedModel\n")
    run = Run(tmp_path / "run", model).train("--dry-run", SETTING, status=2)
    run.environment |= dict(re.findall(r"environment variable (\w+)=(\w+)", run.stderr))
    assert len(run.train(SETTING, "train.steps=1").metrics) == 1


@slow
def test_stages_must_agree_on_the_opt_in(tmp_path, tiny):
    run = Run(tmp_path, tiny())
    run.config.write_text(f"{run.config.read_text()}\n[stages.a]\n{SETTING}\n[stages.b]\n")
    assert "holds for all stages" in run.train("--dry-run", status=2).stderr


@slow
def test_a_run_trains_resumes_and_exports_with_the_code(tmp_path, model, marks):
    run, settings = Run(tmp_path / "run", model), [SETTING, "train.kl_coef=0.1", "train.ranks=2"]
    run.train(*settings, "train.steps=1")
    # These are the coordinator, two ranks, the replica and the reference.
    assert len(importers(marks)) == 5
    assert "trust_remote_code" in run.train(*settings[1:], status=2).stderr
    layers = Path(model, "layers_own.py")
    layers.write_text((source := layers.read_text()).replace("relu", "tanh"))
    assert "changed" in run.train(*settings, status=2).stderr
    layers.write_text(source)
    assert len(run.train(*settings, "train.steps=2").metrics) == 2
    assert run.gap < 1e-3
    quartet("export", run.dir, f"--out={tmp_path / 'again'}")
    shutil.rmtree(model)
    found = [
        plain(folder, "CausalLM", "the cat") for folder in (run.dir / "model", tmp_path / "again")
    ]
    assert found[0] == found[1]
    assert found[0][:2] == ["OwnForCausalLM", "OwnTokenizer"]


@slow
@pytest.mark.parametrize("more", [[], ["model.lora_rank=2", "train.zero_stage=3"]])
def test_the_loss_is_that_of_the_models_own_code(tmp_path, model, more):
    run = Run(tmp_path / "run", model, rows=[{"text": "the cat sat"}])
    run.train(SETTING, "algorithm=sft", "rewards=[]", "train.steps=1", *more)
    *_, loss = plain(Path(model), "CausalLM", "the cat sat</s>")
    assert run.metrics[0]["loss"] == pytest.approx(loss, rel=1e-4)


@slow
def test_a_reward_model_with_code_is_trained_and_scores(tmp_path, model):
    run = Run(tmp_path / "run", model, rows=PAIRS)
    run.train(SETTING, "algorithm=reward-model", "rewards=[]", "train.steps=1")
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "the cat", "response": " sat"}])
    command = ["score", run.dir / "model", "rows.jsonl", "--out=scored.jsonl"]
    assert SETTING in quartet(*command, cwd=tmp_path, status=2)
    quartet(*command, SETTING, cwd=tmp_path)
    *_, score = plain(run.dir / "model", "SequenceClassification", "the cat sat")
    assert read_lines(tmp_path / "scored.jsonl")[0]["score"] == pytest.approx(score, abs=1e-4)
    command = ["eval", model, "--suite=reward", f"--reward={run.dir / 'model'}", "--out=eval.json"]
    command += ["--data=rows.jsonl", "--max-new-tokens=4"]
    assert SETTING in quartet(*command, cwd=tmp_path, status=2)
    quartet(*command, SETTING, cwd=tmp_path)


@slow
async def test_a_service_of_someone_else_refuses_until_its_advice_is_followed(
    services, tmp_path, model, marks
):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "the cat"}])
    run = Run(tmp_path / "run", model)

    def generate(address, status):
        arguments = [model, "rows.jsonl", "--out=out.jsonl", f"services.rollout=['{address}']"]
        return quartet(
            "generate", *arguments, SETTING, status=status, cwd=tmp_path, env=run.environment
        )

    address = await services.address("rollout")
    (advice,) = re.findall(r"add (\S+) to its", generate(address, 2))
    assert services.process(address).pid not in importers(marks)
    generate(address := await services.address("rollout", advice), 0)
    assert services.process(address).pid in importers(marks)
    services.discard(address)


@slow
def test_chat_and_a_session_take_the_opt_in(tmp_path, marks, monkeypatch):
    model = save_own_model(tmp_path / "own", marks, chat=True)
    monkeypatch.chdir(tmp_path)
    assert SETTING in quartet("chat", model, input="hi\n", status=2)
    with pytest.raises(InputError, match=SETTING), library.connect(model):
        pass
    assert not importers(marks)
    quartet("chat", model, "--max-new-tokens=4", SETTING, input="hi\n")
    with library.connect(model, settings={"model.trust_remote_code": True}) as session:
        ((sample,),) = session.sample(["the cat"], max_new_tokens=4)
        (logprobs,) = session.logprobs([sample])
        assert logprobs == pytest.approx(sample.logprobs, abs=1e-3)
        session.export("out")
    assert {path.name for path in Path("out").glob("*.py")} == CODE_FILES

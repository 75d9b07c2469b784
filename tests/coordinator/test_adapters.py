"""What a dry run and a plan make of adapters."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from quartet.errors import InputError
from quartet.pretrained import adapter_of, load_tokenizer
from quartet_coordinator.cluster.adapter_folder import with_base
from quartet_coordinator.config.load import load_config
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.sizing.hardware import GPUS
from quartet_coordinator.sizing.roles import training_roles
from quartet_coordinator.sizing.workload import StepShape, Workload
from tests.support import oracle
from tests.support.adapters import logprobs, save_peft_adapter
from tests.support.hub import FIRST, MODEL_ID, publish
from tests.support.models import make_tokenizer
from tests.support.runs import Run

PAIRS = oracle.random_pairs()
PAGE = Path(__file__).parents[2] / "docs/lora.md"


@pytest.fixture
def dry_run(tmp_path):
    def dry_run(model, *overrides):
        return Preflight.make(load_config(Run(tmp_path / "run", str(model)).config, overrides))

    return dry_run


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("adapter")
    save_peft_adapter(folder, tiny(), modules_to_save=["norm"], lora_dropout=0.1)
    return folder


def edited(adapter, folder, **changes):
    path = shutil.copytree(adapter, folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_the_run_says_what_it_goes_on_from_and_is_its_own_reference(dry_run, adapter, tiny):
    same = ["model.lora_rank=4", "model.lora_alpha=12", "model.lora_targets=['v_proj','q_proj']"]
    for settings in ([], ["model.save=adapter", "model.lora_tokens=['a']"], same):
        plan = dry_run(adapter, "train.kl_coef=0.1", *settings)
        lines = "\n".join(plan.describe(plan.starting_point()))
        assert f"rank 4, alpha 12 on {tiny()}; its dropout of 0.1 gives way" in lines
        assert "reference" not in training_roles(plan.config)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.lora_rank=8", "model.lora_rank is 8, but .* has 4"),
        ("model.lora_alpha=3", "model.lora_alpha is 3.0, but .* has 12"),
        ("model.lora_rslora=true", "model.lora_rslora is True, but .* has False"),
        ("model.lora_targets=['q_proj']", r"has \['q_proj', 'v_proj'\]"),
        ("model.lora_whole_modules=['lm_head']", r"has \['norm'\]"),
        ("model.lora_dropout=0.1", "model.lora_dropout does not apply to grpo: the trainer must"),
        ("rewards=[{model='ADAPTER'}]", "cannot be a reward model: its task_type is CAUSAL_LM"),
    ],
)
def test_a_setting_that_conflicts_is_refused(dry_run, adapter, setting, message):
    with pytest.raises(InputError, match=message):
        dry_run(adapter, setting.replace("ADAPTER", str(adapter)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "uses PROMPT_TUNING, .* cannot merge"),
        ({"alora_invocation_tokens": [1]}, "uses aLoRA"),
        ({"base_model_name_or_path": "/no/such/model"}, "set base_model_name_or_path .* /no/such"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"r": "many"}, "adapter_config.json: r: "),
        ({"task_type": "SEQ_CLS"}, "is a classifier's adapter"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(dry_run, adapter, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        dry_run(edited(adapter, tmp_path / "edited", **changes))


def test_an_adapter_of_an_adapter_is_refused(dry_run, adapter, tmp_path):
    folder = tmp_path / "edited"
    with pytest.raises(InputError, match="is an adapter too"):
        dry_run(edited(adapter, folder, base_model_name_or_path=str(folder)))


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        (peft.LoraConfig, {"use_dora": True}, "DoRA"),
        (peft.LoraConfig, {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        (peft.LoraConfig, {"init_lora_weights": "olora"}, "init_lora_weights = 'olora'"),
        (peft.LoraConfig, {"bias": "all"}, "bias = 'all'"),
        (peft.IA3Config, {"target_modules": ["fc2"], "feedforward_modules": ["fc2"]}, "IA3"),
        (peft.LoHaConfig, {"target_modules": ["q_proj"]}, "LOHA"),
    ],
)
def test_another_kind_is_named_and_the_advice_works(dry_run, tiny, tmp_path, kind, settings, name):
    base, folder, merged = tiny("phi"), str(tmp_path / "theirs"), str(tmp_path / "merged")
    model = save_peft_adapter(folder, base, kind=kind, **settings)
    with pytest.raises(InputError, match=f"uses {name}, .* as docs/lora.md shows"):
        dry_run(folder)
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], page := {})
    page["merge"](folder, base, merged)
    dry_run(merged)
    expected = logprobs(model, PAIRS)
    np.testing.assert_allclose(logprobs(oracle.load(merged), PAIRS), expected, atol=1e-3)


@pytest.mark.slow
def test_a_pickle_is_not_loaded_and_the_advice_works(dry_run, adapter, tmp_path):
    folder = edited(adapter, tmp_path / "their adapter")
    tensors = load_file(adapter / "adapter_model.safetensors")
    torch.save(tensors, folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match="is a pickle") as caught:
        dry_run(folder)
    subprocess.run(str(caught.value).partition("Convert it: ")[2], shell=True, check=True)
    dry_run(folder)
    oracle.assert_same_tensors(load_file(folder / "adapter_model.safetensors"), tensors, 0)


def test_the_adapters_own_template_and_tokenizer_come_first(adapter, tmp_path, tiny):
    assert load_tokenizer(str(adapter)).get_vocab() == make_tokenizer().get_vocab()
    folder = edited(adapter, tmp_path / "edited")
    (folder / "chat_template.jinja").write_text("theirs")
    assert load_tokenizer(str(folder)).chat_template == "theirs"
    (tokenizer := make_tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    assert "<new>" in load_tokenizer(str(folder)).get_vocab()


def test_an_adapter_and_its_base_on_the_hub(dry_run, adapter, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("quartet.pretrained._commits", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    publish(tmp_path, FIRST, tiny())
    repository, commit = tmp_path / "models--org--adapter", "a" * 40
    edited(adapter, repository / "snapshots" / commit, base_model_name_or_path=MODEL_ID)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert dry_run("org/adapter").starting_point().models == {
        "org/adapter": commit,
        MODEL_ID: FIRST,
    }
    sent = with_base(
        adapter_of("org/adapter"), f"{MODEL_ID}@{FIRST}", is_folder=False, shared=tmp_path
    )
    assert not any(file.is_symlink() for file in sent.iterdir())
    assert adapter_of(str(sent)).base == f"{MODEL_ID}@{FIRST}"
    assert adapter_of(str(sent)).shapes == adapter_of(str(adapter)).shapes


def workload_of(tmp_path, model, *overrides):
    config = load_config(
        Run(tmp_path / "run", str(model)).config, ["rollout.engine=auto", *overrides]
    )
    return Workload.of(config, StepShape.of(config, 8, 8))


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize(
    ("settings", "theirs", "obstacle"),
    [
        ("lora_rslora=true", {"use_rslora": True}, ""),
        ("lora_whole_modules=['lm_head']", {"modules_to_save": ["lm_head"]}, "whole weights"),
        ("lora_targets=['all-linear','experts']", {"target_parameters": EXPERTS}, "experts"),
        (
            "lora_targets=['all-linear','embed_tokens']",
            {"target_modules": [*ATTENTION, "embed_tokens"]},
            "embed_tokens",
        ),
    ],
)
def test_the_plan_counts_what_peft_trains_and_chooses_the_engine(
    tiny, tmp_path, settings, theirs, obstacle
):
    base, folder = tiny("mixtral"), tmp_path / "theirs"
    model = save_peft_adapter(folder, base, **{"target_modules": ATTENTION, **theirs})
    new = workload_of(tmp_path, base, "model.lora_rank=4", f"model.{settings}")
    saved, trained = workload_of(tmp_path, folder), model.get_nb_trainable_parameters()[0]
    for workload in (new, saved):
        assert workload.adapters["trainer"].trained == trained
        reason = workload.vllm_obstacle(next(iter(GPUS.values())))
        assert obstacle in reason
        assert bool(reason) == bool(obstacle)

"""What a config is told about a key that is misspelt, misplaced, or another system's."""

import dataclasses
import inspect
import re
from fnmatch import filter as matching
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet.dialects import dialects
from quartet.errors import InputError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.hints import hint
from quartet_coordinator.config.load import dotted, known_keys, load_config, make_config
from quartet_coordinator.settings.schema import Config
from quartet_openrlhf import settings as openrlhf
from quartet_openrlhf.scripts.names import NAMES
from quartet_trl import settings as trl

KNOWN = list(known_keys(Config))
SETTING = re.compile(rf"\b(?:{'|'.join(Config.model_fields)})\.[a-z_0-9.]*[a-z0-9]")
LEAST = """
model.name = "m"
data.train = "rows.jsonl"
rewards = [{ rule = "exact" }]
"""


@pytest.fixture
def refusal(tmp_path):
    def refusal(*overrides, text=""):
        (tmp_path / "run.toml").write_text(LEAST + text)
        with pytest.raises(InputError) as error:
            load_config(tmp_path / "run.toml", overrides)
        return str(error.value).removeprefix(f"{tmp_path / 'run.toml'}: ")

    return refusal


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("train.lr=1e-5", "verl's lr is train.learning_rate"),
        ("lr=1e-5", "is train.learning_rate"),
        ("critic.optim.lr=1e-5", "is train.critic_learning_rate"),
        ("train.num_generations=4", "TRL's num_generations is rollout.samples_per_prompt"),
        ("rollout.num_generation=4", "is rollout.samples_per_prompt"),
        ("max_completion_length=64", "is rollout.max_new_tokens"),
        ("train.per_device_train_batch_size=4", "which counts prompts"),
        ("model.r=8", "is model.lora_rank"),
        ("peft_config.modules_to_save=['norm']", "is model.lora_whole_modules"),
        ("train.dataloader_num_workers=4", "is not needed"),
        ("rollout.min_p=0.1", "is not supported"),
        ("rollout.n=4", "is rollout.samples_per_prompt"),
        ("+data.train_files=a.parquet", "is data.train"),
        ("algorithm.adv_estimator=grpo", "verl's algorithm.adv_estimator is algorithm"),
        ("actor_rollout_ref.ref.fsdp_config.seed=1", "is not needed"),
        ("rollout.batch_size=64", "OpenRLHF's rollout.batch_size is rollout.prompts_per_step"),
        ("train.init_kl_coef=0.1", "is train.kl_coef"),
        ("train.ptx_coef=0.1", "OpenRLHF's ptx_coef is not needed"),
        # These names are Quartet's too.
        ("train.beta=0.04", "does not apply to grpo; TRL's beta is train.kl_coef"),
        ("beta=0.04", "TRL's beta is train.kl_coef"),
        ("train.warmup_steps=0.1", "train.warmup_share"),
        ("rollout.top_k=-1", '"auto" for -1'),
        ("model=org/m", "is model.name"),
        ("trian.steps=1", "did you mean train.steps?"),
        ("evl.temperature=1", "did you mean eval.temperature?"),
        ("rollout.max_tokens=1", "did you mean rollout.max_new_tokens?"),
        ("reward=[{rule='exact'}]", "did you mean rewards?"),
    ],
)
def test_a_key_is_told_quartets_name(refusal, override, advice):
    assert advice in refusal(override)


@pytest.mark.parametrize(
    "key", ["train.ls", "train.max_time", "data.answer_key", "data.path", "run.name", "train.kl"]
)
def test_a_weak_match_is_not_offered(refusal, key):
    assert refusal(f"{key}=1") == f"{key}: unknown key; see docs/config.md"


def test_an_unknown_table_is_answered_leaf_by_leaf_and_shows_no_value(refusal):
    text = "[actor_rollout_ref]\nactor.optim.lr = 1e-6\nrollout.n = 5\nmodel.path = 's3cret'"
    lines = refusal(text=text).splitlines()
    assert [line.split()[-1] for line in lines] == [
        "train.learning_rate",
        "rollout.samples_per_prompt",
        "model.name",
    ]
    assert lines[1].startswith("actor_rollout_ref.rollout.n: unknown key")
    assert "s3cret" not in "".join(lines)


def test_verls_algorithm_table_is_answered_when_an_algorithm_is_set(refusal):
    assert "is train.gae_lambda" in refusal("algorithm.lam=0.9", text='algorithm = "ppo"')


def test_settings_from_python_are_told_too():
    raw = dotted({}, {"model.name": "m", "data": {"train": "d"}, "train": {"max_steps": 3}})
    with pytest.raises(InputError, match=r"TRL's max_steps is train\.steps"):
        make_config(raw, Path(), "settings")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([key for key in KNOWN if len(key.rpartition(".")[2]) > 7]), st.data())
def test_a_key_that_lacks_a_letter_is_told_its_own_name(key, data):
    at = data.draw(st.integers(key.rfind(".") + 1, len(key) - 2))
    assert key in hint(key[:at] + key[at + 1 :], KNOWN)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("abelnrt.*[]_+-\n", max_size=12))
def test_any_key_gets_advice(key):
    assert hint(key, KNOWN)


@pytest.mark.parametrize("dialect", dialects(), ids=lambda dialect: dialect.name)
def test_every_suggested_setting_exists_and_every_name_reaches_its_advice(dialect):
    for name, text in dialect.settings().items():
        assert set(SETTING.findall(text)) <= set(KNOWN), name
        assert set(re.findall(r'algorithm "([^"]+)"', text)) <= set(ALGORITHMS), name
    # One name for each piece of advice, which keeps this quick.
    for text, name in {text: name for name, text in dialect.settings().items()}.items():
        if not any(key == name or key.endswith(f".{name}") for key in KNOWN):
            assert text in hint(name.replace("*", "x"), KNOWN), name


def test_trls_names_are_those_of_the_installed_trl():
    import peft
    import trl as library

    kinds = ["GRPO", "RLOO", "SFT", "DPO", "KTO", "Reward"]
    configs = [getattr(library, f"{kind}Config") for kind in kinds]
    own = {name for config in configs for name in inspect.get_annotations(config)}
    configs += [library.ModelConfig, peft.LoraConfig]
    names = {field.name for config in configs for field in dataclasses.fields(config)}
    for kind in kinds:
        names |= inspect.signature(getattr(library, f"{kind}Trainer")).parameters.keys()
    earlier = set(" ".join(trl.TABLES["Names of earlier releases"]).split())
    assert {name for name in trl.SETTINGS if not matching(names, name)} == earlier
    assert own <= {name for pattern in trl.SETTINGS for name in matching(names, pattern)}


def test_openrlhfs_names_are_those_that_the_converter_knows():
    assert openrlhf.SETTINGS.keys() <= NAMES.keys()
    unanswered = {name for name in NAMES.values() if name not in openrlhf.SETTINGS}
    rest = {name for name in unanswered if not name.startswith("critic.")}
    assert rest == {"host", "port", "batch_size", "model.loss_type"}

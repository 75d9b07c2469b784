import contextlib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.config.load import dotted, load_config
from quartet_coordinator.config.stages import load_stages
from tests.coordinator.conftest import MINIMAL

# The agents' base is only extended.
EXAMPLES = sorted(
    p for p in Path(__file__).parents[2].glob("examples/**/*.toml") if p.stem != "base"
)
KEYS = [
    "algorithm",
    "run",
    "run.dir",
    "model",
    "train",
    "train.steps",
    "train.ranks",
    "rewards",
    "rewards.0",
    "rewards.0.function",
    "eval.temperature",
    "services.rollout",
    "gpus.trainer",
    "data.chat_template_kwargs.x",
]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_load_and_their_full_form_means_the_same(path, tmp_path):
    for stage in load_stages(path, []):
        full = tomli_w.dumps(stage.config.model_dump(exclude_none=True))
        (tmp_path / "config.toml").write_text(full)
        assert load_config(tmp_path / "config.toml") == stage.config


def test_a_config_extends_another_but_not_itself(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.toml").write_text(f"train = {{ epochs = 2, clip = 0.1 }}\n{MINIMAL}")
    (tmp_path / "b.toml").write_text('extends = "base/a.toml"\ntrain.steps = 3')
    config = load_config(tmp_path / "b.toml")
    assert (config.train.steps, config.train.epochs, config.train.clip) == (3, None, 0.1)
    assert config.data.train == str(tmp_path / "base/prompts.jsonl")
    (tmp_path / "base/a.toml").write_text('extends = "../b.toml"')
    with pytest.raises(InputError, match="does not extend this"):
        load_config(tmp_path / "b.toml")


def test_paths_follow_the_file_and_overrides_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "exp" / "org" / "model").mkdir(parents=True)
    (tmp_path / "exp" / "a.toml").write_text(MINIMAL)
    monkeypatch.chdir(tmp_path)
    config = load_config(Path("exp/a.toml"), ["data.eval=held.jsonl"])
    assert config.data.train == str(tmp_path / "exp/prompts.jsonl")
    assert config.model.name == str(tmp_path / "exp/org/model")
    assert config.rewards[0].model == "org/reward"
    assert config.data.eval == str(tmp_path / "held.jsonl")
    assert config.run.dir == str(tmp_path / "runs/a")


def test_a_file_saved_on_windows_is_the_same(tmp_path):
    (tmp_path / "a.toml").write_text(MINIMAL)
    clean = load_config(tmp_path / "a.toml")
    (tmp_path / "a.toml").write_text(MINIMAL, "utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "a.toml") == clean


def test_overrides_are_toml_values_or_bare_words(configure):
    config = configure(
        "algorithm=ppo",
        "train.learning_rate=1e-4",
        "data.shuffle=false",
        "rewards.0.weight=2",
        "data.system_prompt=Say 1 = 1.",
        "train.epochs=3",
        "train.steps=5",
    )
    assert (config.train.learning_rate, config.data.shuffle, config.rewards[0].weight) == (
        1e-4,
        False,
        2,
    )
    assert config.data.system_prompt == "Say 1 = 1."
    assert (config.train.steps, config.train.epochs) == (5, None)
    assert (config.train.kl_in, configure().train.kl_in) == ("reward", "loss")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "train.lerning_rate=1",
            "train.lerning_rate: unknown key; did you mean train.learning_rate?",
        ),
        ("train.max_new_tokens=1", "did you mean rollout.max_new_tokens?"),
        ("rewards.0.wieght=1", "did you mean rewards.weight?"),
        ("algorithm=GRPO", "did you mean grpo?"),
        ("train.steps=0", "train.steps: should be greater than or equal to 1, not 0"),
        (
            "train.ranks=many",
            "train.ranks: should be a valid integer, or should be 'auto', not 'many'",
        ),
        ("train.learning_rate=nan", "finite"),
        ("rollout.samples_per_prompt=1", "must be 2 or more"),
        ("rewards.0.rule=exact", "exactly one of"),
        ("rewards.weight=1", "as in rewards.0"),
        ("rewards=[{function='gone.py:f'}]", "cannot read"),
        ("rewards=[{rule='exact'}, {rule='exact'}]", "a `name` of its own"),
        ("eval.every=2", "data.eval"),
        ("algorithm=sft", "learns from its data, not from [[rewards]]"),
        ("train.batch_size=4", "train.batch_size does not apply to grpo"),
        ("data.shorten=post", "needs data.prompt_template"),
        ("data.condition={score.real}", "should hold the score once"),
        ("data.blend=[{train='other.csv', weight=1.0}]", "a weight, or none"),
        ("algorithm=on-policy-distill", "needs model.teacher"),
        ("model.teacher=big", "no use for model.teacher"),
        ("train.critic_warmup=2", "has no critic"),
        ("train.kl_estimator=k1", "gradient of 0 on average"),
        ("train.gamma=0.9", "does not discount"),
        ("train.mini_batches=65", "more than the episodes"),
        ("rewards=[]", "nothing to learn from"),
        ("services.trainer=gpu3", "HOST:PORT"),
        ("steps", "key=value"),
    ],
)
def test_a_mistake_is_named(configure, override, message):
    with pytest.raises(InputError) as caught:
        configure(override)
    assert message in str(caught.value)


@given(
    st.sampled_from(KEYS) | st.text(max_size=8),
    st.sampled_from(["[]", "{}", "[{}]", "-1", "1979-05-27", "[[1]]", "''"]) | st.text(max_size=12),
)
def test_any_override_gives_a_config_or_an_input_error(configure, key, value):
    with contextlib.suppress(InputError):
        assert configure(f"{key}={value}").rewards


def test_a_loss_on_the_prompt_is_refused_where_it_would_break_the_comparison(configure):
    with pytest.raises(InputError, match="train_on does not apply"):
        configure("algorithm=dpo", "rewards=[]", "data.train_on=all")


NAMES = st.sampled_from(["stages", "one", "two", "0"])
TABLES = st.recursive(st.integers(), lambda inner: st.dictionaries(NAMES, inner), max_leaves=6)


@given(st.dictionaries(NAMES, TABLES))
def test_a_dict_keeps_its_empty_tables_and_its_order(tables):
    raw = dotted({}, tables)
    assert repr(raw) == repr(tables)
    assert dotted(raw, {key: {} for key in tables}) == tables

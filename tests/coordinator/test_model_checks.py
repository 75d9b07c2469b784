"""What a dry run and a plan make of models that are only a config."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from quartet.errors import InputError
from quartet_coordinator.config.load import load_config
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.sizing.choice import choose
from quartet_coordinator.sizing.hardware import GPUS
from quartet_coordinator.sizing.model_checks import check_models
from quartet_coordinator.sizing.roles import training_roles
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import StepShape, Workload
from tests.support.families import FAMILIES, save_config
from tests.support.models import LARGE, SETTINGS, make_tokenizer
from tests.support.runs import Run

FOUR_BIT = {"quant_method": "bitsandbytes", "load_in_4bit": True}
EIGHT_BIT = {"quant_method": "bitsandbytes", "load_in_8bit": True}
FP8, GPTQ = {"quant_method": "fp8"}, {"quant_method": "gptq", "bits": 4}
LORA = "model.lora_rank=4"


def save(folder, kind="llama", **settings):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def configured(tmp_path):
    """A run's config, in which QUANTIZED stands for a model that is stored in the given way."""

    def config(stored, *overrides):
        plain = save(tmp_path / "plain", **SETTINGS["llama"])
        other = save(tmp_path / "other", **SETTINGS["llama"], quantization_config=stored)
        overrides = [override.replace("QUANTIZED", other) for override in overrides]
        return load_config(Run(tmp_path, plain).config, [f"run.dir={tmp_path}/run", *overrides])

    return config


# In a process of its own, since the command hides torch from transformers.
COMMANDS = """
import sys
from typer.testing import CliRunner
from quartet_coordinator.cli.app import app
for config in sys.argv[1:]:
    for words in (["train", "--dry-run"], ["plan", "--gpu=H100", "--gpus=8", "--tokens=64"]):
        result = CliRunner().invoke(app, [*words, config, "train.kl_coef=0.1"])
        if result.exit_code not in (0, 2):
            print(config, words[0], repr(result.exception), result.output)
"""


@pytest.mark.slow
def test_no_causal_models_config_gives_a_traceback(tmp_path):
    kinds = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    # These have no defaults.
    kinds -= {"gemma4_assistant", "vision-encoder-decoder"}
    runs = [Run(tmp_path / kind, save(tmp_path / kind / "model", kind)) for kind in sorted(kinds)]
    command = [sys.executable, "-c", COMMANDS, *(run.config for run in runs)]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert not result.stdout


@pytest.mark.parametrize(
    "kind",
    [
        "gemma3n_text",
        "gemma4_text",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in sorted(
                {family.model_class.config_class.model_type for family in FAMILIES.values()}
                - {"gemma3n", "gemma3n_text", "mllama"}
            )
        ),
    ],
)
def test_the_size_of_a_family_is_about_right(kind):
    config = transformers.AutoConfig.for_model(kind).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    size = Shape.of(config, has_logits=False).parameters
    assert size == pytest.approx(model.num_parameters(), rel=0.15)


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        (FOUR_BIT, [], "4-bit, so training it needs model.lora_rank"),
        (FOUR_BIT, [LORA, "train.zero_stage=3"], "4-bit weights cannot be divided"),
        (FOUR_BIT, [LORA, "model.precision=float16"], "float16 cannot go with 4-bit weights"),
        (FOUR_BIT, [LORA, "rollout.engine=vllm"], "vLLM does not read bitsandbytes 4-bit"),
        (EIGHT_BIT, [LORA], "8-bit, which cannot be trained"),
        (FP8, [LORA, "model.four_bit=true"], "model.four_bit cannot round it again"),
        (FP8, ["rollout.engine=vllm"], "vLLM would keep the weights as fp8"),
        ({"bits": 4, "group_size": 64}, [], "stored as an unnamed quantized format"),
        ({"quant_method": "modelopt"}, [], "stored as modelopt"),
    ],
)
def test_a_quantized_policy_is_refused_before_it_loads(configured, stored, overrides, message):
    with pytest.raises(InputError, match=message):
        Preflight.make(configured(stored, "model.name=QUANTIZED", *overrides))


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(AUTO_QUANTIZER_MAPPING))
def test_every_format_of_transformers_is_converted_or_refused(configured, method):
    config = configured({"quant_method": method}, "model.name=QUANTIZED")
    if method in ("fp8", "mxfp4", "mxfp8"):
        assert "the torch engine samples" in Preflight.make(config).layout.reasons[0]
    else:
        with pytest.raises(InputError, match=f"stored as {method}, which"):
            Preflight.make(config)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.reference=QUANTIZED", "train.kl_coef=0.1"],
        ["model.critic=QUANTIZED", "algorithm=ppo"],
        ["model.teacher=QUANTIZED", "algorithm=on-policy-distill"],
        ["rewards=[{model='QUANTIZED'}]"],
        ["frozen=[{name='judge', model='QUANTIZED'}]"],
    ],
)
def test_each_roles_model_is_checked(configured, overrides):
    with pytest.raises(InputError, match="other is stored as gptq"):
        Preflight.make(configured(GPTQ, *overrides))


def test_only_vllm_samples_from_the_other_formats(configured):
    stored = ["model.name=QUANTIZED", "rollout.engine=auto"]
    config = configured(GPTQ, *stored)
    demand = Workload.of(config, StepShape.of_prompts(config, 8, 8), {"rollout"})
    demand.shapes["rollout"].whole_config.architectures = ["LlamaForCausalLM"]
    choose(demand, replace(GPUS["H100"], vllm=True), 1)
    with pytest.raises(InputError, match="stored as gptq"):
        choose(demand, replace(GPUS["H100"], vllm=False), 1)


def test_stored_four_bit_weights_are_planned_like_rounded_ones(tmp_path, configure):
    kind, sizes = LARGE["70B"]
    plain = save(tmp_path / "plain", kind, **sizes)
    stored = save(tmp_path / "stored", kind, **sizes, quantization_config=FOUR_BIT)
    common = ["algorithm=dpo", "rewards=[]", LORA]
    configs = (
        configure(*common, f"model.name={plain}", "model.four_bit=true"),
        configure(*common, f"model.name={stored}"),
    )
    first, second = (
        choose(Workload.of(config, StepShape.of(config, 512, 512)), GPUS["H100"], 1)
        for config in configs
    )
    assert first.memory == second.memory


def test_experts_that_an_older_transformers_rounded_are_refused(tmp_path):
    base = save(tmp_path / "model", "mixtral", **SETTINGS["mixtral"], quantization_config=FOUR_BIT)
    config, file = load_config(Run(tmp_path, base).config, [LORA]), tmp_path / "model/config.json"
    check_models(config, training_roles(config))
    file.write_text(file.read_text().replace(transformers.__version__, "4.57.1"))
    with pytest.raises(InputError, match="rounded under transformers 4"):
        check_models(config, training_roles(config))


def test_a_model_without_a_cache_is_not_sampled_from(tmp_path):
    run = Run(tmp_path, save(tmp_path / "model", "openai-gpt"))
    with pytest.raises(InputError, match="the torch engine cannot sample"):
        Preflight.make(load_config(run.config, [f"run.dir={run.dir}"]))


def test_a_reward_model_needs_a_class_with_a_head(tmp_path):
    run = Run(tmp_path, save_config(tmp_path / "model", FAMILIES["llama4"]))
    config = load_config(run.config, ["algorithm=reward-model", "rewards=[]"])
    with pytest.raises(InputError, match="no SequenceClassification class for llama4"):
        Preflight.make(config)

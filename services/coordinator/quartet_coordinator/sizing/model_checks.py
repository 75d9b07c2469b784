"""Refusing a run's models by their configs, before any of them loads."""

import contextlib
from collections.abc import Iterator
from importlib.util import find_spec

from transformers import PreTrainedConfig

from quartet import quantization
from quartet.errors import InputError
from quartet.pretrained import is_a, is_encoder, load_config, load_tokenizer, own_class
from quartet.v1.trainer_pb2 import HEAD_REWARD, HEAD_STEPS
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.checks import four_bit_faults
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.fit import TRAINERS
from quartet_coordinator.sizing.roles import Roles, reward_models
from quartet_coordinator.sizing.shape import Shape

_TASKS = {HEAD_REWARD: "SequenceClassification", HEAD_STEPS: "TokenClassification"}
# These models return no cache, or attend more than once with one layer.
_UNUSUAL_CACHES = {"openai-gpt", "recurrent_gemma", "rwkv", "diffllama", "hrm_text"}
# These encoders' scores depend on how far a text is padded, and so on the rest of its batch.
_READS_PADDING = {
    *("big_bird", "convbert", "fnet", "funnel", "mobilebert", "mra", "nystromformer"),
    *("perceiver", "reformer", "yoso"),
}


def _models(config: Config, roles: Roles) -> Iterator[tuple[str, str, PreTrainedConfig]]:
    """Yields the role, name and config of each model that transformers will load."""
    for role in sorted(roles - {"reward", "rollout"}, reverse=True):
        name = getattr(config.model, role, None) or config.model.name
        yield role, name, load_config(name)
    for name in reward_models(config, roles):
        # The model may exist only on the host of a reward service.
        with contextlib.suppress(InputError):
            yield "reward", name, load_config(name)


def _task(config: Config, role: str, model: PreTrainedConfig) -> str:
    """Returns the suffix of the class that the role loads, or nothing for a language model."""
    if role == "reward":
        return _TASKS[HEAD_STEPS if is_a(model, _TASKS[HEAD_STEPS]) else HEAD_REWARD]
    return _TASKS.get(ALGORITHMS[config.algorithm].head, "") if role == "trainer" else ""


def _class_obstacle(name: str, model: PreTrainedConfig, task: str) -> str:
    # Without torch, transformers offers these only from the module itself.
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    )

    kind = model.model_type
    classes = {
        "": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        _TASKS[HEAD_REWARD]: MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        _TASKS[HEAD_STEPS]: MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    }
    if kind in classes[task] or own_class(model, f"AutoModelFor{task or 'CausalLM'}"):
        return ""
    if (
        task
        and hasattr(model, "auto_map")
        and not type(model).__module__.startswith("transformers.")
    ):
        return f"{name} cannot be a reward model: its own code has no AutoModelFor{task} class"
    if task:
        return f"{name} cannot be a reward model: transformers has no {task} class for {kind}"
    return f"{name} is a {kind}, which is not a causal language model"


def _loading_obstacle(name: str, model: PreTrainedConfig, task: str, *, four_bit: bool) -> str:
    if obstacle := _class_obstacle(name, model, task):
        return obstacle
    is_old = str(model.transformers_version).startswith("4.")
    if is_old and quantization.uses_bitsandbytes(model) and Shape.of(model).experts:
        return (
            f"{name} has experts that bitsandbytes rounded under transformers 4, which "
            "transformers 5 cannot read; use the model's unquantized weights"
        )
    return quantization.loading_obstacle(name, model, four_bit=four_bit)


def _encoder_obstacle(config: Config, role: str, name: str, model: PreTrainedConfig) -> str:
    if role == "reward" or not is_encoder(model):
        return ""
    if _task(config, role, model) != _TASKS[HEAD_REWARD]:
        part = {"trainer": "policy", "rollout": "model to sample from"}.get(role, role)
        part = "process reward model" if _task(config, role, model) else part
        return (
            f"{name} is an encoder, whose tokens look ahead, and a {part} must be a causal model. "
            'An encoder can be trained with algorithm = "reward-model", and used in [[rewards]].'
        )
    if model.model_type in _READS_PADDING:
        return (
            f"{name} is a {model.model_type}, whose score for a text depends on its padding; "
            "use an encoder such as BERT, RoBERTa, DeBERTa or ModernBERT"
        )
    if config.train.tensor_parallel * config.train.sequence_parallel > 1:
        return f"{name} is an encoder; set train.tensor_parallel and train.sequence_parallel to 1"
    if not config.data.opening_tokens:
        return f"{name} is an encoder, which needs its opening token; remove data.opening_tokens"
    return ""


def _obstacle(config: Config, role: str, name: str, model: PreTrainedConfig) -> str:
    if obstacle := _encoder_obstacle(config, role, name, model):
        return obstacle
    trained = role in TRAINERS
    rounded = config.model.four_bit and (trained or name == config.model.name)
    obstacle = _loading_obstacle(name, model, _task(config, role, model), four_bit=rounded)
    if obstacle or not trained:
        return obstacle
    sets_frame = config.model.trust_remote_code and _task(config, role, model)
    if sets_frame and not is_encoder(model) and not load_tokenizer(name).is_fast:
        return (
            f"{name} cannot be trained as a reward model: its tokenizer is not built on the "
            "`tokenizers` library, so the export could not be made to add the tokens of training"
        )
    if quantization.stored_format(model) == quantization.FOUR_BIT:
        for wrong, reason in four_bit_faults(config):
            if wrong:
                return f"{name} is stored in 4 bits, and {reason}"
    return quantization.training_obstacle(name, model, adapter=config.model.has_adapter)


def check_models(config: Config, roles: Roles) -> None:
    """Checks little of the models that only sample, since vLLM reads more than transformers."""
    for role, name, model in _models(config, roles):
        if obstacle := _obstacle(config, role, name, model):
            raise InputError(obstacle)
        if role != "reward":
            # This refuses a config that has no single stack of layers.
            Shape.of(model)
    policy = [config.model.name] if "rollout" in roles else []
    for name in [*policy, *(frozen.model for frozen in config.colocated_models)]:
        if obstacle := _encoder_obstacle(config, "rollout", name, load_config(name)):
            raise InputError(obstacle)


def check_torch_engine(name: str, model: PreTrainedConfig, *, four_bit: bool) -> None:
    """Refuses a model that the `torch` engine cannot sample from."""
    if model.model_type in _UNUSUAL_CACHES:
        raise InputError(f"the torch engine cannot sample from {name}, a {model.model_type}")
    if obstacle := _loading_obstacle(name, model, "", four_bit=four_bit):
        raise InputError(obstacle)


def check_packages(config: Config, roles: Roles) -> None:
    """Checks that this machine has the packages for the models that will load on it."""
    models = list(_models(config, roles))
    if "rollout" in roles:
        models.append(("rollout", config.model.name, load_config(config.model.name)))
    for role, name, model in models:
        # A reference or a teacher that has no service of its own goes to the reward service.
        hosts = [role, "reward"] if role in ("reference", "teacher") else [role]
        if config.ray.address or any(getattr(config.services, host) for host in hosts):
            continue
        if quantization.uses_bitsandbytes(model) and not find_spec("bitsandbytes"):
            raise InputError(f"{name} needs bitsandbytes, from Quartet's `qlora` extra")
        # transformers names a tower's `architecture` only where timm builds it.
        if hasattr(getattr(model, "vision_config", None), "architecture") and not find_spec("timm"):
            raise InputError(f"{name} needs the package timm for its vision tower; install it")

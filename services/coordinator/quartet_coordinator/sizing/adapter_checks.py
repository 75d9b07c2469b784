"""Refusing saved adapters that do not suit their place in a run, before any model loads."""

from collections.abc import Iterable, Iterator

from quartet.errors import InputError
from quartet.pretrained import adapter_of, load_config
from quartet.saved_adapter import SavedAdapter
from quartet.v1.trainer_pb2 import HEAD_POLICY
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.settings.model import ModelConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import Roles, reward_models


def _endings(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _conflicts(model: ModelConfig, adapter: SavedAdapter) -> Iterator[str]:
    """Describes each setting for a new adapter that was given, and that this one contradicts."""
    saved = adapter.settings
    fixed = {"lora_rank": saved.r, "lora_alpha": saved.lora_alpha, "lora_rslora": saved.use_rslora}
    for key, value in fixed.items():
        if getattr(model, key) not in (value, ModelConfig.model_fields[key].default):
            yield f"model.{key} is {getattr(model, key)}, but {adapter.name} has {value}"
    given, targets = set(_endings(model.lora_targets)), adapter.targets
    # What `all-linear` stands for is known only once the model is built.
    fits = (
        given - {"all-linear"} <= set(targets) if "all-linear" in given else given == set(targets)
    )
    if given and not fits:
        yield f"model.lora_targets is {model.lora_targets}, but {adapter.name} has {targets}"
    wanted, whole = model.lora_whole_modules, _endings(saved.modules_to_save or ())
    if not set(_endings(wanted)) <= set(whole):
        yield f"model.lora_whole_modules is {wanted}, but {adapter.name} has {whole}"


def check_adapters(config: Config, roles: Roles) -> None:
    model, is_policy = config.model, ALGORITHMS[config.algorithm].head == HEAD_POLICY
    if "trainer" in roles and (adapter := adapter_of(model.name)):
        for conflict in _conflicts(model, adapter):
            raise InputError(
                f"{conflict}. An adapter keeps its form, so leave the setting out; or merge the "
                "adapter as docs/lora.md shows, and train a new one on the merged model"
            )
    writers = [getattr(model, role) for role in ("reference", "teacher") if role in roles]
    writers += [model.name] if is_policy and roles & {"trainer", "rollout"} else []
    for name in filter(None, [*writers, *(frozen.model for frozen in config.colocated_models)]):
        if (adapter := adapter_of(name)) and adapter.task:
            raise InputError(f"{name} is a classifier's adapter, and not a language model's")
    for name in reward_models(config, roles):
        if adapter := adapter_of(name):
            load_config(name)
            if not adapter.task:
                raise InputError(
                    f"the adapter {name} cannot be a reward model: its task_type is "
                    f"{adapter.settings.task_type}, and not SEQ_CLS or TOKEN_CLS"
                )
    if (draft := config.rollout.speculate) and draft != "ngram" and adapter_of(draft):
        raise InputError(
            f"vLLM takes no adapter as a draft model; merge {draft} as docs/lora.md shows"
        )

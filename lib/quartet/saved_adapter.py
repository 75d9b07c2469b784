"""A LoRA adapter as peft saves it, from its settings and its tensors' shapes. It needs no torch."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open

from quartet.errors import InputError, summary

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Quartet saves these settings of a reward model here. With a config.json, transformers would take
# the folder for a whole model.
HEAD_FILE = "head_config.json"
HEAD_KEYS = ("id2label", "label2id", "problem_type", "reward_offsets", "step_separator")
PREFIX = "base_model.model."
# These match the names that the families give the embedding and the output layer.
EMBEDDING = r"(^|\.)(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?)"
OUTPUT = r"(^|\.)(lm_head|embed_out|output)"

_PICKLED_WEIGHTS = "adapter_model.bin"
_TASKS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification"}
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "kasa_config": "KaSA",
    "lora_bias": "lora_bias",
    "layer_replication": "layer_replication",
}
# These change more than the weights, so no merged model computes the same.
_UNMERGEABLE_VARIANTS = {"alora_invocation_tokens": "aLoRA", "arrow_config": "Arrow"}
_PROMPT_KINDS = ("PROMPT", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE", "XLORA", "POLY")
# Any other initialisation, such as PiSSA's, may have changed the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "merge it into its base model as docs/lora.md shows, and name the merged model"


class AdapterSettings(BaseModel):
    """Holds peft's settings. Those that are not listed here are only passed on to peft."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: int = Field(8, ge=1)
    lora_alpha: float = Field(8, gt=0)
    lora_dropout: float = 0
    use_rslora: bool = False
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False


def _refusal(settings: Mapping[str, Any]) -> str:
    """Returns what kind of adapter this is and what to do about it, or "" for plain LoRA."""
    kind, start = str(settings.get("peft_type")), settings.get("init_lora_weights", True)
    unmergeable = [name for key, name in _UNMERGEABLE_VARIANTS.items() if settings.get(key)]
    unmergeable += [kind] if any(part in kind for part in _PROMPT_KINDS) else []
    if unmergeable:
        return (
            f"uses {unmergeable[0]}, which Quartet does not support and peft cannot merge; "
            "start from its base model"
        )
    others = [] if kind == "LORA" else [kind]
    others += [name for key, name in _VARIANTS.items() if settings.get(key)]
    others += [f"bias = {bias!r}"] if (bias := settings.get("bias", "none")) != "none" else []
    others += [] if start in _PLAIN_STARTS else [f"init_lora_weights = {start!r}"]
    return f"uses {others[0]}, which Quartet does not support; {_MERGE}" if others else ""


def base_settings(base: str, *, is_folder: bool) -> dict[str, Any]:
    """Returns the settings of peft's that name a folder, a hub id, or `ID@REVISION`."""
    name, _, revision = (base, "", "") if is_folder else base.partition("@")
    return {"base_model_name_or_path": name, "revision": revision or None}


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {summary(error)}") from error


def _shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, "numpy") as file:
            keys = file.keys()
            return {key.removeprefix(PREFIX): file.get_slice(key).get_shape() for key in keys}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {summary(error)}") from error


def _missing_weights(name: str, pickled: Path | None) -> InputError:
    if not pickled:
        return InputError(f"the adapter {name} has no {WEIGHTS}")
    program = (
        "import torch, safetensors.torch as s; "
        f"t = torch.load('{_PICKLED_WEIGHTS}', map_location='cpu', weights_only=True); "
        f"s.save_file({{k: v.contiguous().clone() for k, v in t.items()}}, '{WEIGHTS}')"
    )
    return InputError(
        f"the adapter {name} is a pickle, which Quartet does not load. Convert it: "
        f'cd {shlex.quote(str(pickled.parent))} && python -c "{program}"'
    )


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    settings: AdapterSettings
    weights: Path
    shapes: Mapping[str, list[int]]
    stored_head: Mapping[str, Any]

    @classmethod
    def read(cls, name: str, path: Path, find: Callable[[str], Path | None]) -> Self:
        """`path` is the adapter's settings, and `find` returns any other of its files."""
        raw = _json_object(path)
        if refusal := _refusal(raw):
            raise InputError(f"the adapter {name} {refusal}")
        try:
            settings = AdapterSettings.model_validate(raw)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{path}: {problem['loc'][0]}: {problem['msg']}") from None
        if not settings.base_model_name_or_path:
            raise InputError(f"{path} names no base model; set base_model_name_or_path in it")
        if not (weights := find(WEIGHTS)):
            raise _missing_weights(name, find(_PICKLED_WEIGHTS))
        head = _json_object(file) if (file := find(HEAD_FILE)) else {}
        head = {key: head[key] for key in HEAD_KEYS if key in head}
        return cls(name, settings, weights, _shapes(weights), head)

    @property
    def base(self) -> str:
        """Returns the base model's folder or hub id."""
        base, revision = str(self.settings.base_model_name_or_path), self.settings.revision
        if Path(base).is_dir():
            return str(Path(base).absolute())
        return f"{base}@{revision}" if revision else base

    @property
    def task(self) -> str:
        """Returns the suffix of a classifier's class, or nothing for a language model."""
        return _TASKS.get(self.settings.task_type or "", "")

    @property
    def head(self) -> dict[str, Any]:
        """Returns the settings that make the base model's config that of this classifier."""
        pattern = r"(score|classifier(\.out_proj)?)\.weight"
        sizes = [shape[0] for key, shape in self.shapes.items() if re.fullmatch(pattern, key)]
        if not (self.task and sizes):
            return {}
        head = {"architectures": [f"PeftModelFor{self.task}"], **self.stored_head}
        if labels := head.get("id2label"):
            return head | {"id2label": {int(index): label for index, label in labels.items()}}
        # A config keeps its own labels if it has as many.
        return head | {"num_labels": sizes[0]}

    @property
    def targets(self) -> list[str]:
        """Returns the last parts of the names of the layers that it adapts."""
        keys = (key.replace(".base_layer", "") for key in self.shapes if ".lora_" in key)
        return sorted({key.partition(".lora_")[0].rpartition(".")[2] for key in keys})

    @property
    def tokens(self) -> list[int]:
        """Returns the tokens whose rows it trains, in any layer."""
        indices = self.settings.trainable_token_indices or []
        lists = indices.values() if isinstance(indices, dict) else [indices]
        return sorted({token for tokens in lists for token in tokens})

    def vocabulary(self, base: int) -> int:
        """Returns the size of the vocabulary that it was trained with, given the base model's."""
        layers = rf"({EMBEDDING}|^(lm_head|embed_out))(\.token_adapter)?"
        for key, shape in self.shapes.items():
            if len(shape) == 2 and re.search(rf"{layers}(\.base_layer|\.lora_B)?\.weight$", key):
                return shape[0]
            if len(shape) == 2 and re.search(rf"{layers}\.lora_embedding_A$", key):
                return shape[1]
        return max([base, *(token + 1 for token in self.tokens)])

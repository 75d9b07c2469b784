"""A pretrained model's config and tokenizer. Nothing here needs torch."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from quartet.dialects import dialects
from quartet.errors import InputError, summary

# This maps a hub id to the commit that this process loads. Only a coordinator pins any.
_commits: dict[str, str] = {}


def source_of(name: str) -> dict[str, Any]:
    """Returns the arguments of `from_pretrained` for a folder, a hub id, or `ID@REVISION`."""
    path, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")  # noqa: PTH112
    revision = _commits.get(name) or revision
    pinned = {"revision": revision} if revision else {}
    return {"pretrained_model_name_or_path": path, "trust_remote_code": False, **pinned}


def find_file(name: str, file: str, *, download: bool = True) -> Path | None:
    source = source_of(name)
    with contextlib.suppress(OSError, ValueError):
        path, revision = source["pretrained_model_name_or_path"], source.get("revision")
        cached = cached_file(path, file, revision=revision, local_files_only=not download)
        return Path(cached) if cached else None
    return None


def pin_revision(name: str, commit: str = "") -> str:
    """Has this process load a hub model at `commit`, by default the one that it first saw.

    Returns the commit, which is empty for a folder and for a model that cannot be found here.
    """
    if os.path.isdir(name):  # noqa: PTH112
        return ""
    if commit:
        _commits[name] = commit
    elif name not in _commits:
        file = find_file(name, "config.json")
        _commits[name] = file.parent.name if file else ""
    return _commits[name]


def generation_stop_ids(name: str) -> list[int]:
    if (file := find_file(name, "generation_config.json")) is None:
        return []
    try:
        ids = json.loads(file.read_bytes()).get("eos_token_id")
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read the stop tokens in {file}: {summary(error)}") from error
    return _listed(ids)


def load_generation_config(name: str) -> GenerationConfig:
    if file := find_file(name, "generation_config.json"):
        return GenerationConfig.from_pretrained(file.parent)
    return GenerationConfig.from_model_config(load_config(name))


def stop_ids_of(generation: GenerationConfig) -> list[int]:
    return _listed(generation.eos_token_id)


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def load_config(name: str) -> PreTrainedConfig:
    try:
        config = cast(PreTrainedConfig, AutoConfig.from_pretrained(**source_of(name)))
    except Exception as error:
        if os.path.exists(f"{name}/adapter_config.json"):  # noqa: PTH110
            raise InputError(
                f"{name} is an adapter; `quartet export --merged` makes a model"
            ) from None
        raise InputError(
            f"cannot load the model {name}; it should be a folder or a hub id ({summary(error)})"
        ) from error
    # A config can name kernels that transformers would fetch from the hub, or compile.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    for dialect in dialects():
        dialect.amend_config(config)
    return config


def load_tokenizer(name: str, special_tokens: Sequence[str] = ()) -> PreTrainedTokenizerBase:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(**source_of(name))
    except Exception as error:
        raise InputError(f"cannot load the tokenizer of {name}: {summary(error)}") from error
    # Given a folder with no tokenizer files, transformers builds an empty tokenizer.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files")
    if special_tokens:
        tokenizer.add_special_tokens(
            {"extra_special_tokens": list(special_tokens)}, replace_extra_special_tokens=False
        )
    return cast(PreTrainedTokenizerBase, tokenizer)


def tokenizer_digest(name: str) -> str:
    """Returns a hash that is equal for tokenizers in which each id means the same."""
    tokenizer = load_tokenizer(name)
    facts = sorted(tokenizer.get_vocab().items()), sorted(tokenizer.all_special_ids)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def context_length(config: PreTrainedConfig) -> int | None:
    """Returns the most tokens in a sequence, or None if the model sets no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def is_a(config: PreTrainedConfig, task: str) -> bool:
    """Returns whether the model was saved as a `...ForTask` class."""
    return any(kind.endswith(f"For{task}") for kind in config.architectures or ())


def score_moments(config: PreTrainedConfig, output: int, *, raw: bool) -> tuple[float, float]:
    """Returns the offset to subtract from a reward model's output, and the scale to divide by."""
    offsets, scales = (getattr(config, f"reward_{key}", None) for key in ("offsets", "scales"))
    return (0, 1) if raw else (offsets[output] if offsets else 0, scales[output] if scales else 1)


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the special tokens that the tokenizer puts before plain text."""
    with_special, (first, *_) = (tokenizer.encode("a", add_special_tokens=s) for s in (True, False))
    return list(with_special[: with_special.index(first)])

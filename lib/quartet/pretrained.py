"""A pretrained model's config and tokenizer. Nothing here needs torch."""

import hashlib
import os
from typing import Any, cast

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from quartet.dialects import dialects
from quartet.errors import InputError, summary


def source_of(name: str) -> dict[str, Any]:
    """The arguments of `from_pretrained` for a folder, a hub id, or `ID@REVISION`."""
    path, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")  # noqa: PTH112
    pinned = {"revision": revision} if revision else {}
    return {"pretrained_model_name_or_path": path, "trust_remote_code": False, **pinned}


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


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(**source_of(name))
    except Exception as error:
        raise InputError(f"cannot load the tokenizer of {name}: {summary(error)}") from error
    # Given a folder with no tokenizer files, transformers builds an empty tokenizer.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files")
    return cast(PreTrainedTokenizerBase, tokenizer)


def tokenizer_digest(name: str) -> str:
    """Equal for tokenizers that mean the same by each id."""
    tokenizer = load_tokenizer(name)
    facts = sorted(tokenizer.get_vocab().items()), sorted(tokenizer.all_special_ids)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens in a sequence, or None if the model sets no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def is_a(config: PreTrainedConfig, task: str) -> bool:
    """Whether the model was saved as a `...ForTask` class."""
    return any(kind.endswith(f"For{task}") for kind in config.architectures or ())


def score_moments(config: PreTrainedConfig, output: int, *, raw: bool) -> tuple[float, float]:
    """What is taken from a reward model's output, and what that is then divided by."""
    offsets, scales = (getattr(config, f"reward_{key}", None) for key in ("offsets", "scales"))
    return (0, 1) if raw else (offsets[output] if offsets else 0, scales[output] if scales else 1)


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that the tokenizer puts before plain text."""
    with_special, (first, *_) = (tokenizer.encode("a", add_special_tokens=s) for s in (True, False))
    return list(with_special[: with_special.index(first)])

"""A pretrained model's config and tokenizer. Nothing here needs torch."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from huggingface_hub import get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    is_torch_available,
)
from transformers.dynamic_module_utils import get_cached_module_file
from transformers.utils.hub import HF_MODULES_CACHE, cached_file

from quartet import remote_code
from quartet.dialects import dialects
from quartet.errors import InputError, summary
from quartet.saved_adapter import SETTINGS, SavedAdapter

# This maps a hub id to the commit that this process loads. Only a coordinator pins any.
_commits: dict[str, str] = {}
# These hub ids are known not to be adapters, so the hub is asked only once.
_whole_models: set[str] = set()
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# These encoders number a text's positions from the padding token's id plus one.
_OFFSET_POSITIONS = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod", "camembert"),
    *("data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet"),
}


def source_of(name: str, file: str = "") -> dict[str, Any]:
    """Returns the arguments of `from_pretrained` for a folder, a hub id, or `ID@REVISION`.

    For an adapter they are its base model's, unless the adapter has a `file` of its own.
    """
    adapter = adapter_of(name)
    if adapter and (file in ("", "config.json") or not own_file(name, file)):
        name = adapter.base
    return _own_source(name)


def adapter_of(name: str) -> SavedAdapter | None:
    """Returns the adapter that `name` is, or None for a whole model."""
    is_folder = os.path.isdir(name)  # noqa: PTH112
    if any(any(Path(name).glob(f)) for f in _WEIGHT_FILES) if is_folder else name in _whole_models:
        return None
    if settings := own_file(name, SETTINGS):
        return SavedAdapter.read(name, settings, partial(own_file, name))
    if not is_folder:
        _whole_models.add(name)
    return None


def base_of(name: str) -> str:
    """Returns the model whose weights are loaded for `name`."""
    return adapter.base if (adapter := adapter_of(name)) else name


def _own_source(name: str) -> dict[str, Any]:
    path, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")  # noqa: PTH112
    revision = _commits.get(name) or revision
    pinned = {"revision": revision} if revision else {}
    trusted = remote_code.is_trusted()
    return {"pretrained_model_name_or_path": path, "trust_remote_code": trusted, **pinned}


def own_classes(name: str) -> list[str]:
    """Returns the classes that the model's settings name in place of transformers' own."""
    files = (find_file(name, file) for file in remote_code.SETTINGS_FILES)
    return [reference for file in files for reference in remote_code.class_references(file)]


def admit_code(name: str, wanted: bool) -> None:
    """Decides whether a service runs a model's code for the current request.

    Every request that loads a model calls this first. `wanted` is the run's opt-in.
    """
    allowed = remote_code.service_may_trust_code()
    remote_code.trust_code(wanted and allowed)
    if wanted and (references := own_classes(name)):
        remote_code.check_service_may_trust_code(name)
        _cache_modules(name, references)


def _cache_modules(name: str, references: Sequence[str]) -> None:
    """transformers copies a module before importing it, and another rank could find half a copy."""
    source, cache = source_of(name), Path(HF_MODULES_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "quartet.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for reference in references:
            other, _, module = reference.rpartition(".")[0].rpartition("--")
            path = other or source["pretrained_model_name_or_path"]
            revision = None if other else source.get("revision")
            # If the module is needed, loading the model reports its fault.
            with contextlib.suppress(OSError, ImportError, SyntaxError, ValueError):
                get_cached_module_file(path, f"{module}.py", revision=revision)


def check_class(name: str, kind: type | None) -> None:
    """Refuses a class that another run's trusted code has registered with transformers."""
    if kind and kind.__module__.startswith("transformers_modules") and not remote_code.is_trusted():
        raise remote_code.untrusted_code_error(name)


def _access_advice(error: BaseException | None) -> str:
    """Returns what to do if the hub's refusal lies behind the error, and otherwise nothing."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    # To a token that may not read a private model, the hub says that there is none.
    is_hidden = isinstance(error, RepositoryNotFoundError)
    is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
    if not (is_hidden or is_refused):
        return ""
    if not get_token():
        return (
            "This host has no token for the hub; set HF_TOKEN or run `hf auth login` there, for "
            "an account that has access."
        )
    return (
        "This host's token has no access to it; ask for access on the model's page, and check that "
        "the token is valid and may read gated and private models."
    )


def loading_error(name: str, error: Exception, failure: str) -> InputError:
    """Explains an error of `from_pretrained`. `failure` is for one that has no known cause."""
    if advice := _access_advice(error):
        return InputError(
            f"cannot load the model {name}: it is gated or private, or its name is wrong. {advice}"
        )
    if "trust_remote_code=True" in str(error) and not remote_code.is_trusted():
        return remote_code.untrusted_code_error(name)
    message = f"{failure}: {summary(error)}"
    is_import = isinstance(error, ImportError | NameError)
    if is_import and remote_code.is_trusted() and not is_torch_available():
        message += (
            "\nIf the code of its config or tokenizer imports transformers' model classes, this "
            f"command needs torch, and the environment variable {remote_code.TORCH_VARIABLE}=1"
        )
    return InputError(message)


def find_file(name: str, file: str, *, download: bool = True) -> Path | None:
    return _cached_file(source_of(name, file), file, download=download)


def own_file(name: str, file: str) -> Path | None:
    """Finds a file like `find_file`, but never that of an adapter's base model."""
    return _cached_file(_own_source(name), file, download=True)


def _cached_file(source: dict[str, Any], file: str, *, download: bool) -> Path | None:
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
        file = own_file(name, "config.json") or own_file(name, SETTINGS)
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


def _check_config_class(name: str) -> None:
    """Checks the class of the model's type, in a service that may have run code for another run."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if remote_code.service_may_trust_code() and (file := find_file(name, "config.json")):
            check_class(name, CONFIG_MAPPING[json.loads(file.read_bytes())["model_type"]])


def _adapted_config(adapter: SavedAdapter) -> PreTrainedConfig:
    try:
        if adapter_of(adapter.base):
            raise InputError(f"{adapter.base} is an adapter too")
        config = load_config(adapter.base)
    except InputError as error:
        raise InputError(
            f"{adapter.name} is an adapter, and needs its base model. If that is elsewhere, set "
            f"base_model_name_or_path in the adapter's {SETTINGS}. The cause: {error}"
        ) from error
    config.update(adapter.head)
    text = config.get_text_config()
    text.vocab_size = adapter.vocabulary(text.vocab_size)
    return config


def load_config(name: str) -> PreTrainedConfig:
    if adapter := adapter_of(name):
        return _adapted_config(adapter)
    _check_config_class(name)
    try:
        config = cast(PreTrainedConfig, AutoConfig.from_pretrained(**source_of(name)))
    except Exception as error:
        failure = f"cannot load the model {name}; it should be a folder or a hub id"
        raise loading_error(name, error, failure) from error
    # A config can name kernels that transformers would fetch from the hub, or compile.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    for dialect in dialects():
        dialect.amend_config(config)
    return config


def load_tokenizer(name: str, special_tokens: Sequence[str] = ()) -> PreTrainedTokenizerBase:
    _check_config_class(name)
    source = source_of(name, "tokenizer_config.json")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(**source)
        if adapter_of(name) and (template := own_file(name, "chat_template.jinja")):
            tokenizer.chat_template = template.read_text()
    except Exception as error:
        raise loading_error(name, error, f"cannot load the tokenizer of {name}") from error
    check_class(name, type(tokenizer))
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
    text = config.get_text_config()
    positions: int | None = getattr(text, "max_position_embeddings", None)
    if positions and text.model_type in _OFFSET_POSITIONS:
        return positions - int(text.pad_token_id or 0) - 1
    return positions


def is_encoder(config: PreTrainedConfig) -> bool:
    """Returns whether the model is like BERT, in which each token attends to the whole text."""
    # Without torch, transformers offers this only from the module itself.
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if any(getattr(config, key, False) for key in ("is_encoder_decoder", "is_decoder", "causal")):
        return False
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or is_a(config, "MaskedLM")


def scored_length(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    """Returns the most tokens that a classifier reads of a text."""
    return int(min(tokenizer.model_max_length, context_length(config) or 1 << 30))


def own_class(config: PreTrainedConfig, auto_class: str) -> str:
    """Returns the model's own class that will be loaded for an auto class, or nothing."""
    return getattr(config, "auto_map", {}).get(auto_class, "") if remote_code.is_trusted() else ""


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

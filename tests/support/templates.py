"""The chat templates that the installed `trl` ships, and a tiny model that can read them all."""

import functools
import importlib.util
import re
from pathlib import Path

import transformers
from tokenizers import AddedToken

from tests.support.models import make_tokenizer

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja")) if FOLDER else []

_BARS = r"<\|[\w\"]+\|?>|<\w+\|>"
_OTHERS = r"<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|ARGS|TOOL_\w+|AVAILABLE_TOOLS|SYSTEM_PROMPT)]"
# As in the published tokenizers, these are tokens but are not marked as special.
_ORDINARY = r"<\uff5c[\w\u2581]+\uff5c>|</?(?:think|tool_call|tool_response|assistant)>"
# Phi-4-mini's template puts these together from pieces.
_ASSEMBLED = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


def path_of(name):
    return FOLDER / f"{name}.jinja"


@functools.cache
def tokens():
    """The special tokens of all the templates, and their other added tokens."""
    text = "\n".join(path_of(name).read_text() for name in NAMES)
    special = {*re.findall(f"{_BARS}|{_OTHERS}", text), *_ASSEMBLED}
    return sorted(special), sorted(set(re.findall(_ORDINARY, text)))


def make_folder(folder, template=None, **sizes):
    """A model's config and tokenizer, without weights. It has GLM's stop tokens too."""
    tokenizer, (special, ordinary) = make_tokenizer(), tokens()
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    tokenizer.chat_template = path_of(template).read_text() if template else None
    tokenizer.save_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|user|>", "<|observation|>"])
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 1 << 15, **sizes}
    config = transformers.LlamaConfig(bos_token_id=0, eos_token_id=stops, **settings)
    config.save_pretrained(folder)
    return config

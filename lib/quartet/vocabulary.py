"""The special tokens that a run adds to a model. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from quartet.errors import InputError
from quartet.pretrained import load_config, load_tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """Describes a run's added special tokens, which take spare embedding rows before new ones."""

    size: int
    # This maps each new token to the ids that spelled it before. Its row starts as their mean.
    new_tokens: Mapping[int, Sequence[int]]

    @classmethod
    def of(cls, name: str, special_tokens: Sequence[str]) -> Self:
        config = load_config(name).get_text_config()
        if not special_tokens:
            return cls(config.vocab_size, {})
        before, after = load_tokenizer(name), load_tokenizer(name, special_tokens)
        known, ids, new = before.get_vocab(), after.get_vocab(), dict[int, list[int]]()
        for token in special_tokens:
            if token not in known or known[token] >= config.vocab_size:
                pieces = before.encode(token, add_special_tokens=False, split_special_tokens=True)
                if not pieces or max(pieces) >= config.vocab_size:
                    raise InputError(f"model.special_tokens: {name} cannot spell out {token!r}")
                new[ids[token]] = pieces
        size = max([config.vocab_size, *(token + 1 for token in new)])
        if size > config.vocab_size and getattr(config, "hidden_size_per_layer_input", None):
            raise InputError(
                f"model.special_tokens: {name} has an embedding for each layer, and cannot grow; "
                "use tokens that its tokenizer has reserved"
            )
        # A tokenizer may already have had a few tokens past the embedding's end.
        between = range(config.vocab_size, size)
        return cls(size, {token: new[max(new)] for token in between} | new)

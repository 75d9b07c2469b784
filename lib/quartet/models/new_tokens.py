"""Giving a model's embedding and output layer their first values for a run's special tokens."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.errors import InputError
from quartet.v1 import types_pb2
from quartet.vocabulary import Vocabulary


def token_layers(model: PreTrainedModel) -> list[Any]:
    """Returns the embedding and, unless the model is a classifier, the output layer."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [layer for layer in layers if layer is not None]


@dataclass(frozen=True)
class NewTokens:
    """Extends the parameters that have an entry for each token."""

    vocabulary: Vocabulary | None = None
    parameters: Collection[int] = ()  # These are the parameters' `id`s.

    def extend(self, parameter: Tensor | None, stored: Tensor) -> Tensor:
        """Returns the stored value with the new tokens' entries, which are equal on any device."""
        if self.vocabulary is None or id(parameter) not in self.parameters:
            return stored
        whole = stored.new_empty(self.vocabulary.size, *stored.shape[1:])
        if stored.is_meta:
            return whole
        whole[: len(stored)] = stored
        if stored.ndim == 1:
            # An adapter holds no bias, so this is the one that peft gives a model that it grows.
            whole[len(stored) :] = _mean(stored)
        else:
            for token, pieces in self.vocabulary.new_tokens.items():
                whole[token] = _mean(stored[list(pieces)])
        return whole


def _mean(rows: Tensor) -> Tensor:
    return rows.to("cpu", torch.float64).mean(0).to(rows.device, rows.dtype)


def add_new_tokens(model: PreTrainedModel, spec: types_pb2.ModelSpec) -> NewTokens:
    """Grows the model in place. A skeleton gets only shapes, and the result gives the values."""
    vocabulary = Vocabulary.of(spec.name, spec.special_tokens) if spec.special_tokens else None
    if not (vocabulary and vocabulary.new_tokens):
        return NewTokens()
    config, parameters = model.config.get_text_config(), dict[int, nn.Parameter]()
    for layer in token_layers(model):
        if type(layer.weight) is not nn.Parameter or len(layer.weight) != config.vocab_size:
            raise InputError(
                f"model.special_tokens: {spec.name} has no plain row of weights for each token"
            )
        parameters |= {id(weight): weight for weight in layer.parameters(recurse=False)}
        size = "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features"
        setattr(layer, size, vocabulary.size)
    new_tokens = NewTokens(vocabulary, set(parameters))
    for parameter in parameters.values():
        parameter.data = new_tokens.extend(parameter, parameter.data)
    for settings in (config, model.config):
        if "vocab_size" in vars(settings):
            settings.vocab_size = vocabulary.size
    return new_tokens

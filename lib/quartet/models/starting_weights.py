"""A run's first weights: the base model's, amended by a saved adapter and new tokens."""

from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.models.adapter_plan import AdapterPlan, is_tied, token_weights
from quartet.models.new_tokens import add_new_tokens, token_layers
from quartet.pretrained import load_config
from quartet.v1 import types_pb2


class StartingWeights:
    """Amends a model in place. A skeleton gets only shapes, and `of` gives the values."""

    def __init__(
        self, model: PreTrainedModel, plan: AdapterPlan, spec: types_pb2.ModelSpec
    ) -> None:
        self._plan = plan
        self._untied = token_weights(model) if plan.unties and is_tied(model) else []
        if self._untied:
            _untie(model)
        self._tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._sizes: dict[
            int, int
        ] = {}  # These tensors, by their `id`s, have a row for each token.
        if plan.is_saved:
            self._amend(model, load_config(spec.name).get_text_config().vocab_size)
        self._new_tokens = add_new_tokens(model, spec)

    def _amend(self, model: PreTrainedModel, vocabulary: int) -> None:
        for layer in token_layers(model):
            self._sizes |= {id(weight): vocabulary for weight in layer.parameters(recurse=False)}
            size = "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features"
            setattr(layer, size, vocabulary)
        for config in (model.config, model.config.get_text_config()):
            if "vocab_size" in vars(config):
                config.vocab_size = vocabulary
        for name, tensor in self._tensors.items():
            if name in self._plan.replaced or id(tensor) in self._sizes:
                tensor.data = self._amended(name, tensor.data)
        getattr(model, "new_weights", set()).difference_update(self._plan.replaced)

    def _amended(self, name: str, stored: Tensor) -> Tensor:
        if name in self._plan.replaced:
            stored = self._plan.replaced[name].to(stored.device, stored.dtype, copy=True)
        if (size := self._sizes.get(id(self._tensors.get(name)))) and len(stored) != size:
            # The rows that no saved tensor gives are about what peft would draw.
            mean = stored.float().mean(0).to(stored.dtype)
            resized = mean.expand(size, *mean.shape).clone()
            resized[: len(stored)] = stored[:size]
            stored = resized
        if name in self._plan.replaced_rows and not stored.is_meta:
            tokens, rows = self._plan.replaced_rows[name]
            stored = stored.clone()
            stored[tokens] = rows.to(stored.device, stored.dtype)
        return stored

    def of(self, name: str, stored: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and value of each tensor that comes from the base model's `name`."""
        for target in self._untied if name in self._untied else [name]:
            value = self._amended(target, stored)
            yield target, self._new_tokens.extend(self._tensors.get(target), value)


def _untie(model: PreTrainedModel) -> None:
    output = model.get_output_embeddings()
    output.weight = nn.Parameter(output.weight.detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False

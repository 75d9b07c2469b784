"""A language model's layers under a small head: a critic, or a reward model of either kind."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import deepspeed
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.models.bidirectional import Bidirectional
from quartet.models.decoder import Decoder
from quartet.models.device import dtype_for
from quartet.models.packing import MicroBatch
from quartet.models.vision_inputs import VisionInputs, language_model_class
from quartet.pretrained import is_a, is_encoder, load_config, score_moments
from quartet.quantization import training_obstacle
from quartet.v1 import trainer_pb2 as pb
from quartet_trainer.stored import StoredModel

# It maps the head's values, [targets, outputs], to the summed loss.
ScalarHeadLoss = Callable[[Tensor], Tensor]

_STEP_OUTPUTS = ("bad", "good")


def _head_of(model: PreTrainedModel) -> nn.Linear:
    heads = [child for child in model.children() if isinstance(child, nn.Linear)]
    if len(heads) != 1 or hasattr(model.base_model, "pooler"):
        raise InputError(f"{type(model).__name__} is not a causal model with one linear head")
    return heads[0]


def _task(request: pb.TrainerServiceLoadRequest) -> str:
    return "TokenClassification" if request.head == pb.HEAD_STEPS else "SequenceClassification"


def _output_names(config: PreTrainedConfig) -> list[str]:
    return list(map(str, (config.id2label or {}).values()))


def _has_outputs(config: PreTrainedConfig, outputs: Sequence[str]) -> bool:
    names = _output_names(config)
    return names == list(outputs) or len(names) == len(outputs) == 1


def stored_model(request: pb.TrainerServiceLoadRequest, device: torch.device) -> StoredModel:
    """Returns the pretrained model, with the transformers class that the head needs."""
    name, dtype = request.model.name, dtype_for(request.model.precision, device)
    config = load_config(name)
    if obstacle := training_obstacle(name, config, adapter=request.model.HasField("adapter")):
        raise InputError(obstacle)
    if is_encoder(config) and request.head != pb.HEAD_REWARD:
        raise InputError(f"{name} is an encoder, not a causal model; it can only be a reward model")
    has_head = is_a(config, _task(request))
    kind = getattr(transformers, f"AutoModelFor{_task(request)}")
    if request.head in (pb.HEAD_POLICY, pb.HEAD_VALUE):
        rewards = has_head and request.head == pb.HEAD_VALUE
        return StoredModel(kind if rewards else language_model_class(request.model), name, dtype)
    outputs = list(_STEP_OUTPUTS if request.head == pb.HEAD_STEPS else request.outputs)
    # An encoder that classifies something else gets a new last layer. A reward model has offsets.
    is_replaceable = is_encoder(config) and not hasattr(config, "reward_offsets")
    if has_head and not (_has_outputs(config, outputs) or is_replaceable):
        raise InputError(f"{name} has the heads {_output_names(config)}, not {outputs}")
    labels = dict(enumerate(outputs))
    new_head = {"id2label": labels, "label2id": {v: k for k, v in labels.items()}}
    return StoredModel(kind, name, dtype, new_head)


@torch.no_grad()
def _value_head(model: PreTrainedModel, has_head: bool, *, raw: bool) -> nn.Linear:
    """Returns a reward model's head with its offset and scale, or else a new head of zeros."""
    head = _head_of(model) if has_head else model.get_output_embeddings()
    if has_head and head.out_features != 1:
        raise InputError(f"{model.name_or_path} is not a causal reward model with a single output")
    value = nn.Linear(head.in_features, 1, device=model.device, dtype=model.dtype)
    # With a head of zeros, the first advantages are the returns, with no noise added.
    value.weight[:] = head.weight if has_head else 0
    offset, scale = score_moments(model.config, 0, raw=raw)
    value.bias.fill_(-offset)
    if has_head and head.bias is not None:
        value.bias.add_(head.bias)
    value.weight.div_(scale)
    value.bias.div_(scale)
    return value


@torch.no_grad()
def _initialize_head(head: nn.Linear, seed: int) -> None:
    """Draws the same weights on every rank and device, at the deviation of arXiv 2403.17031."""
    weight = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(seed))
    head.weight.copy_(weight / (head.in_features + 1) ** 0.5)
    if head.bias is not None:
        head.bias.zero_()


def _project_in_float32(head: nn.Linear, hidden: Tensor) -> Tensor:
    """DeepSpeed keeps all parameters in one precision, so the head's are converted on each use."""
    bias = None if head.bias is None else head.bias.float()
    return nn.functional.linear(hidden.float(), head.weight.float(), bias)


def _normalize_in_float32(norm: nn.LayerNorm, hidden: Tensor) -> Tensor:
    weight, bias = (None if part is None else part.float() for part in (norm.weight, norm.bias))
    return nn.functional.layer_norm(hidden.float(), norm.normalized_shape, weight, bias, norm.eps)


def _set_up_encoder_head(
    model: PreTrainedModel, request: pb.TrainerServiceLoadRequest
) -> nn.Linear:
    """Has the head's layers trained, starts those that are new, and returns the last one."""
    body, stored = set(model.base_model.modules()), load_config(request.model.name)
    head = [layer for layer in model.modules() if layer is not model and layer not in body]
    *_, last = (layer for layer in head if isinstance(layer, nn.Linear))
    missing = sorted(cast(set[str], model.new_weights))
    new = [model.get_submodule(key.rpartition(".")[0]) for key in missing]
    new = new if _has_outputs(stored, request.outputs) else [*new, last]
    for number, layer in enumerate(dict.fromkeys(new)):
        # BERT's pooler is among the model's layers, so ZeRO-3 has already divided it.
        with deepspeed.zero.GatheredParameters(list(layer.parameters()), modifier_rank=0):
            if isinstance(layer, nn.Linear):
                _initialize_head(layer, request.seed + number)
            else:
                cast(nn.LayerNorm, layer).reset_parameters()
    for layer in [*head, *new]:
        layer.requires_grad_()
    for layer in head:
        if isinstance(layer, nn.Linear):
            layer.forward = partial(_project_in_float32, layer)  # type: ignore[method-assign]
        elif isinstance(layer, nn.LayerNorm):
            layer.forward = partial(_normalize_in_float32, layer)  # type: ignore[method-assign]
    return last


class ScalarHeadModel(nn.Module):
    def __init__(self, model: PreTrainedModel, request: pb.TrainerServiceLoadRequest) -> None:
        """Takes a model of the class that `stored_model` gives, and keeps a head that fits."""
        super().__init__()
        self.decoder: Decoder
        if is_encoder(model.config):
            self.model, self.decoder = model, Bidirectional(model)
            self.value = _set_up_encoder_head(model, request)
        else:
            self._take_decoder(model, request)
        self.eval()

    def _take_decoder(self, model: PreTrainedModel, request: pb.TrainerServiceLoadRequest) -> None:
        has_head, body = is_a(model.config, _task(request)), cast(PreTrainedModel, model.base_model)
        if request.head == pb.HEAD_VALUE:
            self.model, head = body, _value_head(model, has_head, raw=request.model.raw_scores)
        else:
            self.model, head = model, _head_of(model)
            if not has_head:
                _initialize_head(head, request.seed)
        self.decoder = Decoder(body, VisionInputs.of(model, request.model))
        self.value = head.requires_grad_()
        # The head is still called as a module, since that is when ZeRO-3 gathers its parameters.
        head.forward = partial(_project_in_float32, head)  # type: ignore[method-assign]

    def forward(
        self,
        batch: Batch,
        micro: MicroBatch,
        temperature: float,
        loss: ScalarHeadLoss | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns [targets, outputs] at the token before each target, and the loss if given."""
        if isinstance(self.decoder, Bidirectional):
            values = self.decoder.scores(batch, micro)
        else:
            values = self.value(self.decoder.hidden_states(batch, micro))
        return (values,) if loss is None else (values.detach(), loss(values))

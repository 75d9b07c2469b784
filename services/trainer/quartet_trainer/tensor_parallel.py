"""Dividing a model's matrices among ranks: DeepSpeed's AutoTP, by its config's plan."""

from collections.abc import Callable
from fnmatch import fnmatch

import deepspeed
from deepspeed.module_inject.auto_tp import AutoTP
from deepspeed.module_inject.autotp_config import AutoTPConfig
from deepspeed.module_inject.tp_plan_converter import TPPlanConverter
from torch import nn
from transformers import PreTrainedModel

from quartet.errors import InputError
from quartet.layouts import tensor_parallel_obstacle
from quartet.models.adapters import BASE, DOWN, UP
from quartet_trainer.mesh import Mesh

# AutoTP's layers call `inference_all_reduce`. For a pair of GPUs it would compile a kernel, and
# have the ranks exchange pickles to set that up.
deepspeed.comm.inference_all_reduce = deepspeed.comm.all_reduce

# An adapter's matrix on a layer's divided side is divided as the layer is.
_ADAPTED = {"colwise": UP, "rowwise": DOWN}


def apply_tensor_parallelism(model: PreTrainedModel, mesh: Mesh) -> Callable[[], object]:
    """Divides a meta-device model. Call the result once its parameters have their values."""
    config = model.config.get_text_config()
    if obstacle := tensor_parallel_obstacle(config, mesh.tp_size):
        raise InputError(obstacle)
    plan, layers = dict[str, str](), [name for name, _ in model.named_modules()]
    for pattern, style in (config.base_model_tp_plan or {}).items():
        adapted = style in _ADAPTED and any(fnmatch(name, f"*{pattern}{BASE}") for name in layers)
        parts = [BASE, _ADAPTED[style]] if adapted else [""]
        plan |= {pattern + part: style for part in parts}
    shapes = {parameter: parameter.shape for parameter in model.parameters()}
    # Through its config, DeepSpeed would do this on the loaded model, fix the group's size for the
    # life of the process, and have the ranks exchange pickles.
    auto_tp = AutoTP(
        module=model,
        all_reduce_linears=(),
        prefix="",
        state_dict=None,
        linear_layer_setting=(nn.Linear, nn.Embedding),
        orig_layer_impl=None,
        partition_config=AutoTPConfig(
            tp_size=mesh.tp_size, layer_specs=TPPlanConverter.convert(plan)
        ),
        model_config=config,
        training_mode=True,
    )
    auto_tp.mp_size, auto_tp.mp_group = mesh.tp_size, mesh.tp_group
    auto_tp.update_linear_policies()
    # peft's layers have a `weight`, so AutoTP takes them for matrices and does not look inside.
    for name in [name.removesuffix(BASE) for name in layers if name.endswith(BASE)]:
        auto_tp._replace_module(model.get_submodule(name), name)
    auto_tp._replace_module(model)
    for name, parameter in model.named_parameters():
        for axis, (whole, part) in enumerate(zip(shapes[parameter], parameter.shape, strict=True)):
            if whole != part:
                if whole != part * mesh.tp_size:
                    raise InputError(f"{name} cannot be divided evenly among {mesh.tp_size} ranks")
                parameter.tp_axis = axis  # type: ignore[attr-defined]
    return lambda: auto_tp.register_replicated_grad_hooks(model)

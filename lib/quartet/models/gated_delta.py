"""Quartet's entry in the gated-delta layers (arXiv 2412.06464) of Qwen3.5 and Qwen3-Next.

Such a layer mixes tokens in two places: a short causal convolution, and a recurrence over a matrix
for each head. transformers has no interface for these, as it has for attention. A layer looks both
up as functions of its file, so they are replaced there by ones that defer to a `Recurrence` if the
call brings one. The projections, gates and norms stay the model's own.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class Convolution:
    """Applies a layer's convolution and its activation to one sequence of [tokens, channels]."""

    module: nn.Conv1d
    apply: Callable[[Tensor], Tensor]

    @property
    def reach(self) -> int:
        """Returns how many earlier tokens an output depends on."""
        return self.module.kernel_size[0] - 1


class DeltaInputs(NamedTuple):
    """Each tensor starts with the token axes. `q` and `k` may have fewer heads than `v`."""

    q: Tensor  # [..., heads, head size], like `k` and `v`
    k: Tensor
    v: Tensor
    log_decay: Tensor  # [..., heads], like `rate`. Where both are 0, the state stays as it is.
    rate: Tensor


# A rule takes inputs of [sequences, length], their initial states, and a chunk's length. It
# returns the outputs and the final states, which are [sequences, heads, key size, value size].
DeltaRule = Callable[[DeltaInputs, Tensor | None, int], tuple[Tensor, Tensor]]


class Recurrence(Protocol):
    """Decides which tokens of a packed row come before which. Tensors start with [tokens]."""

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor: ...

    def scan(self, layer: nn.Module, inputs: DeltaInputs, rule: DeltaRule) -> Tensor: ...


def step_in_place(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """Advances each state by a token: S = a S + b k (v - a S'k)'. Returns S'q / sqrt(size).

    Moving the states is most of a decode step's work, and transformers' form copies them often.
    """
    q, k, v, log_decay, rate = (tensor.float() for tensor in inputs)
    both = torch.stack([q, k], 2)
    both = both * (both.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    both = both[:, :, None].expand(-1, -1, v.shape[1] // k.shape[1], -1, -1).flatten(1, 2)
    q, k = both.unbind(2)
    states.mul_(log_decay.exp()[..., None, None])
    recalled, predicted = (both @ states).unbind(2)
    change = rate[..., None] * (v - predicted)
    states.addcmul_(k[..., None], change[:, :, None])
    output: Tensor = (recalled + (q * k).sum(-1, keepdim=True) * change) * q.shape[-1] ** -0.5
    return output.to(inputs.v.dtype)


def _convolve(original: Any, module: nn.Conv1d, x: Tensor, *arguments: Any, **options: Any) -> Any:
    if "quartet_layout" not in options:
        return original(module, x, *arguments, **options)

    def apply(row: Tensor) -> Any:
        return original(module, row.T[None], *arguments, activation=options["activation"])[0].T

    return options["quartet_recurrence"].convolve(x[0].T, Convolution(module, apply)).T[None]


def _scan(original: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    if q.dtype == torch.float32:
        # With flash-linear-attention installed, `original` calls a kernel that is for 16 bits.
        original = inspect.unwrap(original)
    if "quartet_layout" not in options:
        return original(q, k, v, **options)

    def rule(inputs: DeltaInputs, states: Tensor | None, chunk: int) -> Any:
        return original(
            *inputs[:3],
            g=inputs.log_decay,
            beta=inputs.rate,
            chunk_size=chunk,
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )

    inputs = DeltaInputs(*(t.squeeze(0) for t in (q, k, v, options["g"], options["beta"])))
    return options["quartet_recurrence"].scan(options["quartet_layer"], inputs, rule)[None], None


def _pass_layer(layer: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    """Adds the layer to its options, since the delta rule is not told which layer calls it."""
    if "quartet_layout" in options:
        return arguments, options | {"quartet_layer": layer}
    return None


def take_over_gated_delta_layers(model: nn.Module) -> None:
    """Routes the layers through a `Recurrence`. Calls without a layout still run as before."""
    entries: dict[str, Any] = {
        "causal_conv1d_forward": _convolve,
        "torch_chunk_gated_delta_rule": _scan,
    }
    for layer in model.modules():
        if not type(layer).__name__.endswith("GatedDeltaNet"):
            continue
        layer.register_forward_pre_hook(_pass_layer, with_kwargs=True)
        source = vars(sys.modules[type(layer).__module__])
        for name, entry in entries.items():
            if getattr(source[name], "func", None) is not entry:
                source[name] = partial(entry, source[name])

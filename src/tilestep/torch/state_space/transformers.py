"""The Mamba, Mamba-2 and gated DeltaNet layers of Hugging Face's transformers.

Each such layer holds its own wrapper of every function that has a fast kernel on CUDA, so that `kernelize` can replace
it for one model. Ours go there in the same way. They have the signatures of the functions that they stand in for.
Pickled models name them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilestep.torch.routes import needs_gradient
from tilestep.torch.state_space.operators import causal_conv, linear_attention, runs_natively, selective_scan

_LAYER_NAMES = ("MambaMixer", "Mamba2Mixer", "GatedDeltaNet")
_SCANS = {"selective_scan_fn", "mamba_chunk_scan_combined", "chunk_gated_delta_rule"}
_PACKED = ("seq_idx", "cu_seqlens")  # keywords that lay several sequences end to end
_ACTIVATIONS = (None, "silu", "swish")
_STAND_INS: dict[str, Callable[..., Any]] = {}


def take_layers(model: nn.Module) -> None:
    for layer in filter(_is_layer, model.modules()):
        for name, wrapper in ({} if _obstacle(layer) else _wrappers(layer)).items():
            if name in _STAND_INS and _is_free(wrapper):
                wrapper.forward = MethodType(_STAND_INS[name], wrapper)


def report(model: nn.Module) -> Iterator[tuple[str, str, bool, str]]:
    """For each layer, its name and kind, whether it is taken, and why."""
    for name, layer in model.named_modules():
        if _is_layer(layer):
            is_taken = any(_forward_of(wrapper) in _STAND_INS.values() for wrapper in _wrappers(layer).values())
            obstacle = _obstacle(layer) or (None if is_taken else "accelerate was not called on it")
            devices = {parameter.device.type for parameter in layer.parameters()} - {"cpu"}
            manner = f"but it runs its own code while it is on {devices.pop()}" if devices else "it runs on tilestep"
            yield name, type(layer).__name__, not obstacle, obstacle or manner


def _is_layer(module: nn.Module) -> bool:
    """It is known by its name too, so that `report` can say why one without hooks is left."""
    is_theirs = type(module).__module__.startswith("transformers") and type(module).__name__.endswith(_LAYER_NAMES)
    return is_theirs or not _SCANS.isdisjoint(_wrappers(module))


def _wrappers(module: nn.Module) -> dict[str, Any]:
    return {wrapper.kernel_layer_name: wrapper for wrapper in vars(module).get("_kernel_funcs", {}).values()}


def _obstacle(layer: nn.Module) -> str | None:
    if not (scans := [wrapper for name, wrapper in _wrappers(layer).items() if name in _SCANS]):
        return "it has no hook for its scan, as it has in transformers 5.23 with the kernels package installed"
    if not all(map(_is_free, scans)):
        return "another kernel has been put in its place"
    return None


def _is_free(wrapper: Any) -> bool:
    return _forward_of(wrapper) in (type(wrapper).forward, *_STAND_INS.values())


def _forward_of(wrapper: Any) -> Any:
    return getattr(wrapper.forward, "__func__", None)


def _stands_in(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Where the function gives NotImplemented, or the call is not one for the CPU's kernels, the original runs."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def forward(wrapper: Any, *args: Any, **keywords: Any) -> Any:
            tensors = [x for x in (*args, *keywords.values()) if isinstance(x, Tensor)]
            is_ours = runs_natively(*tensors) and all(keywords.get(name) is None for name in _PACKED)
            if is_ours and (result := function(*args, **keywords)) is not NotImplemented:
                return result
            # Under torch.compile, the wrapper is the library's own, which would dispatch here again.
            return type(wrapper).forward(None, *args, **keywords)

        _STAND_INS.update(dict.fromkeys(names, forward))
        return forward

    return register


def _is_differentiated(*tensors: Tensor | None) -> bool:
    """A state that is updated in place cannot also be kept for the backward pass."""
    return needs_gradient([x for x in tensors if x is not None])


@_stands_in("causal_conv1d_fn")
def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Any:
    if activation not in _ACTIVATIONS:
        return NotImplemented
    return causal_conv(hidden_states, weight, bias, None, activation, dilation)[0]


@_stands_in("causal_conv1d_update")
def convolve_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Any:
    if activation not in _ACTIVATIONS or _is_differentiated(hidden_states, conv_state, weight, bias):
        return NotImplemented
    y, state = causal_conv(hidden_states, weight, bias, conv_state, activation)
    conv_state.copy_(state)
    return y


@_stands_in("selective_scan_fn")
def mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    return selective_scan(hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)


@_stands_in("selective_state_update")
def mamba_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    """Of either Mamba. The second's has an axis for heads, along whose channels its parameters are broadcast."""
    if _is_differentiated(state, hidden_states, dt, A, B, C, D, dt_bias, z):
        return NotImplemented
    if hidden_states.dim() == 2:
        u, delta, b, c, gate = (x if x is None else x[..., None] for x in (hidden_states, dt, B, C, z))
        y, last = selective_scan(u, delta, A, b, c, D, gate, dt_bias, dt_softplus, True, state=state)  # type: ignore[arg-type]
        state.copy_(last)
        return y[..., 0]
    if z is not None or any(x is not None and x.stride(-1) for x in (dt, A, A[..., 0], D, dt_bias)):
        return NotImplemented
    skip, bias = (x if x is None else x[:, 0] for x in (D, dt_bias))
    x, delta = hidden_states[:, None], dt[:, None, :, 0]
    y, last = _mamba2(x, _time_step(delta, bias, dt_softplus), A[:, 0, 0], B[:, None], C[:, None], skip, state)
    state.copy_(last)
    return y[:, 0].to(hidden_states.dtype)


@_stands_in("mamba_chunk_scan_combined")
def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    delta = _time_step(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    y, state = _mamba2(hidden_states, delta, A, B, C, D, _kept(initial_states))
    return (y, state) if return_final_states else y


def _time_step(dt: Tensor, bias: Tensor | None, is_softened: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if is_softened else dt


def _mamba2(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gated linear attention, whose state is transposed."""
    x, delta = x.float(), delta.float()
    y, last = linear_attention(
        C.float(), B, x * delta[..., None], A * delta, None, state if state is None else state.mT, 1
    )
    return y if D is None else torch.addcmul(y, x, D[:, None]), last.mT


def _kept(state: Tensor | None) -> Tensor | None:
    """The cache will overwrite its own, which the backward pass needs."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


@_stands_in("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule")
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    q, k = (_unit(x.float()) if use_qk_l2norm_in_kernel else x for x in (query, key))
    y, state = linear_attention(q, k, value, g, beta, _kept(initial_state))
    return y.to(query.dtype), state if output_final_state else None


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

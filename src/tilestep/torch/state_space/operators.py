"""The state-space operators on tensors. Each means what its namesake in `tilestep` does, and has gradients."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilestep.graph.state_space.functions import call, free_axes
from tilestep.torch.differentiable import Differentiable
from tilestep.torch.routes import DIRECT, needs_gradient, route_of
from tilestep.torch.state_space import reference


def _plain(given: Mapping[str, Tensor], name: str, is_turned: bool, *options: Any) -> tuple[Tensor, Tensor]:
    y, state = getattr(reference, name)(**given, **dict(options))
    return y.mT if is_turned else y, state


_FUSED = Differentiable(call, _plain, varying=lambda inputs, threads, wanted, name, *_: free_axes(inputs, name))


def _run(tensors: Mapping[str, Any], name: str, is_turned: bool, *options: Hashable) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():  # which would unroll the plain loop
        return torch.compiler.disable(_run)(tensors, name, is_turned, *options)
    given = {key: x for key, x in tensors.items() if x is not None}
    for key, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{key} has type {type(x).__name__}; expected a tensor")
    present = [*given.values()]
    # To the graph an empty result is a constant, which could not be differentiated.
    is_native = runs_natively(*present) and (present[0].numel() or not needs_gradient(present))
    y, state = (_FUSED if is_native else _plain)(given, name, is_turned, *options)
    return y.mT if is_turned else y, state


def runs_natively(*tensors: Tensor) -> bool:
    return tensors[0].is_cpu and route_of(tensors) == DIRECT


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    state: Tensor | None = None,
) -> Any:
    """Mamba's scan, as `tilestep.selective_scan`."""
    given = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias, "state": state}
    y, last = _run(given, "selective_scan", True, ("delta_softplus", bool(delta_softplus)))
    return (y, last) if return_last_state else y


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the last state, as `tilestep.linear_attention`."""
    given = {"q": q, "k": k, "v": v, "decay": decay, "beta": beta, "state": state}
    return _run(given, "linear_attention", False, ("scale", None if scale is None else float(scale)))


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """The output and the next state, as `tilestep.causal_conv`."""
    is_channels_last = isinstance(x, Tensor) and x.dim() == 3 and x.stride(1) < x.stride(2)
    options = ("activation", activation), ("dilation", operator.index(dilation))
    return _run({"x": x, "weight": weight, "bias": bias, "state": state}, "causal_conv", is_channels_last, *options)

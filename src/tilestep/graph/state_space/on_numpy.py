"""The state-space operators on NumPy's arrays."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any

from tilestep.graph.graph import build
from tilestep.graph.state_space.functions import call, free_axes
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.plan import run_into
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout, Program


def _build(inputs: Mapping[str, Layout], *details: Any) -> Program:
    return build(lambda given: dict(zip(("y", "state"), call(given, *details), strict=True)), inputs)


_PLANNER = Planner(_build, varying=lambda inputs, name, *_: free_axes(inputs, name))


def _run(arrays: Mapping[str, Any], name: str, is_turned: bool, *options: Hashable) -> tuple[Array, Array]:
    given = {key: x for key, x in arrays.items() if x is not None}
    kind = name, is_turned, options, *given
    results = _PLANNER.recent[kind](*given.values())
    if type(results) is not tuple:
        given = {key: as_array(x, key) for key, x in given.items()}
        plan = _PLANNER.plan({key: Layout.of(x) for key, x in given.items()}, name, is_turned, *options, kind=kind)
        results = run_into(plan, list(given.values()), None)
    y, state = results
    return y.transpose(0, 2, 1) if is_turned else y, state


def selective_scan(
    u: Any,
    delta: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    state: Any = None,
) -> Any:
    """Mamba's scan. At each step, `h = exp(delta A) h + delta u B` and `y = (C . h + D u) silu(z)`.

    `delta` first has `delta_bias` added, and then goes through softplus if that is asked for. `u`, `delta`, `z` and
    the output are (batch, channels, steps), `A` is (channels, size), and `state` is (batch, channels, size). `B` and
    `C` are (batch, size, steps), (batch, groups, size, steps), or shaped like `A`.
    """
    arrays = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias, "state": state}
    y, last = _run(arrays, "selective_scan", True, ("delta_softplus", bool(delta_softplus)))
    return (y, last) if return_last_state else y


def linear_attention(
    q: Any, k: Any, v: Any, decay: Any = None, beta: Any = None, state: Any = None, scale: float | None = None
) -> tuple[Array, Array]:
    """The output and the last state. At each step, `S = exp(decay) S`, then `S += outer(k, u)` and `y = scale q S`.

    `u` is `v`, or with `beta` the delta rule's `beta (v - k S)`. `q`, `k`, `v` and the output are (batch, steps, heads,
    width), and `state` is (batch, heads, key width, value width). `decay` has a number for each head or each key, and
    `beta` one for each head. `scale` is by default one over the square root of the key width.
    """
    arrays = {"q": q, "k": k, "v": v, "decay": decay, "beta": beta, "state": state}
    return _run(arrays, "linear_attention", False, ("scale", None if scale is None else float(scale)))


def causal_conv(
    x: Any, weight: Any, bias: Any = None, state: Any = None, activation: str | None = None, dilation: int = 1
) -> tuple[Array, Array]:
    """The output and the next state of a depthwise convolution that looks only at the present and the past.

    `x` and the output are (batch, channels, steps), and `weight` is (channels, taps). `state` holds the steps before
    `x`, at least `(taps - 1) * dilation` of them; they are zeros by default. `activation` is None or "silu".
    """
    x = as_array(x, "x")
    is_channels_last = x.ndim == 3 and abs(x.strides[1]) < abs(x.strides[2])
    options = ("activation", activation), ("dilation", operator.index(dilation))
    return _run({"x": x, "weight": weight, "bias": bias, "state": state}, "causal_conv", is_channels_last, *options)

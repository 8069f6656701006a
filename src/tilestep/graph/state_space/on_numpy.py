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


def _run(details: tuple[Hashable, ...], names: str, *arrays: Any) -> tuple[Array, ...]:
    """A step of a small model takes as long as a few dicts would, so `names` is split only to plan."""
    kind, present = (details, *map(type, arrays)), [x for x in arrays if x is not None]
    if type(results := _PLANNER.recent[kind](*present)) is tuple:
        return results
    given = {name: as_array(x, name) for name, x in zip(names.split(), arrays, strict=True) if x is not None}
    plan = _PLANNER.plan({name: Layout.of(x) for name, x in given.items()}, *details, kind=kind)
    return run_into(plan, list(given.values()), None)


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
    details = "selective_scan", True, ("delta_softplus", bool(delta_softplus))
    y, last = _run(details, "u delta A B C D z delta_bias state", u, delta, A, B, C, D, z, delta_bias, state)
    return (y.swapaxes(1, 2), last) if return_last_state else y.swapaxes(1, 2)


def linear_attention(
    q: Any, k: Any, v: Any, decay: Any = None, beta: Any = None, state: Any = None, scale: float | None = None
) -> tuple[Array, Array]:
    """The output and the last state. At each step, `S = exp(decay) S`, then `S += outer(k, u)` and `y = scale q S`.

    `u` is `v`, or with `beta` the delta rule's `beta (v - k S)`. `q`, `k`, `v` and the output are (batch, steps, heads,
    width), and `state` is (batch, heads, key width, value width). `decay` has a number for each head or each key, and
    `beta` one for each head. `scale` is by default one over the square root of the key width.
    """
    details = "linear_attention", False, ("scale", None if scale is None else float(scale))
    return _run(details, "q k v decay beta state", q, k, v, decay, beta, state)  # type: ignore[return-value]


def causal_conv(
    x: Any, weight: Any, bias: Any = None, state: Any = None, activation: str | None = None, dilation: int = 1
) -> tuple[Array, Array]:
    """The output and the next state of a depthwise convolution that looks only at the present and the past.

    `x` and the output are (batch, channels, steps), and `weight` is (channels, taps). `state` holds the steps before
    `x`, at least `(taps - 1) * dilation` of them; they are zeros by default. `activation` is None or "silu".
    """
    x = as_array(x, "x")
    is_channels_last = x.ndim == 3 and abs(x.strides[1]) < abs(x.strides[2])
    details = "causal_conv", is_channels_last, ("activation", activation), ("dilation", operator.index(dilation))
    y, last = _run(details, "x weight bias state", x, weight, bias, state)
    return y.swapaxes(1, 2) if is_channels_last else y, last

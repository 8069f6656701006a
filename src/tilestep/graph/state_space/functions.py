"""The state-space operators on the graph's arrays. `on_numpy` says what each computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tilestep.language as ts
from tilestep.graph.array import Array, elementwise
from tilestep.graph.convolution import windows
from tilestep.graph.functions import broadcast_to, concatenate, einsum, exp, fma, moveaxis, softplus, stack, zeros
from tilestep.graph.scan import scan
from tilestep.graph.state_space.attention import CHUNK, by_chunks, by_steps
from tilestep.ir.symbols import advice
from tilestep.ir.types import DType, float32, float64, is_float

_STATE_WORTH_CHUNKS = 64 * 64


def _state_type(**arrays: Array | None) -> DType:
    given = {name: x for name, x in arrays.items() if x is not None}
    for name, x in given.items():
        if not is_float(x.dtype):
            raise TypeError(f"{name} has type {x.dtype}; expected floats")
    return float64 if any(x.dtype == float64 for x in given.values()) else float32


def _require(name: str, x: Array | None, meaning: str, *shapes: Sequence[Any]) -> None:
    """None in a shape stands for any size."""

    def fits(shape: Sequence[Any]) -> bool:
        return len(shape) == len(own) and all(n is None or n == size for n, size in zip(shape, own, strict=True))

    if x is not None and (own := x.shape) is not None and not any(map(fits, shapes)):
        wanted = " or ".join(f"({', '.join('any' if n is None else f'{n}' for n in shape)})" for shape in shapes)
        raise ValueError(f"{name} has shape ({', '.join(f'{n}' for n in own)}); expected {meaning}: {wanted}")


def _repeated(x: Array, axis: int, count: int) -> Array:
    """Each position along the axis several times over, so that there are `count`."""
    before, own, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if own == count:
        return x
    return broadcast_to(x.along(axis + 1, None), (*before, own, count // own, *after)).reshape(*before, count, *after)


def selective_scan(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    delta_softplus: bool = False,
    state: Array | None = None,
) -> tuple[Array, Array]:
    """The output and the last state."""
    wide = _state_type(u=u, delta=delta, A=A, B=B, C=C, D=D, z=z, delta_bias=delta_bias, state=state)
    _require("u", u, "(batch, channels, steps)", (None, None, None))
    batch, channels, steps = u.shape
    _require("A", A, "(channels, state size)", (channels, None))
    size = A.shape[1]
    for name, x in (("delta", delta), ("z", z)):
        _require(name, x, "that of u", u.shape)
    for name, x in (("D", D), ("delta_bias", delta_bias)):
        _require(name, x, "(channels)", (channels,))
    _require("state", state, "(batch, channels, state size)", (batch, channels, size))
    for name, x in (("B", B), ("C", C)):
        meaning = "(batch, state size, steps), (batch, groups, state size, steps) or that of A"
        _require(name, x, meaning, (batch, size, steps), (batch, None, size, steps), A.shape)
        if x.ndim == 4 and (x.shape[1] == 0 or channels % x.shape[1] != 0):
            raise ValueError(f"{name} has {x.shape[1]} groups, which do not divide {channels} channels")
    groups = math.lcm(*[x.shape[1] for x in (B, C) if x.ndim == 4])
    grouped = groups, channels // groups
    xs = {
        name: x.reshape(batch, *grouped, steps) for name, x in (("u", u), ("delta", delta), ("z", z)) if x is not None
    }
    fixed = {name: x.reshape(grouped) for name, x in (("D", D), ("bias", delta_bias)) if x is not None}
    for name, x in (("A", A), ("B", B), ("C", C)):
        if x.ndim == 2:
            fixed[name] = x.reshape(*grouped, size)
        else:
            xs[name] = _repeated(x if x.ndim == 4 else x[:, None], 1, groups)[:, :, None]

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        x = {name: each.astype(wide) for name, each in (*fixed.items(), *zip(xs, row, strict=True))}
        delta = x["delta"] + x["bias"] if "bias" in x else x["delta"]
        delta = softplus(delta) if delta_softplus else delta
        h = fma(exp(delta[..., None] * x["A"]), carry[0], (delta * x["u"])[..., None] * x["B"])
        y = einsum("...n,...n->...", h, x["C"])
        y = y + x["D"] * x["u"] if "D" in x else y
        return [h], [(y * elementwise(ts.silu, x["z"]) if "z" in x else y).astype(u.dtype)]

    first = zeros((batch, channels, size), wide) if state is None else state.astype(wide)
    (last,), (y,) = scan(step, [first.reshape(batch, *grouped, size)], [moveaxis(x, -1, 0) for x in xs.values()])
    return y.reshape(steps, batch, channels).transpose(1, 2, 0), last.reshape(batch, channels, size)


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    decay: Array | None = None,
    beta: Array | None = None,
    state: Array | None = None,
    scale: Any = None,
    every_state: bool = False,
) -> tuple[Array, ...]:
    """The output, the last state and, if asked, the state after each step."""
    wide = _state_type(q=q, k=k, v=v, decay=decay, beta=beta, state=state)
    _require("q", q, "(batch, steps, heads, key width)", (None,) * 4)
    batch, steps, query_heads, keys = q.shape
    _require("k", k, "(batch, steps, heads, key width)", (batch, steps, None, keys))
    _require("v", v, "(batch, steps, heads, value width)", (batch, steps, None, None))
    heads, values = v.shape[2:]
    few, many = sorted((query_heads, heads))
    if min(few, k.shape[2]) == 0 or heads % k.shape[2] != 0 or many % few != 0:
        counts = f"{query_heads}, {k.shape[2]} and {heads}"
        raise ValueError(
            f"q, k and v have {counts} heads; those of k must divide v's, and of q's and v's one the other"
        )
    each_head = batch, steps, heads
    _require("decay", decay, "a number for each head of v, or for each key of one", each_head, (*each_head, keys))
    _require("beta", beta, "a number for each head of v, or one for all", each_head, (batch, steps, 1))
    _require("state", state, "(batch, heads, key width, value width)", (batch, heads, keys, values))
    xs = {"q": _repeated(q, 2, many).reshape(*each_head, many // heads, keys), "k": _repeated(k, 2, heads), "v": v}
    xs |= {name: x for name, x in (("decay", decay), ("beta", beta)) if x is not None}
    first = zeros((batch, heads, keys, values), wide) if state is None else state.astype(wide)
    scale = 1 / math.sqrt(max(1, keys)) if scale is None else scale
    is_long = advice(lambda steps: bool(steps >= 4 * CHUNK), steps)
    if is_long and keys * values >= _STATE_WORTH_CHUNKS and not every_state and (decay is None or decay.ndim == 3):
        y, last, *states = by_chunks(first, scale, **xs)
    else:
        y, last, *states = by_steps(first, scale, every_state, **xs)
    return y.reshape(batch, steps, many, values), last, *states


def causal_conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> tuple[Array, Array]:
    """The output and the next state."""
    wide = _state_type(x=x, weight=weight, bias=bias, state=state)
    _require("x", x, "(batch, channels, steps)", (None, None, None))
    batch, channels, steps = x.shape
    _require("weight", weight, "(channels, taps)", (channels, None))
    _require("bias", bias, "(channels)", (channels,))
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; expected None, 'silu' or 'swish'")
    if (taps := int(weight.shape[1])) < 1 or dilation < 1:
        raise ValueError(f"a filter has {taps} taps, {dilation} apart; both must be at least 1")
    reach = (taps - 1) * dilation
    _require("state", state, "(batch, channels, earlier steps)", (batch, channels, None))
    past = zeros((batch, channels, reach), x.dtype) if state is None else state
    if past.shape[2] < reach:
        raise ValueError(
            f"state holds {past.shape[2]} steps; expected at least (taps - 1) * dilation, which is {reach}"
        )
    joined = concatenate([past, x], 2)
    if steps == 0:
        return x, past
    seen = windows(joined, [taps], [1], [dilation], [(0, 0)])[:, :, past.shape[2] - reach :]
    by_tap = stack([weight[:, tap].astype(wide) for tap in range(taps)])  # a copy, whose channels fill vectors
    y = (seen.astype(wide) * by_tap.T[:, None]).sum(-1)
    y = y if bias is None else y + bias.astype(wide)[:, None]
    return (elementwise(ts.silu, y) if activation else y).astype(x.dtype), joined[:, :, steps:].astype(past.dtype)


def call(given: Mapping[str, Array], name: str, is_turned: bool, *options: Any) -> list[Array]:
    """For an adapter, whose results are dense. One that `is_turned` has the last two axes of its output swapped."""
    y, state = _FUNCTIONS[name](**given, **dict(options))
    return [y.transpose(0, 2, 1) if is_turned else y, state]


def free_axes(given: Mapping[str, Any], name: str) -> dict[str, tuple[int, ...]]:
    """Those of the batch and of time, which a plan may leave free."""
    time = 1 if name == "linear_attention" else -1
    ranks = {key: len(x.shape) for key, x in given.items()}
    return {key: (0,) if key == "state" else (0, time % rank) for key, rank in ranks.items() if rank > 2}


_FUNCTIONS: dict[str, Callable[..., tuple[Array, ...]]] = {
    function.__name__: function for function in (selective_scan, linear_attention, causal_conv)
}

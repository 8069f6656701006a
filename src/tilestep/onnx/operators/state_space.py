"""Linear attention and its convolution. Each function also takes the attributes of ONNX Runtime's own version."""

from __future__ import annotations

import tilestep.graph as g
from tilestep.graph import Array, state_space
from tilestep.onnx.operators.signature import chosen

_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def _in_heads(name: str, x: Array, heads: int) -> Array:
    if x.ndim != 3 or heads < 1 or x.shape[2] == 0 or x.shape[2] % heads != 0:
        raise ValueError(f"its {name} has shape {x.shape}; expected (batch, steps, {heads} heads * width)")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def _refuse_window(state_window: int) -> None:
    if state_window:
        raise g.Unsupported("it keeps a window of states")


def LinearAttention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint, which changes no result
    state_window: int = 0,
    output_count: int,
) -> tuple[Array, ...]:
    _refuse_window(state_window)
    wanted = chosen(_RULES, update_rule, "update_rule")
    for name, x, is_wanted in zip(("decay", "beta"), (decay, beta), wanted, strict=True):
        if is_wanted != (x is not None):
            raise ValueError(f"the rule {update_rule!r} {'needs' if is_wanted else 'takes no'} {name}")
    heads = v_num_heads or kv_num_heads
    q, v = _in_heads("query", query, q_num_heads), _in_heads("value", value, heads)
    k = _in_heads("key", key, key.shape[-1] // q.shape[3])  # ONNX Runtime lets heads share keys
    if decay is not None and decay.shape[2:] != (heads,):
        decay = _in_heads("decay", decay, heads)
    y, *states = state_space.linear_attention(q, k, v, decay, beta, past_state, scale or None, output_count > 2)
    dtype = (query if past_state is None else past_state).dtype
    return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]), *[state.astype(dtype) for state in states]


def CausalConvWithState(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> tuple[Array, Array]:
    _refuse_window(state_window)
    if ndim != 1 or x.ndim > 3:
        raise g.Unsupported("its input has more than three axes")
    if weight.ndim != 3 or weight.shape[1] != 1:
        raise ValueError(f"its weight has shape {weight.shape}; expected (channels, 1, taps)")

    def turned(array: Array) -> Array:
        return array.transpose(0, 2, 1) if channels_last else array

    past, reach = None if past_state is None else turned(past_state), (weight.shape[2] - 1) * dilation
    if past is not None and past.shape[2:] != (reach,):
        raise ValueError(f"its state has shape {past.shape}; expected (batch, channels, {reach})")
    function = None if activation == "none" else activation
    y, state = state_space.causal_conv(turned(x), weight[:, 0], bias, past, function, dilation)
    return turned(y), turned(state)

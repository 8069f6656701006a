"""Each operator's published definition, as a loop of PyTorch's operations. Given float64, it is the reference."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def _state_type(*tensors: Tensor | None) -> torch.dtype:
    return torch.float64 if any(x is not None and x.dtype == torch.float64 for x in tensors) else torch.float32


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
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Algorithm 2 of Gu and Dao, "Mamba: Linear-Time Sequence Modeling with Selective State Spaces"."""
    wide, (batch, channels, steps) = _state_type(u, delta, A, B, C, D, z, delta_bias, state), u.shape
    x, delta = u.to(wide), delta.to(wide) + (0 if delta_bias is None else delta_bias[:, None])
    delta = torch.logaddexp(delta, delta.new_zeros(())) if delta_softplus else delta

    def by_step(matrix: Tensor) -> tuple[Tensor, ...]:
        return (matrix[None],) * steps if matrix.dim() == 2 else matrix.unsqueeze(1).flatten(1, -3).unbind(-1)

    def by_channel(rows: Tensor) -> Tensor:
        return rows.repeat_interleave(channels // rows.shape[1], 1)

    h, ys = x.new_zeros(batch, *A.shape) if state is None else state.to(wide), [x[..., :0]]
    for x_t, delta_t, b, c in zip(x.unbind(-1), delta.unbind(-1), by_step(B), by_step(C), strict=True):
        h = torch.exp(delta_t[..., None] * A) * h + (delta_t * x_t)[..., None] * by_channel(b)
        ys.append((h * by_channel(c)).sum(-1, keepdim=True))
    y = torch.cat(ys, -1) + (0 if D is None else D[:, None] * x)
    return (y if z is None else y * functional.silu(z.to(wide))).to(u.dtype), h


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """ONNX's LinearAttention."""
    wide, (batch, steps, heads, values) = _state_type(q, k, v, decay, beta, state), v.shape
    many, keys = max(heads, q.shape[2]), q.shape[3]
    queries = q.to(wide).repeat_interleave(many // q.shape[2], 2).unflatten(2, (heads, many // heads)).unbind(1)
    ks, vs = k.to(wide).repeat_interleave(heads // k.shape[2], 2).unbind(1), v.to(wide).unbind(1)
    state = v.new_zeros(batch, heads, keys, values, dtype=wide) if state is None else state.to(wide)
    ys = [state.new_zeros(batch, 0, many, values)]
    for step in range(steps):
        key, update = ks[step][..., None], vs[step]
        if decay is not None:
            state = state * decay[:, step].to(wide).exp().unsqueeze(-1).flatten(2)[..., None]
        if beta is not None:
            update = beta[:, step, :, None] * (update - (key * state).sum(2))
        state = state + key * update[:, :, None]
        ys.append((queries[step][..., None] * state[:, :, None]).sum(3).flatten(1, 2)[:, None])
    return (torch.cat(ys, 1) * (max(1, keys) ** -0.5 if scale is None else scale)).to(q.dtype), state


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """ONNX's CausalConvWithState."""
    wide, reach, steps = _state_type(x, weight, bias, state), (weight.shape[1] - 1) * dilation, x.shape[2]
    past = x.new_zeros(*x.shape[:2], reach) if state is None else state
    joined = torch.cat([past.to(wide), x.to(wide)], 2)
    starts = range(past.shape[2] - reach, past.shape[2] + 1, dilation)
    y = (torch.stack([joined[..., start : start + steps] for start in starts], -1) * weight[:, None]).sum(-1)
    y = y if bias is None else y + bias[:, None]
    return (functional.silu(y) if activation else y).to(x.dtype), joined[..., steps:].to(past.dtype)

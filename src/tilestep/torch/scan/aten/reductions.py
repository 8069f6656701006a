"""Reductions and normalisations, whose first operand has been given the type to compute in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.torch.scan.aten.elementwise import Table


def _axes(x: Array, dim: Any) -> Any:
    return None if dim is None or dim == [] or not x.ndim else dim


def _variance(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    centred = x - x.mean(_axes(x, dim), True)
    count = g.asarray(math.prod([x.shape[axis] for axis in x.axes(_axes(x, dim))])).astype(x.dtype)
    return (centred * centred).sum(_axes(x, dim), keepdim) / (count - (1 if correction is None else correction))


def _root(x: Array) -> Array:
    """With a slope of 0 at 0."""
    return g.where(x == 0, 0, g.sqrt(g.where(x == 0, 1, x)))


def _norm(x: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    if isinstance(ord, Array) or ord not in (1, 2, math.inf):
        raise g.Unsupported(f"tilestep lacks the norm of order {ord}")
    if ord == 2:
        return _root((x * x).sum(_axes(x, dim), keepdim))
    return (Array.sum if ord == 1 else Array.max)(abs(x), _axes(x, dim), keepdim)


def _shift(x: Array, dim: Any) -> Array:
    return g.stop_gradient(x).max(dim, True)


def _softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    powers = g.exp(x - _shift(x, dim))
    return powers * (1 / powers.sum(dim, True))


def _log_softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    shifted = x - _shift(x, dim)
    return shifted - g.log(g.exp(shifted).sum(dim, True))


def _logsumexp(x: Array, dim: Any, keepdim: bool = False) -> Array:
    shift = g.where(abs(_shift(x, dim)) == math.inf, 0, _shift(x, dim))
    total = g.log(g.exp(x - shift).sum(dim, keepdim))
    return total + shift.reshape(total.shape)


def _standardised(x: Array, axes: Any, epsilon: float) -> tuple[Array, Array, Array]:
    mean = x.mean(axes, True)
    scale = 1 / g.sqrt(((x - mean) * (x - mean)).mean(axes, True) + epsilon)
    return (x - mean) * scale, mean, scale


def affine(x: Array, weight: Array | None, bias: Array | None, trailing: int = 0) -> Array:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread].astype(x.dtype)
    return x if bias is None else x + bias[spread].astype(x.dtype)


def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    y, *statistics = _standardised(x, range(-len(shape), 0), eps)
    return affine(y, weight, bias), *statistics


def _group_norm(x: Array, weight: Any, bias: Any, *rest: Any) -> tuple[Array, ...]:
    *_, groups, eps = rest
    y, *statistics = _standardised(x.reshape(x.shape[0], groups, -1, *x.shape[2:]), range(2, x.ndim + 1), eps)
    return affine(y.reshape(x.shape), weight, bias, x.ndim - 2), *[each.reshape(-1, groups) for each in statistics]


def _batch_norm(x: Array, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    if training and mean is not None:
        raise g.Unsupported("it updates a batch normalisation's running statistics")
    if training:
        y = _standardised(x, [0, *range(2, x.ndim)], rest[-1])[0]
    else:
        y = affine(affine(x, None, -mean, x.ndim - 2), 1 / g.sqrt(variance + rest[-1]), None, x.ndim - 2)
    return affine(y, weight, bias, x.ndim - 2), g.zeros(0), g.zeros(0)


def _safe_softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    is_masked = _shift(x, dim) == -math.inf
    return g.where(is_masked, 0, _softmax(g.where(is_masked, 0, x), dim))


def _attention(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> tuple[Array, Array]:
    scores = g.einsum("bhqd,bhkd->bhqk", q, k) * (float(q.shape[-1]) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = g.where(g.arange(k.shape[2]) <= g.arange(q.shape[2])[:, None], scores, -math.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    return g.matmul(_safe_softmax(scores, -1), v), _logsumexp(scores, -1)


def _weight_norm(direction: Array, gain: Array, dim: int = 0) -> tuple[Array, Array]:
    norm = _norm(direction, 2, [axis for axis in range(direction.ndim) if axis != dim], True)
    return direction * (gain / norm), norm


REDUCTIONS: Table = {
    "_weight_norm_interface": _weight_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_log_softmax": _log_softmax,
    "_safe_softmax": _safe_softmax,
    "_softmax": _softmax,
    "all": lambda x, dim=None, keepdim=False: x.astype(bool).min(_axes(x, dim), keepdim),
    "amax": lambda x, dim=None, keepdim=False: x.max(_axes(x, dim), keepdim),
    "amin": lambda x, dim=None, keepdim=False: x.min(_axes(x, dim), keepdim),
    "any": lambda x, dim=None, keepdim=False: x.astype(bool).max(_axes(x, dim), keepdim),
    "cumsum": lambda x, dim, dtype=None: g.cumsum(x, dim),
    "glu": lambda x, dim=-1: (
        x.along(dim, slice(x.shape[dim] // 2)) * g.sigmoid(x.along(dim, slice(x.shape[dim] // 2, None)))
    ),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "mean": lambda x, dim=None, keepdim=False, dtype=None: x.mean(_axes(x, dim), keepdim),
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "prod": lambda x, dim=None, keepdim=False, dtype=None: x.prod(_axes(x, dim), keepdim),
    "std": lambda *args, **kwargs: _root(_variance(*args, **kwargs)),
    "sum": lambda x, dim=None, keepdim=False, dtype=None: x.sum(_axes(x, dim), keepdim),
    "var": _variance,
}

"""Products, views, indexing and making tensors. Only their results are converted."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.graph.index_map import regrouped
from tilestep.graph.views import Reshape, unviewed
from tilestep.ir import types as t
from tilestep.torch.scan.aten.elementwise import Table, scaled
from tilestep.torch.scan.aten.reductions import affine


def _position(find: Callable[..., Array], x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    if dim is None or not x.ndim:
        return find(x.reshape(-1), 0).reshape([1] * x.ndim * keepdim)
    return find(x, dim, keepdim)


def _extreme(reduce: Callable[..., Array], find: Any, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return reduce(x)
    index = find(x, dim, True)
    positions = g.arange(x.shape[dim])[(..., *[None] * (x.ndim - 1 - x.axis(dim)))]
    values = g.where(positions == index, x, x.dtype.type(0)).sum(dim, keepdim)  # only the first of a tie has a gradient
    return values, index.reshape(values.shape)


def _leading(x: Array) -> list[int]:
    """The axes that PyTorch merged into the first, to have a product with fewer of them."""
    source, index = unviewed(x.value)
    if not isinstance(source.operator, Reshape) or index.steps[0] != (0, 1) or x.shape[0] != source.shape[0]:
        return [x.shape[0]]
    shape = source.inputs[0].shape
    merged, parts = regrouped(shape, source.shape)[0]
    return [shape[axis] for axis in merged] if len(parts) == 1 else [x.shape[0]]


def _mm(a: Array, b: Array) -> Array:
    """The batch keeps its own axes, along which a schedule can divide the work."""
    leading = max(_leading(a), _leading(b if b.ndim == 3 else a), key=len)
    a, b = a.reshape(*leading, *a.shape[1:]), b.reshape(*leading, *b.shape[1:]) if b.ndim == 3 else b
    y = g.matmul(a, b)
    return y.reshape(math.prod(leading), *y.shape[len(leading) :])


def _addmm(bias: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    product = scaled(_mm(a, b) if b.ndim > 1 else g.matmul(a, b), alpha)
    return product if type(beta) in (int, float) and beta == 0 else product + scaled(bias, beta)


def _convolution(x: Array, w: Array, bias: Any, *options: Any) -> Array:
    strides, padding, dilations, transposed, extra, groups = options
    strides, padding, dilations, extra = [
        n * (x.ndim - 2) if len(n) == 1 else n for n in (strides, padding, dilations, extra)
    ]
    if transposed:
        y = g.conv_transpose(
            x, w, strides, dilations, [(n, n - more) for n, more in zip(padding, extra, strict=True)], groups
        )
    else:
        y = g.conv(x, w, strides, dilations, [(n, n) for n in padding], groups)
    return affine(y, None, bias, x.ndim - 2)


def _pad(mode: str, x: Array, widths: Sequence[int], value: Any = 0) -> Array:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return g.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, value)


def _unsigned(index: Array) -> Array:
    """The graph would count a negative index from the end, where PyTorch raises an error."""
    return g.where(index < 0, np.iinfo(np.int64).max, index.astype(t.int64))


def _embedding(
    weight: Array, index: Array, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Array:
    if by_frequency or sparse:
        raise g.Unsupported("tilestep lacks sparse and scaled gradients of an embedding")
    rows = g.take(weight, _unsigned(index), 0)
    return rows if padding_idx < 0 else g.where((index == padding_idx)[..., None], g.stop_gradient(rows), rows)


def _indexed(x: Array, indices: Sequence[Array | None]) -> tuple[list[int], list[Array], int]:
    """An order of the axes with the indexed ones first, their indices, and where in the result those go."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.dtype in (t.bool_, t.uint8) for index in given):
        raise g.Unsupported("the shape that indexing with a mask gives depends on its values; use torch.where")
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return [*axes, *[axis for axis in range(x.ndim) if axis not in axes]], given, at


def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    order, given, at = _indexed(x, indices)
    taken, rank = g.gather(x.transpose(order), given), max(index.ndim for index in given)
    return taken.transpose([*range(rank, rank + at), *range(rank), *range(rank + at, taken.ndim)])


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    if len(indices) == 1 and indices[0].dtype == t.bool_ and not values.ndim:
        mask = indices[0][(..., *[None] * (x.ndim - indices[0].ndim))]
        return g.where(mask, x + values if accumulate else values, x)
    order, given, _ = _indexed(x, indices)
    if order != sorted(order):
        raise g.Unsupported("tilestep lacks assignment to an index that follows a slice")
    return g.scatter(x, given, values, "add" if accumulate else None)


def _scatter(combine: str | None, x: Array, dim: int, index: Array, source: Any) -> Array:
    source = g.asarray(source)
    updates = source[tuple(map(slice, index.shape[: source.ndim]))]
    return g.scatter(x, g.indices_along(_unsigned(index), dim), updates, combine)


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x.along(dim, slice(start, None if type(end) is int and end >= 1 << 62 else end, step))


def _slice_scatter(x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    if step != 1:
        raise g.Unsupported("tilestep lacks assignment to a slice with a step")
    first = _slice(x, dim, None, start or 0).shape[dim]
    return g.update(x, [first if axis == x.axis(dim) else 0 for axis in range(x.ndim)], part)


def _squeeze(x: Array, dim: Any = None) -> Array:
    axes = x.axes(dim) if x.ndim else []
    return x[tuple([0 if axis in axes and size == 1 else slice(None) for axis, size in enumerate(x.shape)])]


def _transpose(x: Array, first: int, second: int) -> Array:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)} if x.ndim else {}
    return x.transpose([swapped.get(axis, axis) for axis in range(x.ndim)])


def _expand(x: Array, size: Sequence[int], implicit: bool = False) -> Array:
    return g.broadcast_to(x, [x.shape[axis - len(size)] if n < 0 else n for axis, n in enumerate(size)])


def _repeat(x: Array, repeats: Sequence[int]) -> Array:
    x = x[(None,) * (len(repeats) - x.ndim)]
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = g.broadcast_to(x[(None, slice(None)) * x.ndim], [size for pair in pairs for size in pair])
    return spread.reshape([count * size for count, size in pairs])


def _roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = g.concatenate([x.along(dim, slice(cut, None)), x.along(dim, slice(cut))], dim)
    return x


def _unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    return g.moveaxis(g.windows(g.moveaxis(x, dimension, -1), [size], [step], [1], [(0, 0)]), -2, x.axis(dimension))


def _triangle(keeps: Callable[..., Array], x: Array, diagonal: int = 0) -> Array:
    return g.where(keeps(g.arange(x.shape[-1]) - g.arange(x.shape[-2])[:, None], diagonal), x, x.dtype.type(0))


def _arange(*bounds: Any, dtype: Any = None) -> Array:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(bound, Array) for bound in bounds):
        raise g.Unsupported("the size of this range changes from call to call")
    return g.arange(math.ceil((end - start) / step)) * step + start


def _full(size: Sequence[int], value: Any, dtype: Any = None) -> Array:
    return g.broadcast_to(g.asarray(value).reshape(()), size)


def _cat(arrays: Sequence[Array], dim: int = 0) -> Array:
    return g.concatenate([x for x in arrays if x.ndim > 1 or x.size != 0] or arrays, dim)


def _like(x: Array, value: Any) -> Array:
    return g.asarray(value, x.dtype)


OTHERS: Table = {
    **dict.fromkeys(("alias", "clone", "_to_copy"), lambda x, dtype=None: x),
    **dict.fromkeys(("view", "_unsafe_view"), lambda x, size: x.reshape(size)),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _addmm),
    **dict.fromkeys(("mm", "bmm"), _mm),
    **dict.fromkeys(("mv", "dot"), g.matmul),
    **{name: lambda size, dtype=None, n=n: _full(size, n) for name, n in (("empty", 0), ("zeros", 0), ("ones", 1))},
    **{
        f"new_{name}": lambda x, size, dtype=None, n=n: _full(size, n)
        for name, n in (("empty", 0), ("zeros", 0), ("ones", 1))
    },
    **{
        f"{name}_like": lambda x, dtype=None, n=n: _full(x.shape, n)
        for name, n in (("empty", 0), ("zeros", 0), ("ones", 1))
    },
    **{f"reflection_pad{rank}d": functools.partial(_pad, "reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": functools.partial(_pad, "edge") for rank in (1, 2, 3)},
    "arange": _arange,
    "argmax": functools.partial(_position, g.argmax),
    "argmin": functools.partial(_position, g.argmin),
    "cat": _cat,
    "constant_pad_nd": functools.partial(_pad, "constant"),
    "convolution": _convolution,
    "copy": lambda x, source, non_blocking=False: g.broadcast_to(source, x.shape),
    "detach": g.stop_gradient,
    "embedding": _embedding,
    "expand": _expand,
    "eye": lambda n, m=None, dtype=None: g.arange(n)[:, None] == g.arange(n if m is None else m),
    "fill": lambda x, value: _full(x.shape, value),
    "flip": lambda x, dims: x[tuple([slice(None, None, -1 if axis in x.axes(dims) else 1) for axis in range(x.ndim)])],
    "full": _full,
    "full_like": lambda x, value, dtype=None: _full(x.shape, value),
    "gather": lambda x, dim, index, sparse_grad=False: g.gather(x, g.indices_along(_unsigned(index), dim)),
    "index": _index,
    "index_put": _index_put,
    "index_select": lambda x, dim, index: g.take(x, _unsigned(index).reshape(-1), dim),
    "isinf": lambda x: abs(x) == math.inf,
    "isnan": g.isnan,
    "masked_fill": lambda x, mask, value: g.where(mask, _like(x, value), x),
    "max": functools.partial(_extreme, Array.max, g.argmax),
    "min": functools.partial(_extreme, Array.min, g.argmin),
    "new_full": lambda x, size, value, dtype=None: _full(size, value),
    "permute": lambda x, dims: x.transpose(dims),
    "repeat": _repeat,
    "roll": _roll,
    "scalar_tensor": lambda value, dtype=None: _full((), value),
    "scatter": functools.partial(_scatter, None),
    "scatter_add": functools.partial(_scatter, "add"),
    "select": Array.along,
    "select_scatter": lambda x, part, dim, index: _slice_scatter(x, g.stack([part], dim), dim, index),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "squeeze": _squeeze,
    "stack": lambda arrays, dim=0: g.stack(arrays, dim),
    "t": lambda x: x.T,
    "transpose": _transpose,
    "tril": functools.partial(_triangle, operator.le),
    "triu": functools.partial(_triangle, operator.ge),
    "unfold": _unfold,
    "unsqueeze": lambda x, dim: g.stack([x], dim),
    "where": g.where,
    "zero": lambda x: _full(x.shape, 0),
}

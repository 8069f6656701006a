"""The graph's function for each row of the op table that a cell can use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tilestep.language as ts
from tilestep.graph import functions as g
from tilestep.graph.array import Array, asarray, elementwise, widened
from tilestep.graph.gradients import custom_gradient, stop_gradient
from tilestep.graph.index_map import IndexMap
from tilestep.graph.indexing import cumsum, take
from tilestep.ir.table import OPS
from tilestep.language.tile import combined

_REDUCTIONS: dict[str, Any] = {"add": Array.sum, "minimum": Array.min, "maximum": Array.max}


def _named(*arguments: Any) -> ts.Tile:
    *tiles, name = arguments
    return combined(name, tiles)


def _elementwise(name: str) -> Callable[..., Array]:
    return lambda *arrays: elementwise(_named, *arrays, options=(name,))


def _custom_gradient(result: Array, *arguments: Array, rule: Callable[..., Sequence[Array]]) -> Array:
    return custom_gradient([result], arguments, lambda seed: rule(seed, result, *arguments))[0]


MEANINGS: dict[str, Callable[..., Any]] = {name: _elementwise(name) for name, row in OPS.items() if row.accepts} | {
    # The schedules and the gradients know these to be linear.
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "fma": lambda a, b, c: a * b + c,
    "select": g.where,
    "convert": Array.astype,
    "bitcast": lambda x, dtype: elementwise(ts.Tile.view, x, options=(dtype,)),
    "stop_gradient": stop_gradient,
    "custom_gradient": _custom_gradient,
    "const": lambda value: asarray(value),
    "arange": lambda size, dtype: g.arange(size).astype(dtype),
    "broadcast": g.broadcast_to,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "slice": lambda x, start, shape: x.viewed(IndexMap.box(start, shape)),
    "concatenate": lambda *parts, axis: g.concatenate(parts, axis),
    "take": lambda x, index: take(x, index.astype(ts.int64) % x.shape[0], 0),
    "fill": lambda x, outside, *valid: x,  # a cell loads nothing, so here all of every tile is valid
    "reduce": lambda x, valid, combine, axis: _REDUCTIONS[combine](x, axis, keepdims=True),
    "cumsum": cumsum,
    **dict.fromkeys(["dot", "batched_dot"], lambda a, b, *valid: g.matmul(widened(a), widened(b))),
}

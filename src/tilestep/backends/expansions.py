"""Rows said in terms of simpler ones. A back end takes those that it has no better way to lower."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilestep.language as ts
from tilestep.backends import transcendental
from tilestep.ir.builder import Builder, Rewrite
from tilestep.ir.nodes import Value
from tilestep.language.trace import Trace, tracing


def concatenate(*parts: ts.Tile, axis: int) -> ts.Tile:
    first, start = parts[0], 0
    joined = ts.scratch((*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :]), first.dtype)
    for part in parts:
        joined[*[slice(None)] * axis, start : start + part.shape[axis]] = part
        start += part.shape[axis]
    return joined[...]


def batched_dot(a: ts.Tile, b: ts.Tile, rows: ts.Tile, depth: ts.Tile, columns: ts.Tile) -> ts.Tile:
    left, right = ts.scratch(a.shape, a.dtype), ts.scratch(b.shape, b.dtype)
    result = ts.scratch((*a.shape[:2], b.shape[2]), ts.arithmetic_type(a.dtype))
    m, k, n = (ts.span(0, *axis) for axis in ((a.shape[1], rows), (a.shape[2], depth), (b.shape[2], columns)))
    left[:, m, k], right[:, k, n] = a, b
    for i in ts.range(a.shape[0]):
        result[i, m, n] = left[i, m, k] @ right[i, k, n]
    return result[:, m, n]


def as_rewrite(function: Callable[..., ts.Tile]) -> Rewrite:
    def rewrite(builder: Builder, *operands: Value, **attrs: Any) -> Value:
        with tracing(Trace(builder)):
            return function(*map(ts.Tile, operands), **attrs).value

    return rewrite


_ELEMENTWISE = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "arctan2", "power")
EXPANSIONS = {name: as_rewrite(getattr(transcendental, name)) for name in _ELEMENTWISE}
EXPANSIONS |= {"concatenate": as_rewrite(concatenate), "batched_dot": as_rewrite(batched_dot)}

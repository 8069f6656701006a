"""Integers that step evenly from one pass of a loop to the next.

Knowing that a value is `first + step * number` gives a loop's count before it runs, and the length of a slice such
as `x[i : i + 1]` at plan time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.ir.types import DType
from tilestep.onnx.model import Node
from tilestep.onnx.operators import float_sizes
from tilestep.onnx.operators.signature import dtype_of

Operator = Callable[[list[Any]], Sequence[Any]]
COUNTING_TYPES = (ts.int32, ts.int64, ts.float32, ts.float64)  # exporters often count in floats
_MOVES = ("Identity", "Slice", "Gather", "Squeeze", "Unsqueeze", "Reshape")


@dataclass(frozen=True, eq=False)
class Passes:
    number: Array | None = None  # of the present pass; None while the loop is only being studied
    most: int | None = None


@dataclass(frozen=True)
class Counter:
    first: Array  # constants of int64, with one shape
    step: Array
    dtype: DType
    passes: Passes

    def array(self) -> Array:
        if self.passes.number is None:
            raise g.Unsupported("it does not step evenly")
        return (self.first + self.step * self.passes.number).astype(self.dtype)

    def ends(self) -> list[Array] | None:
        """Its values in the first pass and in the last."""
        most = self.passes.most
        return None if most is None else [self.first, self.first + self.step * (most - 1)]


def as_array(value: Any) -> Any:
    return value.array() if isinstance(value, Counter) else float_sizes.pinned(value)


def as_counter(value: Any, passes: Passes) -> Counter | None:
    """A whole constant is a counter that stands still."""
    if isinstance(value, Counter):
        return value if value.passes is passes else None
    whole = float_sizes.numerators_over(value, 1)
    if whole is None or value.dtype not in COUNTING_TYPES:
        return None
    return Counter(whole.astype(ts.int64), g.zeros(whole.shape, ts.int64), value.dtype, passes)


def apply(node: Node, inputs: list[Any], operator: Operator) -> Sequence[Any]:
    """`operator(inputs)`, where the inputs or the result may be counters."""
    passes = next((x.passes for x in inputs if isinstance(x, Counter)), None)
    if passes is None:
        return operator(inputs)
    if node.domain == "" and (result := _stepping(node, inputs, passes, operator)) is not None:
        return [result]
    return operator([x.array() if isinstance(x, Counter) else x for x in inputs])


def _stepping(node: Node, inputs: list[Any], passes: Passes, operator: Operator) -> Counter | Array | None:
    op, (x, *others) = node.op_type, inputs
    if op == "Cast":
        dtype = dtype_of(node.attributes["to"])
        return replace(x, dtype=dtype) if dtype in COUNTING_TYPES else None
    if op in _MOVES and all(each is None or (isinstance(each, Array) and each.constant is not None) for each in others):
        return replace(x, first=operator([x.first, *others])[0], step=operator([x.step, *others])[0])
    counters: list[Any] = [as_counter(each, passes) for each in inputs]
    if op == "Slice":
        return _sliced(x, counters[1], counters[2], *inputs[3:]) if all(counters[1:3]) else None
    if not all(counters):
        return None
    firsts, steps, dtype = [each.first for each in counters], [each.step for each in counters], counters[0].dtype
    if op in ("Add", "Sub", "Concat"):
        return _counter(operator(firsts)[0], operator(steps)[0], dtype, passes)
    if op == "Mul" and any(map(_is_zero, steps)):
        return _counter(firsts[0] * firsts[1], steps[0] * firsts[1] + steps[1] * firsts[0], dtype, passes)
    if op == "Min" and len(counters) == 2 and firsts[0].shape == firsts[1].shape:
        return next((a for a, b in (counters, counters[::-1]) if _never_above(a, b)), None)
    if op == "Range" and _is_zero(steps[0] - steps[1]) and _is_zero(steps[2]):
        (start,) = operator(firsts)
        return Counter(start, g.broadcast_to(steps[0], start.shape), dtype, passes)
    return None


def _counter(first: Array, step: Array, dtype: DType, passes: Passes) -> Counter | Array:
    return first.astype(dtype) if _is_zero(step) else Counter(first, step, dtype, passes)


def _is_zero(x: Array) -> bool:
    return all(number == 0 for number in x.reshape(-1).tolist())


def _never_above(a: Counter, b: Counter) -> bool:
    own, other = a.ends(), b.ends()
    return bool(own and other and all(_is_zero(x > y) for x, y in zip(own, other, strict=True)))


def _sliced(x: Any, starts: Counter, ends: Counter, axes: Any = None, steps: Any = None) -> Array | None:
    """Where a start moves, its end must move with it, and both must stay inside the axis."""
    x, count, most = as_array(x), starts.first.size, starts.passes.most
    if most is None or (steps is not None and not _is_zero(as_array(steps) - 1)):
        return None
    numbers = [each.reshape(-1).tolist() for each in (starts.first, starts.step, ends.first, ends.step)]
    axes = range(count) if axes is None else as_array(axes).reshape(-1).tolist()
    for place, (axis, start, step, end, end_step) in enumerate(zip(axes, *numbers, strict=True)):
        travel = step * (most - 1)
        if step == end_step == 0:
            x = x.along(axis, slice(start, end))
        elif step == end_step and start + min(travel, 0) >= 0 and start <= end <= x.shape[axis] - max(travel, 0):
            x = g.take(x, starts.array().reshape(-1)[place] + g.arange(end - start), axis)
        else:
            return None
    return x

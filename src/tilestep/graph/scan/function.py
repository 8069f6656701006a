"""`scan` on the graph's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilestep.graph.array import Array, asarray
from tilestep.graph.blocks import Replay, bound, traced
from tilestep.graph.functions import zeros
from tilestep.graph.nodes import Unsupported, Value, types_of
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.cells import as_cell
from tilestep.graph.scan.segments import hoisted
from tilestep.graph.scan.splitting import with_split_products
from tilestep.ir.types import TileType, bool_

StepFunction = Callable[[list[Array], list[Array]], tuple[Sequence[Any], Sequence[Any]]]


class Scanned(NamedTuple):
    carry: list[Array]
    ys: list[Array]


def scan(
    step: StepFunction,
    carry: Sequence[Any],
    xs: Sequence[Any] = (),
    *,
    length: int | None = None,
    reverse: bool = False,
    summed: int = 0,
    until: Callable[[list[Array]], Any] | None = None,
) -> Scanned:
    """`carry, ys = step(carry, xs)` for each position along axis 0 of xs, and the ys stacked along a new axis 0.

    The last `summed` of ys are added up, not stacked. With `until`, the scan ends after the first step for whose carry
    that is true; the number of steps made then follows the ys, whose other rows hold anything.
    """
    first, xs = list(map(asarray, carry)), list(map(asarray, xs))
    length = _length(xs, length)
    if until and summed:
        raise Unsupported("a scan that may end early cannot add up its results")

    def flat(*arguments: Array) -> list[Any]:
        following, ys = step(list(arguments[: len(first)]), list(arguments[len(first) :]))
        following = list(map(asarray, following))
        types = [types_of(x.value for x in each) for each in (first, following)]
        if types[0] != types[1]:
            before, after = (", ".join(map(str, each)) for each in types)
            raise ValueError(f"a step must keep the carry's types and shapes; it turned ({before}) into ({after})")
        return [*following, *ys, *([asarray(until(following), bool_).reshape(())] if until else [])]

    block, fixed = traced(flat, [*first, *[TileType(x.dtype, x.shape[1:]) for x in xs]])
    body = Body(block, len(first), len(xs), until is not None)
    stacks = len(body.ys) - summed
    if length == 0:
        ys = [zeros((0, *y.shape) if place < stacks else y.shape, y.dtype) for place, y in enumerate(body.ys)]
        return Scanned(first, [*ys, *[asarray(0)] * body.stops])
    body, inputs = with_split_products(body), [*first, *xs, *fixed]

    def over_time(values: Sequence[Value]) -> list[Array]:
        def alone(_: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            replay = Replay(body.block, bound(body.block, [*first, *x, *fixed]))
            return [], [replay[value] for value in values]

        return scan(alone, [], xs, length=length).ys

    outputs = None if summed else as_cell(body, inputs, reverse, over_time)
    outputs = outputs or hoisted(body, inputs, length, reverse, summed)
    return Scanned(outputs[: len(first)], outputs[len(first) :])


def _length(xs: Sequence[Array], length: int | None) -> int:
    lengths = [x.shape[0] if x.ndim else None for x in xs] + [length] * (length is not None)
    if not lengths or lengths[0] is None or lengths[0] < 0 or any(each != lengths[0] for each in lengths):
        shapes = ", ".join(str(x.shape) for x in xs)
        raise ValueError(f"a scan needs one length; xs have shapes [{shapes}], and length is {length}")
    return lengths[0]

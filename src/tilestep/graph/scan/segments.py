"""A long scan goes a segment of steps at a time, so that what is hoisted out of a segment's loop stays in cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilestep.graph.array import Array
from tilestep.graph.blocks import needed_for, traced
from tilestep.graph.functions import concatenate
from tilestep.graph.nodes import apply
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.hoisting import Division
from tilestep.graph.scan.operator import Scan, add_function
from tilestep.graph.scan.schedule import is_inlinable
from tilestep.graph.views import unviewed
from tilestep.ir.types import TileType
from tilestep.language import cdiv, next_power_of_two
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import advice, has_changed, is_symbol, recorded

_FEWEST_ROWS = 128  # of a segment's products
_FEWEST_SEGMENTS = 3
_SEGMENT_BYTES, _WEIGHT_BYTES_IN_CACHE, _BYTES_IN_CACHE = 256 << 10, 512 << 10, 2 << 20
_NEARLY_ENOUGH_ROWS, _WEIGHT_BYTES_NEAR_CACHE = 20, 4 << 20  # with which single steps are about as fast as segments


def hoisted(body: Body, inputs: Sequence[Array], length: int, reverse: bool, summed: int) -> list[Array]:
    """What a scan of the body gives, but that its last `summed` ys are added up over the steps."""
    whole = Division(body, inputs, length, reverse, summed)
    size = _segment_size(whole)
    if size is None:
        return whole.outputs()
    if size == 1:
        return Division(body, inputs, length, reverse, summed, hoists=False).outputs()
    if summed:
        return _in_segments(body, inputs, length, size, reverse, summed)
    return list(map(Array, apply(_Segmented(body, length, reverse, size), *[x.value for x in inputs])))


@dataclass(frozen=True)
class _Segmented(Scan):
    """It is cut up only as it is lowered, so that its gradient is derived from the plain step."""

    size: int = 1

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        def outputs_of(arrays: list[Array]) -> list[Array]:
            if program.is_exported and is_symbol(self.length):  # which holds one schedule for all lengths
                return Division(self.body, arrays, self.length, self.reverse, 0).outputs()
            return _in_segments(self.body, arrays, self.length, self.size, self.reverse, 0)

        add_function(program, outputs_of, inputs, outputs)


def _segment_size(whole: Division) -> int | None:
    """None if all steps are best taken at once."""
    body = whole.body
    weights = {node: node.outputs[0] for node in whole.contractions}  # or their gradients
    for node in filter(body.uses_weights, whole.outside):
        weights[node] = next(x for x in node.inputs if x not in body.changing)
    in_loop = needed_for(body.block, [*body.following, *whole.stacked, *whole.totals])
    if not weights or not all(is_inlinable(value.node) for value in in_loop if value.node):
        return None
    rows = min([node.inputs[0].size // unviewed(x)[1].size for node, x in weights.items()], key=recorded)
    others = [x for node in weights for x in (*node.inputs, *node.outputs) if x is not weights[node]]
    weight_bytes = sum(recorded(unviewed(x)[1].size) * x.dtype.itemsize for x in weights.values())
    stored = {unviewed(x)[0] for x in others}.difference(body.xs)
    step_bytes = max(1, sum(recorded(x.size) * x.dtype.itemsize for x in stored))
    if recorded(rows) >= _FEWEST_ROWS // 2 and weight_bytes <= _WEIGHT_BYTES_IN_CACHE:
        size = 1
    else:  # each segment reads all of the weights, so it is no smaller than they are
        size = next_power_of_two(
            max(cdiv(_FEWEST_ROWS, recorded(rows)), max(_SEGMENT_BYTES, weight_bytes) // step_bytes)
        )
    least = max(_FEWEST_SEGMENTS * size, cdiv(_BYTES_IN_CACHE, step_bytes))
    pays = advice(lambda length, rows: bool(length >= least and 4 * rows * size >= _FEWEST_ROWS), whole.length, rows)
    if not pays:
        return None
    is_close = recorded(rows) >= _NEARLY_ENOUGH_ROWS and weight_bytes <= _WEIGHT_BYTES_NEAR_CACHE
    return 1 if is_close and not _dividing(whole.length, size) else size


def _dividing(length: int, size: int) -> int | None:
    """A size near this one that leaves no remainder, whose kernels would take half as long again to compile."""
    if has_changed(length):  # and will again, so one plan for all is better
        return None
    near = sorted(range(size * 2 // 3 + 1, size * 3 // 2 + 1), key=lambda each: abs(each - size))
    return next((each for each in near if not recorded(length) % each), None)


def _in_segments(
    body: Body, inputs: Sequence[Array], length: int, size: int, reverse: bool, summed: int
) -> list[Array]:
    """A plan with a remainder holds for any length, and one without for the multiples of its segment."""
    if (even := _dividing(length, size)) and length % even == 0:
        return _whole_segments(body, inputs, length // even, even, reverse, summed)
    count = (length - 2) // size  # one step alone would be another case to compile
    rest, carried, (first, xs, fixed) = length - count * size, body.carried, body.split(inputs)
    early, late = (slice(rest, None), slice(rest)) if reverse else (slice(count * size), slice(count * size, None))
    head = _whole_segments(body, [*first, *[x[early] for x in xs], *fixed], count, size, reverse, summed)
    tail = Division(body, [*head[:carried], *[x[late] for x in xs], *fixed], rest, reverse, summed).outputs()
    pairs, stacks = list(zip(head, tail, strict=True))[carried:], len(body.ys) - summed
    ys = [concatenate(pair[::-1] if reverse else pair) for pair in pairs[:stacks]]
    return [*tail[:carried], *ys, *[a + b for a, b in pairs[stacks:]]]


def _whole_segments(
    body: Body, inputs: Sequence[Array], count: int, size: int, reverse: bool, summed: int
) -> list[Array]:
    first, xs, fixed = body.split(inputs)
    block, closed = traced(
        lambda *arrays: Division(body, [*arrays, *fixed], size, reverse, summed).outputs(),
        [*first, *[TileType(x.dtype, (size, *x.shape[1:])) for x in xs]],
    )
    segments = [x.reshape(count, size, *x.shape[1:]) for x in xs]
    outer = Body(block, body.carried, body.scanned)
    outputs = Division(outer, [*first, *segments, *closed], count, reverse, summed, hoists=False).outputs()
    stacked = range(body.carried, len(outputs) - summed)
    return [y.reshape(count * size, *y.shape[2:]) if place in stacked else y for place, y in enumerate(outputs)]

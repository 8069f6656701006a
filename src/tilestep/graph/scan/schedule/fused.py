"""Lowers the step of a block inside the loops over blocks and steps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilestep.graph.arithmetic import Gather, Map, Product, Reduce
from tilestep.graph.gradients import Custom
from tilestep.graph.nodes import Node, Value, pinned
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.schedule.axes import Axes, Axis, body_of, distinct_shape, results_of
from tilestep.graph.scan.schedule.block import Blocked, Read, Run, multiple
from tilestep.graph.scan.schedule.branches import branches
from tilestep.graph.scan.schedule.cutting import Cutting
from tilestep.graph.training import add_block
from tilestep.graph.views import Assemble, Reshape, View, unviewed
from tilestep.ir.symbols import advice
from tilestep.language import Tile, arithmetic_type
from tilestep.ops import dense
from tilestep.ops.dense import statement as terms
from tilestep.ops.dense.constants import contents
from tilestep.ops.dense.loops import WORTH_SHARING
from tilestep.ops.scan import Inlined, Repeat, add_inlined
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import is_zero, recorded
from tilestep.runtime.system import caches

_INLINED = (Map, Reduce, Product, Gather, View, Reshape, Assemble, Custom)
_MOST_STATEMENTS = 200  # in one kernel
_WORK_WORTH_SHARING = 200_000  # elements, in all steps
_STEPS_WORTH_PACKING = 4
_ROWS_TO_HIDE_STREAMING, _FAR_BEYOND_CACHE = 8, 8
_LARGE_TOTAL = 4096  # elements; threads would share the cache lines of smaller ones
_MARGIN = 1.15  # for what the estimates leave out: sums across the lanes, and data that crosses between cores


def is_inlinable(node: Node) -> bool:
    if inner := body_of(node):
        return not inner.stops and all(map(is_inlinable, inner.block.nodes))
    return isinstance(node.operator, _INLINED)


def add_fused(program: Program, body: Body, length: int, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
    """Adds a scan as one kernel, unless its step has an operator with kernels of its own, or is too long."""
    if isinstance(program, Inlined):
        _add_loop(program, body, length, inputs, outputs)
        return True
    if not all(map(is_inlinable, body.block.nodes)):
        return False
    axes = Axes(body)
    cutting = Cutting(program, axes)
    is_long = advice(lambda length: bool(length * cutting.work > _WORK_WORTH_SHARING), length)
    trial = functools.partial(_Schedule, program, cutting, length, inputs, outputs)
    written, *turned = [
        trial(lane, cutting.widths(lane, program.threads if is_long else 1)) for lane in (None, *cutting.other_lanes())
    ]
    best = min([written, *turned], key=lambda each: each.seconds * (_MARGIN if each is written else 1))
    if program.threads > 1 and best.seconds / recorded(length) > WORTH_SHARING / 2 and best.may_gain_by_sharing:
        shared = trial(None, {}, program.threads)
        best = shared if shared.seconds * _MARGIN < best.seconds else best

    if any(len(list(part.outermost.calls)) > _MOST_STATEMENTS for part in best.parts):
        return False
    best.add_to_program()
    return True


def _add_loop(program: Inlined, body: Body, length: int, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    first, xs, fixed = body.split(inputs)
    last, ys = outputs[: body.carried], outputs[body.carried :]
    if length == 1 and not body.stops:
        return add_block(
            program, body.block, [*first, *[x.view(0) for x in xs], *fixed], [*last, *[y.view(0) for y in ys]]
        )
    # A large total, such as a weight's gradient, grows where it is wanted.
    carry = [
        x
        if value not in body.state and recorded(x.size) >= _LARGE_TOTAL and x.is_dense
        else program.temporary(x.shape, x.dtype)
        for value, x in zip(body.carry, last, strict=True)
    ]
    for source, target in zip(first, carry, strict=True):
        dense.add_copy(program, source, target)
    loop = Repeat((length,), stop=program.temporary((), bool) if body.stops else None)
    if advice(lambda length: bool(length >= _STEPS_WORTH_PACKING), length):
        fixed = [x if x.allocation.kind == "constant" else program.each(x.view(None), loop, steady=True) for x in fixed]
    with program.repeating(loop):
        xs, ys = ([program.each(x, loop) for x in each] for each in (xs, ys))
        loop.streams = [*xs, *ys]
        for block, condition in branches(program, body, xs):
            following = [program.temporary(x.shape, x.dtype) for x in carry]
            with program.only_if(condition):
                add_block(program, block, [*carry, *xs, *fixed], [*following, *ys, *([loop.stop] if loop.stop else [])])
                for new, old in zip(following, carry, strict=True):
                    program.carry_over(new, old)
    for source, target in zip(carry, last, strict=True):
        if source is not target:
            dense.add_copy(program, source, target)


@dataclass(eq=False)
class _Spread:
    """An output that every block makes: all of it alike, or along the axes in `summed` each its part of a sum."""

    output: Buffer
    axes: list[Axis]
    summed: list[Axis]
    copies: Buffer  # with a leading axis for the blocks along each of `axes`
    firsts: Buffer  # the same, for what a carry of partial sums starts from


@dataclass(eq=False)
class _Schedule:
    """Nothing is launched until it is added to the program."""

    program: Program
    cutting: Cutting
    length: int
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    lane: Axis | None
    widths: Mapping[Axis, int]
    threads: int = 1  # that divide each statement
    spread: dict[int, _Spread] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.axes, self.body = self.cutting.axes, self.cutting.axes.body
        choices = [_runs(axis, width) for axis, width in self.widths.items()]
        self.parts = [self._part(dict(zip(self.widths, runs, strict=True))) for runs in itertools.product(*choices)]
        self.blocks = recorded(sum(math.prod(part.outermost.counts) for part in self.parts))
        serial = recorded(sum(part.seconds(part.outermost, self.threads) for part in self.parts))
        self.seconds = serial / self.blocks * math.ceil(self.blocks / self.program.threads)

    @property
    def may_gain_by_sharing(self) -> bool:
        """If threads would stand idle, or each would wait for weights that its own cache does not hold."""
        is_uneven = self.blocks % self.program.threads and self.blocks < 4 * self.program.threads
        rows = [recorded(width) for axis, width in self.widths.items() if axis in self.cutting.sharing_weights]
        held = caches().l2 * 3 // 4 if math.prod(rows) < _ROWS_TO_HIDE_STREAMING else _FAR_BEYOND_CACHE * caches().l2
        return bool(is_uneven) or (bool(rows) and self.cutting.weight_bytes > held)

    def _part(self, runs: Mapping[Axis, Run]) -> Inlined:
        blocked, body = Blocked(self.axes, runs, self.lane), self.body
        outermost = Repeat(tuple([run.blocks for run in runs.values()]))
        part = Inlined(target=self.program.target, threads=self.threads, outermost=outermost)
        results = [self.axes.of(use) for use in results_of(body)][: body.carried + len(body.ys)]
        inputs, outputs = [], []
        for place, (axes, value) in enumerate(zip(results, body.block.results, strict=False)):
            whole: Sequence[Axis | None] = [None] * (place >= body.carried) + axes
            outputs.append(self._output(part, blocked, place, value, whole))
            if place < body.carried:
                inputs.append(self._first(part, blocked, place, axes))
        inputs += [self._read(part, blocked, read) for read in (*blocked.xs, *blocked.fixed)]
        if body.stops:
            inputs, outputs = [_zero(part, self.outputs[-1]), *inputs], [self.outputs[-1], *outputs]
        _add_loop(part, blocked.body(), self.length, inputs, outputs)
        part.prune()
        return part

    def _block(
        self, part: Inlined, blocked: Blocked, buffer: Buffer, axes: Sequence[Axis | None], leading: Sequence[Axis] = ()
    ) -> Buffer:
        """Each block's part of a buffer, which first has an axis for the blocks along each of `leading`."""
        count, strides, offset = len(leading), [], 0
        for axis, run in blocked.runs.items():
            stride = 0
            if axis in leading:
                stride = buffer.strides[leading.index(axis)]
                offset += run.number * stride
            elif axis in axes:
                place = count + axes.index(axis)
                unit = multiple(buffer.shape[place], axis) * buffer.strides[place]
                stride, offset = 0 if is_zero(unit) else run.width * unit, offset + run.start * unit
            strides.append(stride)
        shape = *part.outermost.counts, *blocked.shape(buffer.shape[count:], axes)
        offset = buffer.offset + offset * buffer.dtype.itemsize
        blocks = buffer._replace(shape=shape, strides=(*strides, *buffer.strides[count:]), offset=offset)
        moves = not all(map(is_zero, strides))
        return (part.each(blocks, part.outermost) if moves else blocks.view(*[0] * len(strides))).transpose(
            *blocked.order(axes)
        )

    def _summed(self, value: Value) -> list[Axis]:
        return [axis for axis in self.widths if value in self.cutting.partial[axis]]

    def _output(self, part: Inlined, blocked: Blocked, place: int, value: Value, axes: Sequence[Axis | None]) -> Buffer:
        output, missing = self.outputs[place], [axis for axis in self.widths if axis not in axes]
        if not missing:
            return self._block(part, blocked, output, axes)
        if place not in self.spread:
            counts = [-(-axis.units // self.widths[axis]) for axis in missing]
            copies, firsts = (self.program.temporary([*counts, *output.shape], output.dtype) for _ in range(2))
            self.spread[place] = _Spread(output, missing, self._summed(value), copies, firsts)
        return self._block(part, blocked, self.spread[place].copies, axes, missing)

    def _first(self, part: Inlined, blocked: Blocked, place: int, axes: Sequence[Axis]) -> Buffer:
        """A carry that holds partial sums starts from zero, in all blocks but one."""
        if self._summed(self.body.carry[place]) and not _holds_zeros(self.inputs[place]):
            return self._block(part, blocked, self.spread[place].firsts, axes, self.spread[place].axes)
        return self._block(part, blocked, self.inputs[place], axes)

    def _read(self, part: Inlined, blocked: Blocked, read: Read) -> Buffer:
        """A block copies what it would otherwise gather at every step."""
        (source, index), arguments = unviewed(read.value), self.body.block.arguments
        whole = (
            self.inputs[arguments.index(source)] if source.constant is None else self.program.constant(pinned(source))
        )
        in_time = len(whole.shape) - len(source.shape)
        strides, offset = index.strided(whole.strides[in_time:])
        viewed = whole._replace(
            shape=(*whole.shape[:in_time], *distinct_shape(read.value)),
            strides=(*whole.strides[:in_time], *strides),
            offset=whole.offset + offset * whole.dtype.itemsize,
        )
        block = self._block(part, blocked, viewed, [*[None] * in_time, *read.axes])
        steps = [
            abs(recorded(stride)) if size != 1 else 0 for size, stride in zip(block.shape, block.strides, strict=True)
        ]
        is_across_lanes = self.lane is not None and self.lane in read.axes and steps[-1] > 1
        is_along_time = bool(in_time) and 0 < steps[0] < min(filter(None, steps[1:]), default=0)
        if not (is_across_lanes or is_along_time) or recorded(index.size) > recorded(source.size):
            return block
        copy = part.temporary(block.shape, block.dtype)
        dense.add_copy(part, block, copy)
        return copy

    def add_to_program(self) -> None:
        program = self.program
        for place, spread in self.spread.items():
            if place < self.body.carried and spread.summed and not _holds_zeros(self.inputs[place]):
                dense.add_copy(program, _zero(program, spread.firsts), spread.firsts)
                once = spread.firsts.view(*[0 if axis in spread.summed else slice(None) for axis in spread.axes])
                first = self.inputs[place].view(*[None] * (len(spread.axes) - len(spread.summed)))
                dense.add_copy(program, first._replace(shape=once.shape), once)
        add_inlined(program, self.parts)
        for spread in self.spread.values():
            _add_total(program, spread)
        sizes = " x ".join(str(recorded(width)) for width in self.widths.values())
        how = f"{self.blocks} blocks of {sizes}" if sizes else f"each statement on up to {self.threads} thread(s)"
        program.note(f"scan: one kernel, {how}")


def _runs(axis: Axis, width: int) -> list[Run]:
    count, rest = axis.units // width, axis.units % width if width != 1 else 0
    whole = [Run(0, count, width)] if count != 0 else []
    return whole if rest == 0 else [*whole, Run(count * width, 1, rest, count)]


def _zero(program: Program, like: Buffer) -> Buffer:
    zero = program.constant(np.zeros((), like.dtype))
    return zero._replace(shape=like.shape, strides=(0,) * len(like.shape))


def _holds_zeros(buffer: Buffer) -> bool:
    return (array := contents(buffer)) is not None and not array.any()


def _add_total(program: Program, spread: _Spread) -> None:
    parts = spread.copies.view(*[slice(None) if axis in spread.summed else 0 for axis in spread.axes])
    count, rank = len(spread.summed), len(spread.output.shape)
    parts = parts.transpose(*range(count, count + rank), *range(count))
    wide = arithmetic_type(parts.dtype)
    total: list[terms.Term] = [
        terms.Load(0),
        terms.Apply(Tile.astype, (wide,), (0,)),
        terms.Reduction("add", wide, tuple(range(rank, rank + count)), (1,)),
    ]
    dense.add_loops(program, terms.Statement(spread.output, parts.shape, total if count else total[:1], [parts]))

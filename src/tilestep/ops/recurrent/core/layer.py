"""One layer of a checked call, as every target's schedule takes it.

A record's arrays are a program's buffers while it is planned, and tensors once a kernel has been given it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

A = TypeVar("A")  # an array
N = TypeVar("N")  # a number
ALL = slice(None)


class UnsupportedOnGpu(ValueError):
    """The call is right, but this GPU cannot run it."""


class Direction(NamedTuple, Generic[A]):
    """The weights of one direction of a layer, in PyTorch's layout."""

    w_ih: A
    w_hh: A | None
    b_ih: A | None
    b_hh: A | None
    params: dict[str, A]


class Batch(NamedTuple, Generic[A, N]):
    """A batch of sequences. Arrays over it are [steps, size, ...], or [1, rows, ...] if it is packed.

    A *step* is a position in time. An *iteration* counts the steps in the order that a direction takes them.
    """

    steps: N
    size: N
    lengths: A | None = None  # of each sequence; None if all are whole
    order: A | None = None  # the sequences from longest to shortest; None if that is how they stand
    offsets: A | None = None  # where each step's rows begin, and where the last one's end, if packed
    segment: tuple[N, N] | None = None  # the first iteration and the end, to take only some


class Extras(NamedTuple, Generic[A]):
    """The optional inputs of a layer."""

    mask: A | None  # [steps, batch, 1 or hidden], true where the step is taken
    reset: A | None  # [steps, batch], true where the state is zeroed before the step
    keep: A | None  # [directions, batch, output], the factors of recurrent dropout
    step_inputs: dict[str, A]  # [steps, batch, width]
    sequence_inputs: dict[str, A]  # [batch, width]


class Results(NamedTuple, Generic[A]):
    """What a layer gives, or the gradients of that. None stands for a result that is not wanted, or for zeros."""

    y: A | None  # [steps, batch, directions, output]
    states: Sequence[A | None]  # each [directions, batch, width]
    saved: dict[str, A]  # each [steps, batch, directions, width]

    def by_step(self, cell: SizedCell) -> list[tuple[str, A]]:
        """Those that have a value at each step, with the cell's name for it."""
        first = [] if self.y is None else [(next(iter(cell.states)), self.y)]
        return [*first, *self.saved.items()]


class Gradients(NamedTuple):
    """Where to put the gradient of each of a layer's arguments; None, or no entry, if it is not wanted."""

    x: Buffer | None
    weights: Sequence[Direction[Buffer | None]]
    initial: Sequence[Buffer | None]
    step_inputs: dict[str, Buffer]  # [steps, batch, directions, width]: each direction's share, zero at first
    sequence_inputs: dict[str, Buffer]  # [directions, batch, width], likewise


class Layer(NamedTuple):
    cell: SizedCell
    weights: Sequence[Direction[Buffer]]
    reverse: bool  # for a single direction; of two, the second is the reversed one
    x: Buffer  # [steps, batch, inputs]
    batch: Batch[Buffer, int]
    initial: Sequence[Buffer | None]  # each [directions, batch, width]; None stands for zeros
    extras: Extras[Buffer]
    results: Results[Buffer]  # for the backward pass, their gradients
    tape: Buffer | None  # if it is trained; see `core.tape`

    @property
    def directions(self) -> int:
        return len(self.weights)

    @property
    def arithmetic(self) -> ts.DType:
        return ts.arithmetic_type(self.x.dtype)

    def new_states(self, program: Program) -> list[Buffer]:
        shapes = [(self.directions, self.batch.size, width) for width in self.cell.states.values()]
        return [program.temporary(shape, self.arithmetic) for shape in shapes]

    def over(self, first: int, end: int) -> Layer:
        """The same, for only these iterations."""
        return self._replace(batch=self.batch._replace(segment=(first, end)))


def add_packed_batch(program: Program, size: int, batch_sizes: Buffer, rows: int) -> Batch[Buffer, int]:
    """Adds the launch that checks `batch_sizes`, and derives the lengths and offsets from it."""
    (steps,) = batch_sizes.shape
    lengths, offsets = program.temporary((size,), ts.int64), program.temporary((steps + 1,), ts.int64)
    program.launch(_unpack_sizes, 1, batch_sizes, lengths, offsets, rows, seconds=0)
    return Batch(steps, size, lengths, None, offsets)


@kernel
def _unpack_sizes(batch_sizes: ts.Tensor, lengths: ts.Tensor, offsets: ts.Tensor, rows: ts.Tile) -> None:
    (steps,), (batch,) = batch_sizes.shape, lengths.shape
    live, offset = ts.var(batch), ts.var(0)
    for step in ts.range(steps):
        size = batch_sizes[step].astype(ts.int64)
        falls = (size >= 0) & ts.where(step == 0, size == live, size <= live)
        ts.check(falls, "batch_sizes must start at the batch size, never rise, and not be negative", ValueError)
        for row in ts.range(size, live):
            lengths[row] = step
        offsets[step] = offset
        offset += size
        live.set(size)
    for row in ts.range(live):
        lengths[row] = steps
    offsets[steps] = offset
    ts.check(offset == rows, "batch_sizes must add up to the number of rows of x", ValueError)


def check_length(length: ts.Tile, steps: ts.Tile) -> None:
    ts.check((length >= 0) & (length <= steps), "lengths must lie between 0 and the number of steps", ValueError)

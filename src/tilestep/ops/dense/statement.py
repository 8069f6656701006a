"""A statement: `out[i, j, ...] = formula`, over loop axes that every buffer has."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tilestep.language as ts
from tilestep.runtime.program import Buffer
from tilestep.runtime.sizes import is_same, is_zero, recorded


@dataclass(frozen=True)
class Load:
    buffer: int


@dataclass(frozen=True)
class Literal:
    value: int
    dtype: ts.DType


@dataclass(frozen=True)
class Number:
    """One of the statement's run-time integers."""

    number: int


@dataclass(frozen=True)
class Position:
    axis: int


@dataclass(frozen=True)
class Apply:
    function: Callable[..., ts.Tile]
    options: tuple[Hashable, ...]
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Reduction:
    combine: str
    dtype: ts.DType
    axes: tuple[int, ...]
    operands: tuple[int]


@dataclass(frozen=True)
class Gathered:
    """Its buffer has a further axis for each operand, which indexes it."""

    buffer: int
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Dot:
    """The sum along `axes` of the product of two buffers. The second is read in vectors, the first in scalars."""

    scalars: int
    vectors: int
    axes: tuple[int, ...]


Term = Load | Literal | Number | Position | Apply | Reduction | Gathered | Dot


@dataclass
class Statement:
    """The last term is stored. A term's operands are earlier terms.

    The axes of `out` come first among `sizes`, and then those that are reduced. A buffer has a stride for each, which
    is 0 where it does not move. Terms that depend only on the axes in `rows` are computed once for each row.
    """

    out: Buffer
    sizes: ts.Shape
    terms: Sequence[Term]
    buffers: Sequence[Buffer] = ()
    numbers: Sequence[int] = ()
    rows: frozenset[int] | None = None
    label: str | None = None
    merged: list[list[int]] = field(default_factory=list)  # for each axis, those that it had before `tidied`

    @property
    def kept(self) -> range:
        return range(len(self.out.shape))

    def size(self, axes: Any) -> int:
        return math.prod([self.sizes[axis] for axis in axes])

    def axes_of(self, buffer: Buffer) -> list[int]:
        """Those that it moves along, the one with the shortest stride last."""
        moving = [axis for axis, stride in enumerate(buffer.strides[: len(self.sizes)]) if not is_zero(stride)]
        return sorted(moving, key=lambda axis: -abs(recorded(buffer.strides[axis])))

    def part(self, axis: int, start: int, count: int) -> Statement:
        """For only these positions along an axis of the result."""

        def sliced(buffer: Buffer) -> Buffer:
            shape, stride = (*buffer.shape[:axis], count, *buffer.shape[axis + 1 :]), buffer.strides[axis]
            return buffer._replace(
                shape=shape, offset=buffer.offset + (0 if is_zero(stride) else start * stride * buffer.dtype.itemsize)
            )

        sizes = (*self.sizes[:axis], count, *self.sizes[axis + 1 :])
        return replace(self, out=sliced(self.out), sizes=sizes, buffers=list(map(sliced, self.buffers)))

    def dependencies(self) -> list[frozenset[int]]:
        """The axes along which each term varies."""
        axes: list[frozenset[int]] = []
        for term in self.terms:
            own = {axis for operand in getattr(term, "operands", ()) for axis in axes[operand]}
            for number in buffers_of(term):
                own.update(self.axes_of(self.buffers[number]))
            if isinstance(term, Position):
                own.add(term.axis)
            axes.append(frozenset(own.difference(getattr(term, "axes", ()))))
        return axes


def buffers_of(term: Term) -> tuple[int, ...]:
    if isinstance(term, Dot):
        return term.scalars, term.vectors
    return (term.buffer,) if isinstance(term, Load | Gathered) else ()


def dot_of(statement: Statement) -> tuple[int, Dot]:
    return next((number, term) for number, term in enumerate(statement.terms) if isinstance(term, Dot))


def free_axes(sizes: ts.Shape, own: ts.Shape, other: ts.Shape) -> list[int]:
    """The axes along which only the operand with the strides `own` moves."""
    return [axis for axis in range(len(sizes)) if not is_zero(own[axis]) and is_zero(other[axis])]


def copying(source: Buffer, target: Buffer, label: str | None = None) -> Statement:
    return Statement(target, target.shape, [Load(0)], [source], label=label)


def tidied(statement: Statement, loose: int | None = None) -> Statement:
    """With axes in the order of memory, and as few of them as the strides allow.

    The buffer numbered `loose` will be laid out to suit, so only whether it moves along an axis matters.
    """
    out, sizes, terms = statement.out, statement.sizes, statement.terms
    bound = [buffer for number, buffer in enumerate(statement.buffers) if number != loose]
    by_size = sorted(bound, key=lambda buffer: -recorded(statement.size(statement.axes_of(buffer))))

    def ordered(axes: Sequence[int], guides: Sequence[Buffer]) -> list[int]:
        long = [axis for axis in axes if sizes[axis] != 1]
        return sorted(long, key=lambda axis: [-abs(recorded(buffer.strides[axis])) for buffer in guides])

    counted = {term.axis for term in terms if isinstance(term, Position)}

    def joins(first: int, second: int) -> bool:
        if counted & {first, second} or (statement.rows and (first in statement.rows) != (second in statement.rows)):
            return False
        if loose is not None and len({is_zero(statement.buffers[loose].strides[a]) for a in (first, second)}) > 1:
            return False
        return all(_continues(b, first, second, sizes) for b in ([out, *bound] if first in statement.kept else bound))

    def runs(axes: list[int]) -> list[list[int]]:
        found: list[list[int]] = []
        for axis in axes:
            if found and joins(found[-1][-1], axis):
                found[-1].append(axis)
            else:
                found.append([axis])
        return found

    merged = runs(ordered(statement.kept, [out]))
    kept = len(merged)
    for term in terms:
        if isinstance(term, Reduction | Dot):
            guides = [buffer for buffer in by_size if any(not is_zero(buffer.strides[axis]) for axis in term.axes)]
            merged += runs(ordered(term.axes, guides))
    new_axis = {axis: new for new, run in enumerate(merged) for axis in run}
    new_sizes = tuple([statement.size(run) for run in merged])

    def rearranged(buffer: Buffer, count: int, extra: int) -> Buffer:
        strides = [buffer.strides[run[-1]] for run in merged[:count]]
        return buffer._replace(
            shape=(*new_sizes[:count], *buffer.shape[extra:]), strides=(*strides, *buffer.strides[extra:])
        )

    return replace(
        statement,
        out=rearranged(out, kept, len(out.shape)),
        sizes=new_sizes,
        terms=tuple([_renumbered(term, new_axis) for term in terms]),
        buffers=[rearranged(buffer, len(merged), len(sizes)) for buffer in statement.buffers],
        rows=None if statement.rows is None else frozenset([new_axis[a] for a in statement.rows if a in new_axis]),
        merged=merged,
    )


def _continues(buffer: Buffer, first: int, second: int, sizes: ts.Shape) -> bool:
    outer, inner = buffer.strides[first], buffer.strides[second]
    if is_zero(outer) or is_zero(inner):
        return is_zero(outer) and is_zero(inner)
    return is_same(outer, inner * sizes[second])


def _renumbered(term: Term, new_axis: Mapping[int, int]) -> Term:
    if isinstance(term, Reduction | Dot):
        return replace(term, axes=tuple(sorted({new_axis[axis] for axis in term.axes if axis in new_axis})))
    if isinstance(term, Position):
        return Position(new_axis[term.axis]) if term.axis in new_axis else Literal(0, ts.int64)
    return term

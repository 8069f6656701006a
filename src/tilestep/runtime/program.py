"""A program: buffers, and a list of kernel launches over them. It says nothing about what runs it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tilestep.backends.cpu.target import Target, host
from tilestep.ir import types as t
from tilestep.ir.nodes import GRID_AXES, Function
from tilestep.ir.symbols import as_size
from tilestep.language.definition import is_scalar, leaves
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.native.layout import ALIGNMENT, MAX_THREADS
from tilestep.runtime.threads import get_num_threads

if TYPE_CHECKING:
    from tilestep.runtime.kernel import Kernel


@dataclass(eq=False)
class Allocation:
    """The memory behind a buffer and its views."""

    kind: Literal["input", "output", "temporary", "constant"]
    name: str = ""
    array: Array | None = None  # a constant's contents
    start: int = 0  # of a temporary, in the workspace
    written: bool = False


class Buffer(NamedTuple):
    """A strided view of an allocation. `offset` counts bytes, and `strides` count elements."""

    allocation: Allocation
    dtype: t.DType
    shape: t.Shape
    strides: t.Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        expected = t.dense_strides(self.shape)
        return not self.size or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True)
        )

    def bounds(self) -> tuple[int, int]:
        """The bytes that it spans, from the start of its allocation."""
        if not self.size:
            return 0, 0
        reaches = [(n - 1) * stride * self.dtype.itemsize for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.offset + low, self.offset + high + self.dtype.itemsize

    def view(self, *key: int | slice | None) -> Buffer:
        """NumPy's basic indexing, on the leading axes."""
        shape, strides, offset, axis = [], [], 0, 0
        for item in key:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            size = self.shape[axis]
            if isinstance(item, slice):
                first, count, step = _sliced(item, size)
                shape.append(count)
                strides.append(step * self.strides[axis])
            elif not 0 <= (first := as_size(item + size if item < 0 else item)) < size:
                raise IndexError(f"index {item} is out of range for an axis of size {size}")
            offset += first * self.strides[axis]
            axis += 1
        rest = (*shape, *self.shape[axis:]), (*strides, *self.strides[axis:])
        return Buffer(self.allocation, self.dtype, *rest, self.offset + offset * self.dtype.itemsize)

    def transpose(self, *axes: int) -> Buffer:
        return self._replace(shape=tuple([self.shape[a] for a in axes]), strides=tuple([self.strides[a] for a in axes]))

    def split(self, axis: int, *sizes: int) -> Buffer:
        """One axis as several."""
        if math.prod(sizes) != self.shape[axis]:
            raise ValueError(f"an axis of size {self.shape[axis]} does not split into {sizes}")
        strides = [stride * self.strides[axis] for stride in t.dense_strides(sizes)]
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])
        return self._replace(shape=shape, strides=(*self.strides[:axis], *strides, *self.strides[axis + 1 :]))

    def reshape(self, *shape: int, dtype: t.DType | None = None) -> Buffer:
        """The first bytes of a dense buffer, in another shape and perhaps as another type."""
        dtype = self.dtype if dtype is None else dtype
        if not self.is_dense or math.prod(shape) * dtype.itemsize > self.size * self.dtype.itemsize:
            raise ValueError(f"a buffer of shape {self.shape} and strides {self.strides} cannot be viewed as {shape}")
        return Buffer(self.allocation, dtype, shape, t.dense_strides(shape), self.offset)


def _sliced(item: slice, size: int) -> tuple[int, int, int]:
    """The first index, the count and the step. `range` gives the same, but would pin a size that is a symbol."""
    step = 1 if item.step is None else operator.index(item.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, end = (
        default if at is None else max(as_size(at) + size, low) if at < 0 else min(as_size(at), high)
        for at, default in zip((item.start, item.stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    return first, max(0, -((first - end) // step)), step


class Launch(NamedTuple):
    function: Function
    grid: tuple[int, ...]  # three axes
    args: list[Any]  # a Buffer or a number for each argument of the function
    gang: int  # workers that meet at barriers
    seconds: float | None  # an estimate for one thread
    alongside: bool = False  # it need not wait for the launch before


class _Traits(NamedTuple):
    written: list[int]
    barrier_axes: int


_traits: dict[Function, _Traits] = {}


def _traits_of(function: Function) -> _Traits:
    if function not in _traits:
        written, barriers = function.written(), function.ops("barrier")
        axes = 0 if not barriers else 1 if barriers[0].attrs["axis"] == 0 else GRID_AXES
        _traits[function] = _Traits([i for i, arg in enumerate(function.body.args) if arg in written], axes)
    return _traits[function]


def as_grid(grid: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(as_size, grid if isinstance(grid, Sequence) else [grid]))
    except TypeError:
        raise TypeError(f"the grid is {grid!r}; expected one to three ints") from None
    if not 1 <= len(sizes) <= GRID_AXES or min(sizes) < 0 or math.prod(sizes) >= 1 << 62:
        raise ValueError(f"the grid is {grid!r}; expected one to three sizes, none negative")
    return sizes + (1,) * (GRID_AXES - len(sizes))


def element_strides(array: Array) -> t.Shape:
    return tuple([stride // array.itemsize for stride in array.strides])


@dataclass(eq=False)
class Program:
    """Built by an operator's plan phase. `ts.Plan(program)` makes it runnable."""

    aliased: bool = False  # inputs may share memory with what is written
    target: Target = field(default_factory=host)  # these two steer the choice of schedules
    threads: int = field(default_factory=get_num_threads)
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    temporary_bytes: int = 0
    notes: list[str] = field(default_factory=list)  # the schedules chosen, and why
    _is_group_empty: bool = field(default=True, repr=False)  # a launch of no workers starts a group too

    def input(self, name: str, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> Buffer:
        """An argument of the plan, dense unless `strides` (in elements) are given."""
        self.inputs.append(_buffer(Allocation("input", name), shape, dtype, strides))
        return self.inputs[-1]

    def input_like(self, name: str, array: Array) -> Buffer:
        return self.input(name, array.shape, array.dtype, element_strides(array))

    def output(self, name: str, shape: Sequence[int], dtype: Any) -> Buffer:
        """A dense result, which the plan allocates unless the caller gives one."""
        self.outputs.append(_buffer(Allocation("output", name, written=True), shape, dtype))
        return self.outputs[-1]

    def temporary(self, shape: Sequence[int], dtype: Any) -> Buffer:
        """Part of the workspace. It starts unwritten on every run."""
        buffer = _buffer(Allocation("temporary", start=self.temporary_bytes), shape, dtype)
        self.temporary_bytes += -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return buffer

    @contextmanager
    def reusing_temporaries(self) -> Iterator[Callable[[], None]]:
        """Gives a function that frees the temporaries made inside so far, for later ones to take their place."""
        start = most = self.temporary_bytes

        def free() -> None:
            nonlocal most
            most, self.temporary_bytes = max(most, self.temporary_bytes), start

        yield free
        self.temporary_bytes = max(most, self.temporary_bytes)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def constant(self, array: Any) -> Buffer:
        """An array that the plan holds on to, without copying it."""
        array = as_array(array, "a constant")
        return _buffer(Allocation("constant", array=array), array.shape, array.dtype, element_strides(array))

    def launch(
        self,
        kernel: Kernel,
        grid: Any,
        *args: Any,
        constants: Mapping[str, Any] | None = None,
        seconds: float | None = None,
        alongside: bool = False,
    ) -> None:
        """Adds a launch, which starts when the one before has ended.

        `seconds` estimates its time on one thread; a short launch is not worth more threads, or waking them.
        With `alongside` it joins the previous launch's group instead. The launches of a group must be independent.
        """
        flat = leaves(args)
        if strangers := [leaf for leaf in flat if type(leaf) is not Buffer and not is_scalar(leaf)]:
            raise TypeError(f"a launch takes the program's buffers and numbers, not a {type(strangers[0]).__name__}")
        function, sizes = kernel.definition.specialise(args, constants or {}, self.aliased), as_grid(grid)
        written, barrier_axes = _traits_of(function)
        for position in written:
            if flat[position].allocation.kind == "constant":
                raise ValueError(f"{function.name} writes to {function.body.args[position].name}, which is a constant")
            flat[position].allocation.written = True
        gang = math.prod(sizes[:barrier_axes])
        if gang > MAX_THREADS:
            raise ValueError(f"{gang} workers meet at the barriers of {function.name}; the limit is {MAX_THREADS}")
        self._is_group_empty = self._is_group_empty or not alongside
        if all(sizes):
            self.launches.append(Launch(function, sizes, flat, gang, seconds, not self._is_group_empty))
            self._is_group_empty = False


def _buffer(allocation: Allocation, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> Buffer:
    sizes = tuple(map(as_size, shape))
    if min(sizes, default=0) < 0 or math.prod(sizes) >= 1 << 59:
        raise ValueError(f"{allocation.name or 'a buffer'} has shape {sizes}, which no array can have")
    return Buffer(allocation, t.as_dtype(dtype), sizes, t.dense_strides(sizes) if strides is None else tuple(strides))

"""A program: buffers, and a list of kernel launches over them. It says nothing about what runs it."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np

from tilestep.backends.cpu.target import Target, host
from tilestep.ir import types as t
from tilestep.ir.nodes import GRID_AXES, Function
from tilestep.ir.symbols import Symbol, as_argument, as_size, maximum, minimum
from tilestep.language.definition import Definition, is_scalar
from tilestep.language.nests import leaves, rebuilt
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.native.layout import MAX_THREADS
from tilestep.runtime.threads import get_num_threads


class Layout(NamedTuple):
    """What a plan is specific to, for one array. Strides count elements."""

    dtype: t.DType
    shape: t.Shape
    strides: t.Shape

    @staticmethod
    def of(array: Array) -> Layout:
        return Layout(array.dtype, array.shape, element_strides(array))

    @staticmethod
    def dense(dtype: t.DType, shape: t.Shape) -> Layout:
        return Layout(dtype, shape, t.dense_strides(shape))


def is_dense(shape: t.Shape, strides: t.Shape) -> bool:
    expected = 1
    for axis in range(len(shape) - 1, -1, -1):
        if strides[axis] != expected and shape[axis] != 1:
            return 0 in shape
        expected *= shape[axis]
    return True


@dataclass(eq=False)
class Allocation:
    """The memory behind a buffer and its views."""

    kind: Literal["input", "output", "temporary", "constant"]
    name: str = ""
    written: bool = False
    array: Array | None = None  # a constant's contents
    nbytes: int = 0  # of a temporary
    made_at: int = 0  # the steps that the program had when a temporary was made
    steady: bool = False  # it is the same for many runs, so work on it alone is done once: an export's weights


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
        return is_dense(self.shape, self.strides)

    def fits(self, array: Any) -> bool:
        """Whether a plan can take `array` for this buffer, as it is."""
        if type(array) is not np.ndarray or array.dtype is not self.dtype or array.shape != self.shape:
            return False
        strides = zip(array.shape, array.strides, self.strides, strict=True)
        same = not array.size or all(n == 1 or found == wanted * array.itemsize for n, found, wanted in strides)
        return same and (array.flags.writeable or not self.allocation.written)

    def bounds(self) -> tuple[int, int]:
        """The bytes that it spans, from the start of its allocation."""
        if not (size := self.size):
            return 0, 0
        offset, itemsize = self.offset, self.dtype.itemsize
        if type(size) is int and self.is_dense:  # the quick way, which would leave guards on symbols
            return offset, offset + size * itemsize
        reaches = [(n - 1) * stride * itemsize for n, stride in zip(self.shape, self.strides, strict=True)]
        return offset + sum(minimum(r, 0) for r in reaches), offset + sum(maximum(r, 0) for r in reaches) + itemsize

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
                first, count, step = sliced(item, size)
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


def sliced(item: slice, size: int) -> tuple[int, int, int]:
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
    label: str | None = None


class Jump(NamedTuple):
    """Goes on from the step at `target`, unless it has a flag and that is true."""

    after: int  # how many launches come before it
    flag: Buffer | None
    target: int


class Launchable(Protocol):
    """A `ts.Kernel`, which is itself made of programs."""

    definition: Definition

    def __hash__(self) -> int: ...


class _Traits(NamedTuple):
    written: list[int]
    barrier_axes: int


_traits: weakref.WeakKeyDictionary[Function, _Traits] = weakref.WeakKeyDictionary()


def _traits_of(function: Function) -> _Traits:
    if (traits := _traits.get(function)) is None:
        written, barriers = function.written(), function.ops("barrier")
        axes = 0 if not barriers else 1 if barriers[0].attrs["axis"] == 0 else GRID_AXES
        traits = _traits[function] = _Traits([i for i, arg in enumerate(function.body.args) if arg in written], axes)
    return traits


def as_grid(grid: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(as_size, grid if isinstance(grid, Sequence) else [grid]))
    except TypeError:
        raise TypeError(f"the grid is {grid!r}; expected one to three ints") from None
    if not 1 <= len(sizes) <= GRID_AXES or any(size < 0 for size in sizes) or math.prod(sizes) >= 1 << 62:
        raise ValueError(f"the grid is {grid!r}; expected one to three sizes, none negative")
    return sizes + (1,) * (GRID_AXES - len(sizes))


def element_strides(array: Array) -> t.Shape:
    return tuple([stride // array.itemsize for stride in array.strides])


@dataclass(eq=False)
class Program:
    """Built by an operator's plan phase. `ts.Plan(program)` makes it runnable."""

    device: ClassVar[str] = "cpu"  # or "cuda" or "ascend": whose schedules an operator should add
    aliased: bool = False  # inputs may share memory with what is written
    target: Target = field(default_factory=host)  # these two steer the choice of schedules
    threads: int = field(default_factory=get_num_threads)
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    jumps: list[Jump] = field(default_factory=list)  # what branches and loops are made of
    notes: list[str] = field(default_factory=list)  # the schedules chosen, and why
    is_exported: bool = False  # each way that a guard can go then costs a copy of the code
    _is_group_empty: bool = field(default=True, repr=False)  # a launch of no workers starts a group too
    _last_branch: tuple[int, int] = field(default=(0, -1), repr=False)  # the jump of the latest `when`, and its end

    @classmethod
    def taking(cls, inputs: Mapping[str, Layout], **fields: Any) -> Self:
        """A program with these inputs."""
        program = cls(**fields)
        for name, (dtype, shape, strides) in inputs.items():
            program.input(name, shape, dtype, strides)
        return program

    @property
    def steps(self) -> list[Launch | Jump]:
        """The launches and the jumps, in order."""
        steps: list[Launch | Jump] = []
        done = 0
        for jump in self.jumps:
            steps += *self.launches[done : jump.after], jump
            done = jump.after
        return [*steps, *self.launches[done:]]

    @property
    def _position(self) -> int:
        return len(self.launches) + len(self.jumps)

    def at(self, slots: Sequence[Any]) -> Program:
        """The same program, with each symbol's slot read from `slots`."""
        copies: dict[Allocation, Allocation] = {}

        def plain(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return getattr(item, "_make", type(item))(map(plain, item))
            if type(item) is Allocation and item.kind == "temporary":
                return copies.setdefault(item, replace(item, nbytes=plain(item.nbytes)))
            return slots[item.slot] if type(item) is Symbol else item

        return type(self)(**{name: plain(value) for name, value in vars(self).items()})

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
        """Part of the workspace. It starts unwritten on every run, and on every pass of a loop that it is made in."""
        buffer = _buffer(Allocation("temporary", made_at=self._position), shape, dtype)
        buffer.allocation.nbytes = buffer.size * buffer.dtype.itemsize
        return buffer

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def constant(self, array: Any) -> Buffer:
        """An array that the plan holds on to, without copying it."""
        array = as_array(array, "a constant")
        return _buffer(Allocation("constant", array=array), array.shape, array.dtype, element_strides(array))

    def launch(
        self,
        kernel: Launchable,
        grid: Any,
        *args: Any,
        constants: Mapping[str, Any] | None = None,
        seconds: float | None = None,
        alongside: bool = False,
        label: str | None = None,
    ) -> None:
        """Adds a launch, which starts when the one before has ended.

        `seconds` estimates its time on one thread; a short launch is not worth more threads, or waking them.
        With `alongside` it joins the previous launch's group instead. The launches of a group must be independent.
        A `label` names it in timings and in errors.
        """
        flat = [*map(as_argument, given := leaves(args))]
        if any(map(operator.is_not, flat, given)):
            args = rebuilt(args, iter(flat))
        if strangers := [leaf for leaf in flat if type(leaf) is not Buffer and not is_scalar(leaf)]:
            raise TypeError(f"a launch takes the program's buffers and numbers, not a {type(strangers[0]).__name__}")
        function, sizes = kernel.definition.specialise(args, constants or {}, self.aliased), as_grid(grid)
        written, barrier_axes = _traits_of(function)
        for position in written:
            if flat[position].allocation.kind == "constant":
                raise ValueError(f"{function.name} writes to {function.body.args[position].name}, which is a constant")
        if any(type(arg) is Buffer and arg.allocation.steady for arg in flat):
            _pass_steadiness_on(flat, written)
        for position in written:
            flat[position].allocation.written = True
        gang = math.prod(sizes[:barrier_axes])
        if gang > MAX_THREADS:
            raise ValueError(f"{gang} workers meet at the barriers of {function.name}; the limit is {MAX_THREADS}")
        self._is_group_empty = self._is_group_empty or not alongside
        if all(sizes):
            self.launches.append(Launch(function, sizes, flat, gang, seconds, not self._is_group_empty, label))
            self._is_group_empty = False

    @contextmanager
    def when(self, flag: Buffer) -> Iterator[None]:
        """What is launched inside runs only if `flag`, a buffer of one bool, is true when the run gets here."""
        skip = self._jump(flag)
        yield
        self._land(skip)
        self._last_branch = skip, self._position

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """What is launched inside runs only if the flag of the `when` just before was false."""
        branch, end = self._last_branch
        if end != self._position:
            raise ValueError("otherwise() must directly follow the block of a when()")
        skip = self._jump(None)
        self._land(branch)
        yield
        self._land(skip)

    @contextmanager
    def repeat_while(self, flag: Buffer) -> Iterator[None]:
        """What is launched inside runs for as long as `flag`, a buffer of one bool, is true before each pass."""
        top = self._position
        leave = self._jump(flag)
        yield
        self._jump(None, top)
        self._land(leave)

    def _jump(self, flag: Buffer | None, target: int = -1) -> int:
        if flag is not None and (type(flag) is not Buffer or flag.dtype != t.bool_ or flag.size != 1):
            found = f"{flag.dtype}{list(flag.shape)}" if type(flag) is Buffer else f"a {type(flag).__name__}"
            raise TypeError(f"the flag is {found}; expected a buffer of one bool")
        self.jumps.append(Jump(len(self.launches), flag, target))
        self._is_group_empty = True
        return len(self.jumps) - 1

    def _land(self, jump: int) -> None:
        self.jumps[jump] = self.jumps[jump]._replace(target=self._position)
        self._is_group_empty, self._last_branch = True, (0, -1)


def _pass_steadiness_on(args: list[Any], written: list[int]) -> None:
    """This only guides schedules; an export works out for itself what may be done once."""
    read = [arg.allocation for i, arg in enumerate(args) if type(arg) is Buffer and i not in written]
    for allocation in (args[position].allocation for position in written):
        allocation.steady = allocation.kind == "temporary" and all(a.steady or a.kind == "constant" for a in read)


def _buffer(allocation: Allocation, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> Buffer:
    sizes = tuple(map(as_size, shape))
    if any(size < 0 for size in sizes) or math.prod(sizes) >= 1 << 59:
        raise ValueError(f"{allocation.name or 'a buffer'} has shape {sizes}, which no array can have")
    return Buffer(allocation, t.as_dtype(dtype), sizes, t.dense_strides(sizes) if strides is None else tuple(strides))

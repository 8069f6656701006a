"""The lazy array that front ends compute with. Its operators mean what they do in NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

import tilestep.language as ts
from tilestep.graph import nodes, views
from tilestep.graph.arithmetic import Map, Reduce, mapped
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import NDArray, Unsupported, Value, apply
from tilestep.ir import types as t
from tilestep.ir.symbols import Symbol, as_size
from tilestep.language.promotion import promote
from tilestep.language.tile import expand_ellipsis, unpacked
from tilestep.ops.dense.nest import identity
from tilestep.runtime.program import sliced
from tilestep.runtime.sizes import is_same

Axes = int | Sequence[int] | None
_PYTHON_TYPES = {bool: t.bool_, int: t.int64, Symbol: t.int64, float: t.float64}


def _binary(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Array, Any], Array]:
    return lambda a, b: elementwise(function, *promoted(*((b, a) if swapped else (a, b))))


class Array:
    """Its sizes are ints or symbols. `constant` is its contents, if they are known at plan time."""

    __slots__ = ("value",)
    __array_ufunc__ = None  # so that `ndarray * array` reaches __rmul__

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def dtype(self) -> t.DType:
        return self.value.dtype

    @property
    def shape(self) -> t.Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def constant(self) -> NDArray | None:
        """Of type object where it holds symbols."""
        return self.value.constant

    def tolist(self) -> Any:
        """Python numbers and symbols."""
        if self.constant is None:
            raise Unsupported("a value that is known only at run time is needed to plan with")
        return self.constant.tolist()

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.shape)})"

    def __bool__(self) -> NoReturn:
        raise TypeError("an array of a graph has no truth value; use cond or where")

    __hash__ = None  # type: ignore[assignment]
    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __xor__ = __rxor__ = _binary(operator.xor)
    __lshift__, __rshift__ = _binary(operator.lshift), _binary(operator.rshift)
    __lt__, __gt__ = _binary(operator.lt), _binary(operator.gt)
    __le__, __ge__ = _binary(operator.le), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> Array:
        return elementwise(operator.neg, self)

    def __abs__(self) -> Array:
        return elementwise(operator.abs, self)

    def __invert__(self) -> Array:
        return elementwise(operator.invert, self)

    def astype(self, dtype: Any) -> Array:
        dtype = t.as_dtype(dtype)
        return self if dtype == self.dtype else elementwise(ts.Tile.astype, self, options=(dtype,))

    def axis(self, axis: int) -> int:
        """Counted from the front."""
        if not -self.ndim <= axis < self.ndim:
            raise ValueError(f"axis {axis} is out of range for shape {self.shape}")
        return operator.index(axis) % self.ndim

    def axes(self, axes: Axes) -> list[int]:
        if axes is None:
            return list(range(self.ndim))
        chosen = [self.axis(axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"{axes} names an axis twice")
        return chosen

    def reshape(self, *shape: Any) -> Array:
        sizes = [as_size(size) for size in unpacked(shape)]
        free = [axis for axis, size in enumerate(sizes) if size < 0]
        if len(free) == 1 and sizes[free[0]] == -1 and all(size != 0 for size in sizes):
            sizes[free.pop()] = _quotient(self.shape, [size for size in sizes if size >= 0])
        if free or math.prod(sizes) != self.size:
            raise ValueError(f"shape {self.shape} cannot be reshaped to {tuple(unpacked(shape))}")
        return Array(views.reshape(self.value, tuple(sizes)))

    def transpose(self, *axes: Any) -> Array:
        order = self.axes(unpacked(axes)) or list(reversed(range(self.ndim)))
        if len(order) != self.ndim:
            raise ValueError(f"{order} is not an order of the axes of shape {self.shape}")
        return self.viewed(IndexMap.transposing(self.shape, order))

    @property
    def T(self) -> Array:
        return self.transpose()

    def viewed(self, index: IndexMap) -> Array:
        return Array(views.view(self.value, index))

    def __getitem__(self, key: Any) -> Array:
        """Basic indexing: ints, slices, None and `...`."""
        shape: list[int] = []
        start: list[int] = []
        steps: list[Step | None] = []
        for item in expand_ellipsis(key, self.ndim):
            if item is None:
                shape.append(1)
                steps.append(None)
                continue
            size = self.shape[len(start)]
            if isinstance(item, slice):
                first, count, step = (0, size, 1) if _is_whole(item) else sliced(item, size)
                shape.append(count)
                steps.append(Step(len(start), step))
            elif not 0 <= (first := as_size(item + size if item < 0 else item)) < size:
                raise IndexError(f"index {item} is out of range for an axis of size {size}")
            start.append(first)
        return self.viewed(IndexMap.of(shape, steps, start))

    def along(self, axis: int, item: int | slice | None) -> Array:
        """Indexes one axis."""
        return self[(slice(None),) * (axis if item is None else self.axis(axis)) + (item,)]

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Array:
        """Of the array's own type, as for the other reductions."""
        return self._reduced("add", axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduced("multiply", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduced("maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduced("minimum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Array:
        wide = t.arithmetic_type(self.dtype) if t.is_float(self.dtype) else t.float64
        count = math.prod([self.shape[each] for each in self.axes(axis)])
        return elementwise(_divided, self.astype(wide).sum(axis, keepdims), asarray(count)).astype(self.dtype)

    def _reduced(self, combine: str, axis: Axes, keepdims: bool) -> Array:
        axes = self.axes(axis)
        long = sorted(each for each in axes if self.shape[each] != 1)
        result = self
        if any(self.shape[each] == 0 for each in long):
            kept = tuple([n for each, n in enumerate(self.shape) if each not in long])
            result = Array(views.filled(kept, nodes.constant(identity(combine, self.dtype), self.dtype)))
        elif long:
            last = self.transpose([each for each in range(self.ndim) if each not in long] + long)
            wide = widened(last)
            result = Array(apply(Reduce(combine, len(long)), wide.value)[0]).astype(self.dtype)
        return result.reshape([1 if i in axes else n for i, n in enumerate(self.shape) if keepdims or i not in axes])


def _divided(total: ts.Tile, count: ts.Tile) -> ts.Tile:
    """The count stays an integer until run time, so that a symbol remains free."""
    return total / count.astype(total.dtype)


def _is_whole(item: slice) -> bool:
    return item.start is None and item.stop is None and item.step is None


def _quotient(shape: t.Shape, known: Sequence[int]) -> int:
    """`prod(shape) // prod(known)`. Symbols that stand on both sides cancel, so that a fixed size stays an int."""
    above, below = list(shape), 1
    for size in known:
        same = [axis for axis, n in enumerate(above) if type(n) is type(size) is Symbol and is_same(n, size)]
        if same:
            del above[same[0]]
        else:
            below *= size
    return math.prod(above) // below


def asarray(x: Any, dtype: Any = None) -> Array:
    """From an array of a graph or of NumPy, or from numbers and symbols, which may be nested in lists."""
    if isinstance(x, Array):
        return x if dtype is None else x.astype(dtype)
    if not isinstance(x, np.ndarray | np.generic):
        boxed = np.array(x, object)
        x = np.array(x) if nodes.is_concrete(boxed.flat) else boxed
    own = t.int64 if x.dtype == object else x.dtype.newbyteorder("=") if x.dtype.kind != "V" else x.dtype
    if own not in t.DTYPES:
        raise Unsupported(f"arrays of type {own} cannot be compiled")
    return asarray(Array(nodes.constant(x, t.as_dtype(own))), dtype)


def widened(x: Array) -> Array:
    """16-bit floats only store: a formula of several steps works in float32, and rounds once."""
    return x.astype(t.arithmetic_type(x.dtype))


def promoted(*operands: Any) -> list[Array]:
    """With one type, by NumPy's rules, in which a Python number takes the type beside it, if it fits."""
    types = [(_PYTHON_TYPES[type(x)], True) if type(x) in _PYTHON_TYPES else (x.dtype, False) for x in operands]
    dtype = promote(*types)
    if dtype.kind in "iu" and any(type(x) is int and not _holds(dtype, x) for x in operands):
        dtype = promote(*[(own, False) for own, _ in types])  # or else `x < 300` would wrap, for bytes
    return [
        asarray(np.array(x).astype(dtype)) if type(x) in (bool, int, float) else asarray(x, dtype) for x in operands
    ]


def _holds(dtype: t.DType, number: int) -> bool:
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def elementwise(function: Callable[..., ts.Tile], *operands: Any, options: tuple[Any, ...] = ()) -> Array:
    """`function(*tiles, *options)` on operands that broadcast together.

    Kernels are shared where the function is the same object, so define it once, at the top level of a module.
    """
    return Array(mapped(Map(function, options), *[asarray(x).value for x in operands]))

"""Tiles: what a kernel computes with. Each operator means what it does on a NumPy array."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.nodes import Value
from tilestep.ir.source import KernelError
from tilestep.ir.table import OPS, broadcast_shapes
from tilestep.ir.types import DType, Shape
from tilestep.language.promotion import accumulated, category, inexact, promote
from tilestep.language.trace import current, emit, note_tile

Extents = tuple["Value | None", ...]  # of a valid region; None where it spans the whole axis
Axes = int | tuple[int, ...] | None
_WEAK_TYPES = {bool: t.bool_, int: t.int64, float: t.float64}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


def _binary(name: str, swapped: bool = False) -> Callable[[Any, Any], Tile]:
    return (lambda a, b: apply(name, b, a)) if swapped else (lambda a, b: apply(name, a, b))


class Tile:
    """A value of static shape and element type, of which a leading box, the valid region, holds data."""

    __slots__ = ("__weakref__", "extents", "value", "weak")
    __array_ufunc__ = None  # so that `np.float32(2) * tile` reaches __rmul__

    def __init__(self, value: Value, extents: Extents | None = None, weak: bool = False) -> None:
        self.value = value
        self.extents = extents or (None,) * len(value.shape)
        self.weak = weak  # a scalar that promotes like a Python number
        note_tile(self)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def valid(self) -> tuple[Any, ...]:
        """The valid region's extent along each axis."""
        return tuple(n if v is None else Tile(v, weak=True) for n, v in zip(self.shape, self.extents, strict=True))

    def _copy(self) -> Tile:
        """A plain tile, even of a variable."""
        return Tile(self.value, self.extents, self.weak)

    def __repr__(self) -> str:
        return f"Tile({self.value.type})"

    def __bool__(self) -> NoReturn:
        raise KernelError(
            "a tile's value is not known while the kernel is traced; branch with `with ts.when(...)`, "
            "choose with ts.where, ts.minimum or ts.maximum, and combine conditions with & | ~"
        )

    def __index__(self) -> NoReturn:
        raise KernelError(
            "a Python number is needed here, and this value is known only at run time; loop with ts.range, "
            "use the ts functions on tiles, and pass sizes as keyword-only arguments"
        )

    __float__ = __int__ = __index__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise KernelError("NumPy's functions do not take tiles; use the ts function of the same name")

    __hash__ = None  # type: ignore[assignment]
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Tile:
        return apply("negative", self)

    def __pos__(self) -> Tile:
        if self.dtype == t.bool_:
            raise KernelError("unary + is not defined for bool")
        return self._copy()

    def __abs__(self) -> Tile:
        return apply("absolute", self)

    def __invert__(self) -> Tile:
        if t.is_float(self.dtype):
            raise KernelError(f"~ is not defined for {self.dtype}")
        return self ^ (~self.dtype.type(0)).item()

    def __pow__(self, exponent: Any) -> Tile:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Tile:
        return power(base, self)

    def __matmul__(self, other: Tile) -> Tile:
        a, b = as_tile(self), as_tile(other)
        if not a.shape or not b.shape:
            raise KernelError("@ does not take scalars; use *")
        if b.ndim == 1:
            return (a @ b[:, None])[..., 0]
        if a.ndim == 1:
            return (a[None] @ b)[..., 0, :]
        dtype = promote((a.dtype, False), (b.dtype, False))
        if not t.is_float(dtype):
            dtype = promote((dtype, False), (t.int32, False)) if dtype.itemsize < 4 else dtype
        a, b = (x if t.arithmetic_type(x.dtype) == t.arithmetic_type(dtype) else x.astype(dtype) for x in (a, b))
        return product(a, b) if a.ndim == b.ndim == 2 else _batched_product(a, b)

    def astype(self, dtype: Any) -> Tile:
        """Converts. A float that does not fit an integer type saturates, and NaN gives 0."""
        return Tile(emit("convert", self.value, dtype=t.as_dtype(dtype)), self.extents)

    def view(self, dtype: Any) -> Tile:
        """The same bits as another type of the same width."""
        return Tile(emit("bitcast", self.value, dtype=t.as_dtype(dtype)), self.extents)

    def filled(self, outside: Any) -> Tile:
        """A wholly valid tile, with `outside` beyond this one's valid region."""
        other = fitted(outside, self.dtype, self.shape)
        return Tile(emit("fill", self.value, other.value, *extent_values(self.extents, self.shape)), other.extents)

    def with_valid(self, *extents: Any) -> Tile:
        """The same elements, with this valid extent along each axis; None keeps an axis's own."""
        if len(extents) != self.ndim:
            raise KernelError(f"{len(extents)} extents were given for a tile of shape {self.shape}")
        axes = zip(extents, self.extents, self.shape, strict=True)
        return Tile(self.value, tuple(own if new is None else clamped(new, size) for new, own, size in axes))

    def reshape(self, *shape: Any) -> Tile:
        sizes = list(unpacked(shape))
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = self.value.size // max(1, -math.prod(sizes))
        value = emit("reshape", self.value, shape=as_shape(sizes))
        extents: list[Value | None] = [None] * len(sizes)
        for axis, extent in enumerate(self.extents):
            if extent is not None:
                # An axis keeps its extent if it stays whole, or becomes the outermost part of a merged axis.
                before, size = math.prod(self.shape[:axis]), self.shape[axis]
                homes = [i for i, n in enumerate(sizes) if math.prod(sizes[:i]) == before and n % size == 0]
                if not homes:
                    raise KernelError("this reshape would break up the tile's valid region; call .filled(...) first")
                home = min(homes, key=lambda i: sizes[i])
                extents[home] = narrowest(extents[home], _scaled(extent, sizes[home] // size))
        return Tile(value, tuple(extents))

    def transpose(self, *axes: Any) -> Tile:
        order = tuple(map(self._axis, unpacked(axes))) or tuple(reversed(range(self.ndim)))
        return Tile(emit("transpose", self.value, axes=order), tuple(self.extents[axis] for axis in order))

    @property
    def T(self) -> Tile:
        return self.transpose()

    def __getitem__(self, key: Any) -> Tile:
        """Static indexing with ints, slices, None and `...`."""
        items = expand_ellipsis(key, self.ndim)
        start: list[int] = []
        sizes, extents, shape = [], [], []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            if isinstance(item, Tile):
                raise KernelError("a tile takes only Python ints as indices; store it in ts.scratch and index that")
            size, extent = self.shape[len(start)], self.extents[len(start)]
            if isinstance(item, slice):
                chosen = range(size)[item]
                if chosen.step != 1:
                    raise KernelError("a slice of a tile cannot have a step")
                shape.append(len(chosen))
            else:
                first = operator.index(item) + (size if item < 0 else 0)
                chosen = range(first, first + 1)
            if extent is not None and len(chosen) != size:
                extent = clamped(Tile(extent) - chosen.start, len(chosen))
            start.append(chosen.start)
            sizes.append(len(chosen))
            extents.append(extent)
        value = emit("slice", self.value, start=tuple(start), shape=tuple(sizes))
        kept = [isinstance(item, slice) for item in items if item is not None]
        if any(extent is not None and not keep for extent, keep in zip(extents, kept, strict=True)):
            raise KernelError("this element may lie outside the tile's valid region; call .filled(...) first")
        return Tile(value, tuple(extents)).reshape(shape)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise KernelError("a tile cannot be changed in place; use ts.where, a ts.var or ts.scratch")

    def __iter__(self) -> Any:
        if not self.shape:
            raise KernelError("a scalar cannot be unpacked or iterated over")
        return (self[i] for i in range(self.shape[0]))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        return self.astype(accumulated(self.dtype))._reduce("add", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        return self._reduce("maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        return self._reduce("minimum", axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        axes, dtype = self._axes(axis), accumulated(self.dtype)
        total = self.astype(t.arithmetic_type(dtype)).filled(1)
        for each in axes:
            total = _product_along(total, each)
        return self._reduced(total.value, axes, keepdims).astype(dtype)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        """Where the first greatest element lies, or the first NaN."""
        return self._position_of(self.max(axis, keepdims=True), axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        return self._position_of(self.min(axis, keepdims=True), axis, keepdims)

    def _position_of(self, extreme: Tile, axis: int | None, keepdims: bool) -> Tile:
        position = as_tile(0, t.int32)
        for each in self._axes(axis):
            along = Tile(emit("arange", size=self.shape[each], dtype=t.int32))
            position = position * self.valid[each] + along.reshape(-1, *[1] * (self.ndim - 1 - each))
        found = select((self == extreme) | (self != self), position, t.MAX_TILE_ELEMENTS)
        return found.min(axis, keepdims).astype(t.int64)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        return self.astype(t.bool_).max(axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        return self.astype(t.bool_).min(axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        dtype = self.dtype if t.is_float(self.dtype) else t.float64
        count = math.prod([self.valid[each] for each in self._axes(axis)])
        return (self.astype(t.arithmetic_type(dtype)).sum(axis, keepdims) / count).astype(dtype)

    def cumsum(self, axis: int = -1, dtype: Any = None) -> Tile:
        """The inclusive prefix sum along `axis`."""
        dtype = accumulated(self.dtype) if dtype is None else t.as_dtype(dtype)
        if dtype == t.bool_:
            raise KernelError("cumsum is not defined for bool")
        wide = self.astype(dtype).astype(t.arithmetic_type(dtype))
        return Tile(emit("cumsum", wide.value, axis=self._axis(axis)), self.extents).astype(dtype)

    def _reduce(self, combine: str, axis: Axes, keepdims: bool) -> Tile:
        axes = self._axes(axis)
        value, valid = self.astype(t.arithmetic_type(self.dtype)).value, extent_values(self.extents, self.shape)
        for each in axes:
            value = emit("reduce", value, valid[each], combine=combine, axis=each)
        return self._reduced(value, axes, keepdims).astype(self.dtype)

    def _reduced(self, value: Value, axes: list[int], keepdims: bool) -> Tile:
        result = Tile(value, tuple(None if i in axes else v for i, v in enumerate(self.extents)))
        return result if keepdims else result.reshape([n for i, n in enumerate(self.shape) if i not in axes])

    def _axes(self, axis: Axes) -> list[int]:
        axes = list(map(self._axis, range(self.ndim) if axis is None else unpacked((axis,))))
        if len(set(axes)) < len(axes):
            raise KernelError(f"{axis} names an axis twice")
        return axes

    def _axis(self, axis: int) -> int:
        if not -self.ndim <= operator.index(axis) < self.ndim:
            raise KernelError(f"axis {axis} is out of range for a tile of shape {self.shape}")
        return axis % self.ndim


def power(base: Any, exponent: Any) -> Tile:
    """`base ** exponent`. A negative power of an integer is rounded toward zero, as in PyTorch."""
    kinds = _kind(base), _kind(exponent)
    dtype = promote(*kinds)
    if isinstance(base, Tile) and type(exponent) in (int, float):
        x = base if type(exponent) is int else as_tile(base, dtype)
        if exponent == 0.5:
            return apply("sqrt", x)
        if exponent == 1:
            return x._copy()
        if exponent > 1 and (type(exponent) is int or exponent in (2, 3, 4)):
            root = x ** (int(exponent) // 2)
            return root * root * x if exponent % 2 else root * root
    if t.is_float(dtype):
        return apply("power", base, exponent)
    dtype = t.int8 if dtype == t.bool_ else dtype
    x, n = as_tile(base, dtype), as_tile(exponent, dtype)
    result = select((n < 0) & (abs(x) != 1), 0, as_tile(1, dtype))
    for bit in range(8 * dtype.itemsize):
        result, x = select(n >> bit & 1, result * x, result), x * x
    return result


def product(a: Tile, b: Tile, **attrs: Any) -> Tile:
    """Of two matrices, or two equal stacks of them, that have their final types."""
    name = "batched_dot" if a.ndim == b.ndim == 3 else "dot"
    OPS[name].infer(a.value.type, b.value.type, **attrs)  # type: ignore[misc]
    rows, depth, columns = a.extents[-2], narrowest(a.extents[-1], b.extents[-2]), b.extents[-1]
    valid = extent_values((rows, depth, columns), (*a.shape[-2:], b.shape[-1]))
    return Tile(emit(name, a.value, b.value, *valid, **attrs), (*a.extents[:-2], rows, columns))


def _batched_product(a: Tile, b: Tile) -> Tile:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, rows, columns = broadcast(a, batch + a.shape[-2:]), a.shape[-2], b.shape[-1]
    shared = b.ndim == 2 and a.extents[-2] is None  # one matrix, for rows that merge into one axis
    b = b if shared else broadcast(b, batch + b.shape[-2:])
    extents = (*map(narrowest, a.extents[:-2], with_rank(b, a.ndim).extents), a.extents[-2], b.extents[-1])

    def merged(x: Tile, kept: int) -> Tile:
        return Tile(Tile(x.value).reshape(-1, *x.shape[-kept:]).value, (None, *x.extents[-kept:]))

    result = product(merged(a, 1), b) if shared else product(merged(a, 2), merged(b, 2))
    return Tile(Tile(result.value).reshape(*batch, rows, columns).value, extents)


def _product_along(x: Tile, axis: int) -> Tile:
    """By halves, so that its derivative divides by nothing."""
    half, before = x.shape[axis] // 2, (slice(None),) * axis
    if not half:
        return x
    pairs = _product_along(x[*before, :half] * x[*before, half : 2 * half], axis)
    return pairs * x[*before, -1:] if x.shape[axis] % 2 else pairs


def unpacked(args: tuple[Any, ...]) -> Sequence[Any]:
    return args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args


def as_tile(x: Any, dtype: DType | None = None) -> Tile:
    """A tile from a tile or a number, converted to `dtype` if that is given."""
    if isinstance(x, Tile):
        return x if dtype is None or dtype == x.dtype else x.astype(dtype)
    own, weak = _kind(x)
    try:
        return Tile(current().builder.constant(x, own if dtype is None else dtype), weak=weak and dtype is None)
    except (OverflowError, ValueError):
        raise KernelError(f"{x} does not fit in {own if dtype is None else dtype}") from None


def _kind(x: Any) -> tuple[DType, bool]:
    if isinstance(x, Tile):
        return x.value.type.dtype, x.weak
    if type(x) in _WEAK_TYPES:
        return _WEAK_TYPES[type(x)], True
    if isinstance(x, np.generic):
        return t.as_dtype(x.dtype), False
    advice = "; load a tile from it with [...]" if hasattr(x, "reach") else ""
    if isinstance(x, np.ndarray):
        advice = "; pass arrays to the kernel as arguments"
    raise KernelError(f"expected a tile or a number, not a {type(x).__name__}{advice}")


def apply(name: str, *operands: Any) -> Tile:
    """An elementwise operation, after NumPy's promotion and broadcasting."""
    kinds = [_kind(x) for x in operands]
    dtype = promote(*kinds)
    if name == "divide" and not t.is_float(dtype):
        dtype = t.float64
    elif name in _COMPARISONS and all(kind[0].kind in "iu" for kind in kinds):
        return _compare_integers(name, *operands)
    elif t.int64 not in OPS[name].accepts:
        dtype = inexact(dtype)
    elif dtype == t.bool_ and dtype not in OPS[name].accepts:
        if all(kind[1] for kind in kinds):
            dtype = t.int64  # as for Python's own bools
        elif name in _ON_BOOLS:
            name = _ON_BOOLS[name]
        elif name == "absolute":
            return operands[0]._copy()
        elif name not in ("subtract", "negative"):
            dtype = t.int8
    wide = t.arithmetic_type(dtype)
    result = combined(name, [as_tile(as_tile(x, dtype), wide) for x in operands])
    if wide is not dtype and result.dtype == wide:
        result = result.astype(dtype)
    result.weak = all(kind[1] for kind in kinds)
    return result


def _compare_integers(name: str, a: Any, b: Any) -> Tile:
    """By value, whatever the types: nothing is wrapped to fit, or rounded to a float."""

    def typed(x: Any, other: DType) -> Tile:
        if type(x) is not int:
            return as_tile(x)
        fitting = [dtype for dtype in (other, t.int64) if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max]
        return as_tile(x, fitting[0] if fitting else t.uint64)

    weak = _kind(a)[1] and _kind(b)[1]
    a, b = typed(a, _kind(b)[0]), typed(b, _kind(a)[0])
    dtype = promote((a.dtype, False), (b.dtype, False))
    result = combined(name, [as_tile(x, t.uint64 if t.is_float(dtype) else dtype) for x in (a, b)])
    if t.is_float(dtype):  # uint64 and a signed type
        signed, order = (a, (-1, 0)) if a.dtype.kind == "i" else (b, (0, -1))
        result = select(signed < 0, bool(getattr(np, name)(*order)), result)
    result.weak = weak
    return result


def select(condition: Any, a: Any, b: Any) -> Tile:
    kinds = _kind(a), _kind(b)
    dtype = promote(*kinds)
    result = combined("select", [as_tile(condition, t.bool_), as_tile(a, dtype), as_tile(b, dtype)])
    result.weak = kinds[0][1] and kinds[1][1] and not result.shape
    return result


def combined(name: str, tiles: list[Tile]) -> Tile:
    shape = broadcast_shapes(*[tile.shape for tile in tiles])
    tiles = [with_rank(tile, len(shape)) if tile.shape else tile for tile in tiles]
    return Tile(emit(name, *[tile.value for tile in tiles]), common_extents(tiles, shape))


def with_rank(tile: Tile, rank: int) -> Tile:
    return tile if tile.ndim >= rank else tile.reshape((1,) * (rank - tile.ndim) + tile.shape)


def broadcast(tile: Tile, shape: Shape) -> Tile:
    tile = with_rank(tile, len(shape)) if tile.shape else tile
    return Tile(emit("broadcast", tile.value, shape=shape), common_extents([tile], shape))


def fitted(x: Any, dtype: DType, shape: Shape) -> Tile:
    """`x` as it is assigned to something of this type and shape."""
    own = _kind(x)[0]
    if category(own) > category(dtype):
        raise KernelError(f"assigning {own} to {dtype} would lose information; convert it with .astype first")
    return broadcast(as_tile(x, dtype), shape)


def common_extents(tiles: Sequence[Tile], shape: Shape) -> Extents:
    """Where all of `tiles`, broadcast to `shape`, are valid."""
    extents: list[Value | None] = [None] * len(shape)
    for tile in tiles:
        for axis, extent in enumerate(tile.extents):
            if extent is not None:
                extents[axis] = narrowest(extents[axis], _scaled(extent, shape[axis] // tile.shape[axis]))
    return tuple(extents)


def narrowest(a: Value | None, b: Value | None) -> Value | None:
    return a if b is None else b if a is None else emit("minimum", a, b)


def _scaled(extent: Value, factor: int) -> Value:
    return extent if factor == 1 else (Tile(extent) * factor).value


def clamped(count: Any, size: int) -> Value | None:
    """`count` as the extent of an axis of `size`."""
    if type(count) is int:
        return None if count >= size else current().builder.constant(max(count, 0))
    extent = apply("minimum", apply("maximum", as_tile(count, t.int64), 0), size).value
    return None if extent.constant == size else extent


def extent_values(extents: Extents, shape: Shape) -> list[Value]:
    constant = current().builder.constant
    return [constant(size) if extent is None else extent for extent, size in zip(extents, shape, strict=True)]


def as_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise KernelError(f"a shape is made of Python ints, not {shape}") from None
    if any(size < 1 for size in sizes):
        raise KernelError(f"every size of a tile is at least 1, but this shape is {sizes}")
    return sizes


def expand_ellipsis(key: Any, rank: int) -> list[Any]:
    """An index with one item for each of `rank` axes, besides its Nones."""
    items = list(key) if type(key) is tuple else [key]
    named = sum(item is not None and item is not Ellipsis for item in items)
    if named > rank:
        raise KernelError(f"{named} indices were given for {rank} {'axis' if rank == 1 else 'axes'}")
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    return items[:at] + [slice(None)] * (rank - named) + items[at + 1 :]

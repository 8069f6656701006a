"""From a Python function and the layout of its arguments to the IR."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.nodes import Function, Options
from tilestep.ir.simplify import simplify
from tilestep.ir.source import KernelError
from tilestep.ir.symbols import Symbol
from tilestep.language.control import refuse_unfinished
from tilestep.language.nests import labels, leaves, rebuilt, structure
from tilestep.language.tensor import NeedsStaticExtent, Tensor
from tilestep.language.tile import Tile
from tilestep.language.trace import Trace, tracing

_SCALARS = {bool: t.bool_, int: t.int64, Symbol: t.int64, float: t.float64}
_Axes = set[tuple[int, int]]  # (leaf, axis) for each size that the body has asked for as a Python int


class _Scalar(NamedTuple):
    dtype: t.DType
    weak: bool


def is_scalar(leaf: Any) -> bool:
    return type(leaf) in _SCALARS or isinstance(leaf, np.generic)


def constants_key(constants: Mapping[str, Any]) -> Hashable:
    """Tells apart what Python holds equal but a kernel does not: 1, 1.0 and True, or 0.0 and -0.0."""

    def exact(value: Any) -> Any:
        if isinstance(value, tuple):
            return type(value), *[exact(item) for item in value]
        return type(value), float(value).hex() if isinstance(value, float | np.floating) else value

    key = tuple([(name, exact(value)) for name, value in constants.items()])
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(f"keyword arguments are compile-time constants and must be hashable: {error}") from None
    return key


class Definition:
    """A kernel's Python function, with each specialisation that has been traced.

    It is specialised on its constants and, for each tensor, on the element type, the rank, whether the last axis is
    dense, and the sizes that the body asks for as Python ints. With the option `static`, it is specialised on every
    size and stride that is not a symbol.
    """

    def __init__(self, body: Callable[..., None], options: Options) -> None:
        self.body = body
        self.name = getattr(body, "__name__", "kernel")
        self.options = options
        self.signature = inspect.signature(body)
        # A specialisation, and the constants in its key, last only as long as some plan holds its function.
        self._traced: WeakValueDictionary[Hashable, Function] = WeakValueDictionary()
        self._asked: WeakValueDictionary[Hashable, _Axes] = WeakValueDictionary()
        self._asked_by: WeakKeyDictionary[Function, _Axes] = WeakKeyDictionary()

    def specialise(self, args: Sequence[Any], constants: Mapping[str, Any], aliased: bool = False) -> Function:
        """A leaf of `args` is a number, or has `dtype`, `shape`, and `strides` in elements."""
        family, flat = (structure(args), constants_key(constants), aliased), leaves(args)
        asked = self._asked.setdefault(family, set())
        while True:
            types = tuple([_type_of(leaf, i, asked, self.options.static) for i, leaf in enumerate(flat)])
            if function := self._traced.get((family, types)):
                return function
            try:
                function = self._trace(args, types, constants, aliased)
            except NeedsStaticExtent as need:
                asked.add((need.tensor.block.args.index(need.tensor), need.axis))
            else:
                self._asked_by[function] = asked
                return self._traced.setdefault((family, types), function)

    def _trace(
        self, args: Sequence[Any], types: Sequence[Any], constants: Mapping[str, Any], aliased: bool
    ) -> Function:
        name = self.name
        try:
            self.signature.bind(*args, **constants)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        with tracing(Trace()) as trace:
            body = trace.builder.block
            traced = [
                Tile(body.add_arg(t.TileType(type.dtype), label), weak=type.weak)
                if isinstance(type, _Scalar)
                else Tensor(body.add_arg(type, label))
                for type, label in zip(types, self.labels(args), strict=True)
            ]
            returned = self.body(*rebuilt(args, iter(traced)), **constants)
            refuse_unfinished(trace, body)
        if returned is not None:
            raise KernelError(f"{name} returned a value; a kernel stores its results in a tensor argument")
        function = simplify(Function(name, body, self.options._replace(aliased=aliased)))
        barriers = function.ops("barrier")
        if odd := next((op for op in barriers if op.attrs != barriers[0].attrs), None):
            raise KernelError("all barriers of a kernel must join the same workers", odd.where)
        return function

    def labels(self, args: Sequence[Any]) -> Iterator[str]:
        try:
            bound = self.signature.bind_partial(*args)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        for name, tree in bound.arguments.items():
            yield from labels(name, tree)


def _type_of(leaf: Any, position: int, asked: _Axes, static: bool) -> _Scalar | t.TensorType:
    if type(leaf) in _SCALARS:
        return _Scalar(_SCALARS[type(leaf)], True)
    if isinstance(leaf, np.generic):
        return _Scalar(t.as_dtype(leaf.dtype), False)

    def known(number: int | Symbol) -> int | None:
        return int(number) if static and type(number) is not Symbol else None

    shape = tuple([int(size) if (position, axis) in asked else known(size) for axis, size in enumerate(leaf.shape)])
    # The stride of an axis of one element is never used, and must not cost a compile.
    strides = [1 if static and size == 1 else known(stride) for size, stride in zip(shape, leaf.strides, strict=True)]
    dense = 1
    for axis in reversed(range(len(shape))):
        if leaf.strides[axis] != dense and leaf.shape[axis] > 1:
            break
        strides[axis] = dense
        if (size := shape[axis]) is None:
            break
        dense *= size
    return t.TensorType(leaf.dtype, shape, tuple(strides))

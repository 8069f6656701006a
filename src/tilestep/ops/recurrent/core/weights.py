"""A stack's weights: their names, their checks, and frozen ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import CellDefinition, Sizes
from tilestep.ops.recurrent.core.layer import A, Direction
from tilestep.runtime.arrays import Array

MAX_FEATURES = 1 << 16  # inputs or hidden units
PRECISIONS = ("int16", "int8")
TORCH_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
_KEY = re.compile(r"(.+)_l(0|[1-9]\d*)(_reverse)?")


class Shaped(Protocol):
    @property
    def shape(self) -> ts.Shape: ...
    @property
    def dtype(self) -> ts.DType: ...


S = TypeVar("S", bound=Shaped)


def torch_name(part: str, layer: int, direction: int) -> str:
    return f"{TORCH_NAMES.get(part, part)}_l{layer}{'_reverse' * direction}"


def expect(name: str, array: Shaped, shape: ts.Shape, meaning: str = "", dtype: ts.DType | None = None) -> None:
    if tuple(array.shape) != shape:
        found = tuple(array.shape)
        raise ValueError(f"{name} has shape {found}; expected {shape}" + (f", {meaning}" if meaning else ""))
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"{name} has type {array.dtype}; expected {dtype}, the type of the weights")


def direction_of(cell: CellDefinition, arrays: Mapping[str, A], name_of: Callable[[str], str]) -> Direction[Any]:
    """With None for what is not there."""
    w_ih, w_hh, b_ih, b_hh = (arrays.get(name_of(part)) for part in TORCH_NAMES)
    return Direction(w_ih, w_hh, b_ih, b_hh, {name: arrays.get(name_of(name)) for name in cell.params})


def _check_direction(cell: CellDefinition, direction: Direction[S], label: Callable[[str], str]) -> Sizes:
    w_ih, w_hh, gates = direction.w_ih, direction.w_hh, cell.gates
    if w_ih is None:
        raise TypeError(f"{label('w_ih')} is missing")
    described = f"{label('w_ih')} has shape {tuple(w_ih.shape)}"
    if w_ih.dtype not in ts.FLOATS:
        raise TypeError(f"{label('w_ih')} has type {w_ih.dtype}; expected float16, bfloat16, float32 or float64")
    if len(w_ih.shape) != 2 or w_ih.shape[0] % gates or not all(w_ih.shape):
        raise ValueError(f"{described}; expected ({gates} * hidden, inputs), neither 0, for {cell.name}")
    if cell.hidden_gates and w_hh is None:
        raise TypeError(f"{label('w_hh')} is missing")
    if not cell.hidden_gates and (w_hh is not None or direction.b_hh is not None):
        raise TypeError(f"{label('w_hh')} and {label('b_hh')} must be None: {cell.name} has no hidden product")
    if w_hh is not None and (len(w_hh.shape) != 2 or not all(w_hh.shape)):
        raise ValueError(f"{label('w_hh')} has shape {w_hh.shape}; expected ({cell.hidden_gates} * hidden, hidden)")
    projections = [] if w_hh is None else [w_hh.shape[1]]
    for name, shape in cell.params.items():
        if (param := direction.params[name]) is None:
            raise TypeError(f"{label(name)} is missing: {cell.name} needs it, with shape {shape}")
        if len(param.shape) != len(shape):
            raise ValueError(f"{label(name)} has shape {param.shape}; expected {shape}")
        projections += [size for size, dimension in zip(param.shape, shape, strict=True) if dimension == "P"]
    hidden = int(w_ih.shape[0]) // gates
    sizes = Sizes(hidden, int(projections[0]) if cell.projected else hidden)
    if not sizes.output or max(*sizes, w_ih.shape[1]) > MAX_FEATURES:
        raise ValueError(f"{described}; the limit is {MAX_FEATURES:,} inputs or hidden units")
    why = f"as {label('w_ih')} of shape {tuple(w_ih.shape)} gives {cell.name} {hidden} hidden units"
    expected = {
        "w_hh": (w_hh, (cell.hidden_gates * hidden, sizes.output)),
        "b_ih": (direction.b_ih, (gates * hidden,)),
        "b_hh": (direction.b_hh, (cell.hidden_gates * hidden,)),
    } | {name: (direction.params[name], tuple(map(sizes.of, shape))) for name, shape in cell.params.items()}
    for name, (array, wanted) in expected.items():
        if array is not None:
            expect(label(name), array, wanted, why, w_ih.dtype)
    return sizes


def check_weights(
    cell: CellDefinition, arrays: Mapping[str, S], layers: int, directions: int, name_of: Callable[..., str]
) -> Sizes:
    """`name_of(part, layer=, direction=)` is the caller's name for "w_ih" and the rest."""
    first = partial(name_of, layer=0, direction=0)
    sizes = _check_direction(cell, direction_of(cell, arrays, first), first)
    for number in range(1, layers * directions):
        label = partial(name_of, layer=number // directions, direction=number % directions)
        _check_direction(cell, direction_of(cell, arrays, label), label)
        for part in (*TORCH_NAMES, *cell.params):
            array, model = arrays.get(label(part)), arrays.get(first(part))
            if (array is None) != (model is None):
                raise ValueError(f"the weights have one of {first(part)} and {label(part)} without the other")
            if array is not None and model is not None:
                follows_a_layer = part == "w_ih" and number >= directions
                shape = (model.shape[0], directions * sizes.output) if follows_a_layer else tuple(model.shape)
                expect(label(part), array, shape, f"to go with {first(part)}", model.dtype)
    return sizes


class FrozenWeights:
    """Arrays under PyTorch's names that never change, so that every plan can share one packed copy of them.

    A `precision` of "int16" or "int8" does the two main products in integers.
    """

    def __init__(self, cell: CellDefinition, arrays: Mapping[str, Array], precision: str | None = None) -> None:
        parts = [*TORCH_NAMES.values(), *cell.params]
        self.layers = self.directions = 1
        for key in arrays:
            match = _KEY.fullmatch(key) if isinstance(key, str) else None
            if not match or match[1] not in parts:
                takes = ", ".join(f"{part}_l0" for part in parts)
                raise ValueError(f"weights has {key!r}; {cell.name} takes {takes} and so on")
            self.layers = max(self.layers, int(match[2]) + 1)
            self.directions = 2 if match[3] else self.directions
        self.sizes = check_weights(cell, arrays, self.layers, self.directions, torch_name)
        if precision is not None and precision not in PRECISIONS:
            raise ValueError(f"precision is {precision!r}; expected 'int16', 'int8', or None for that of the weights")
        if precision and arrays["weight_ih_l0"].dtype == ts.float64:
            raise ValueError(f"precision is {precision!r}, but the weights are float64; convert them to float32")
        self.cell, self.arrays, self.precision = cell, dict(arrays), precision
        self.packed: dict[Hashable, Any] = {}
        """Each target's own form of them, made when a program for it first asks."""

    def direction(self, layer: int, direction: int) -> Direction[Array]:
        return direction_of(self.cell, self.arrays, partial(torch_name, layer=layer, direction=direction))

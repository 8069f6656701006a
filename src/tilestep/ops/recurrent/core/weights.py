"""A stack's weights: their names, their checks, and frozen ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import CellDefinition
from tilestep.ops.recurrent.core.layer import A, Direction
from tilestep.ops.recurrent.core.sizes import MAX_FEATURES, Sizes, learn
from tilestep.runtime.arrays import Array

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


def _check_presence(cell: CellDefinition, direction: Direction[S], label: Callable[[str], str]) -> None:
    w_ih, w_hh, b_ih, b_hh, params = direction
    for kind, weights, bias, count in (("ih", w_ih, b_ih, cell.gates), ("hh", w_hh, b_hh, cell.hidden_gates)):
        if count and weights is None:
            raise TypeError(f"{label(f'w_{kind}')} is missing")
        if not count and (weights is not None or bias is not None):
            product = "input" if kind == "ih" else "hidden"
            names = f"{label(f'w_{kind}')} and {label(f'b_{kind}')}"
            raise TypeError(f"{names} must be None: {cell.name} has no {product} product")
    for name, shape in cell.params.items():
        if params[name] is None:
            raise TypeError(f"{label(name)} is missing: {cell.name} needs it, with shape {shape}")
        if len(params[name].shape) != len(shape):
            raise ValueError(f"{label(name)} has shape {params[name].shape}; expected {shape}")


def _check_direction(cell: CellDefinition, direction: Direction[S], label: Callable[[str], str]) -> Sizes:
    _check_presence(cell, direction, label)
    arrays = {k: v for k, v in zip(TORCH_NAMES, direction[:4], strict=True) if v is not None} | direction.params
    if not arrays:
        return Sizes(0, 0)
    lead, first = next(iter(arrays.items()))
    described, known = f"{label(lead)} has shape {tuple(first.shape)}", dict[str, int]()
    if first.dtype not in ts.FLOATS:
        raise TypeError(f"{label(lead)} has type {first.dtype}; expected float16, bfloat16, float32 or float64")
    if lead in TORCH_NAMES:
        gates, columns = (cell.gates, "inputs") if cell.gates else (cell.hidden_gates, "hidden")
        if len(first.shape) != 2 or first.shape[0] % gates or not all(first.shape):
            raise ValueError(f"{described}; expected ({gates} * hidden, {columns}), neither 0, for {cell.name}")
        known["H"] = int(first.shape[0]) // gates
        if max(known["H"], first.shape[1]) > MAX_FEATURES:
            raise ValueError(f"{described}; the limit is {MAX_FEATURES:,} inputs or hidden units")
    if (w_hh := direction.w_hh) is not None:
        if len(w_hh.shape) != 2 or not all(w_hh.shape):
            raise ValueError(f"{label('w_hh')} has shape {w_hh.shape}; expected ({cell.hidden_gates} * hidden, hidden)")
        learn(known, label("w_hh"), ("P",) * cell.projected, w_hh.shape)
    for name, shape in cell.params.items():
        learn(known, label(name), shape, arrays[name].shape)
    sizes = Sizes.named(known, cell.projected)
    expected = {name: sizes.of(shape) for name, shape in cell.params.items()}
    expected |= {"b_ih": (cell.gates * sizes.hidden,), "b_hh": (cell.hidden_gates * sizes.hidden,)}
    expected |= {"w_hh": (cell.hidden_gates * sizes.hidden, sizes.output)}
    why = f"as {label(lead)} of shape {tuple(first.shape)} gives {cell.name} {sizes.hidden} hidden units"
    for name in [name for name in arrays if name in expected]:
        expect(label(name), arrays[name], expected[name], why if lead in TORCH_NAMES else "", first.dtype)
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
                shape = (model.shape[0], directions * _fed_upward(cell, sizes)) if follows_a_layer else (*model.shape,)
                expect(label(part), array, shape, f"to go with {first(part)}", model.dtype)
    return sizes


def _fed_upward(cell: CellDefinition, sizes: Sizes) -> int:
    width, *more = shape = sizes.of(cell.shapes[cell.output])
    if more:
        raise ValueError(f"{cell.name} gives a y of shape {shape}, and the next layer's input product takes a row")
    return width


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
        if not arrays:
            raise ValueError(f"{cell.name} has no weights to freeze; call the cell itself")
        self.dtype = next(iter(arrays.values())).dtype
        if precision and self.dtype == ts.float64:
            raise ValueError(f"precision is {precision!r}, but the weights are float64; convert them to float32")
        self.cell, self.arrays, self.precision = cell, dict(arrays), precision
        self.packed: dict[Hashable, Any] = {}
        """Each target's own form of them, made when a program for it first asks."""

    def direction(self, layer: int, direction: int) -> Direction[Array]:
        return direction_of(self.cell, self.arrays, partial(torch_name, layer=layer, direction=direction))

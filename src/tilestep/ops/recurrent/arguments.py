"""Checks of a recurrence's arguments. Each error names the argument, what it was and what was expected."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilestep.ir.types import FLOATS, DType, Shape
from tilestep.ops.recurrent.definition import CellDefinition, Sizes
from tilestep.ops.recurrent.layer import Direction
from tilestep.ops.recurrent.rows import Rows, check_batch_sizes, check_lengths, packed_rows, padded_rows
from tilestep.ops.recurrent.worker import Extras
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.lengths import Described
from tilestep.runtime.program import Buffer, Program, element_strides

MAX_FEATURES = 1 << 16  # inputs or hidden units
INDICES = ("lengths", "batch_sizes")


def expect(name: str, array: Any, shape: Shape, meaning: str = "", dtype: DType | None = None) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}" + (f", {meaning}" if meaning else ""))
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"{name} has type {array.dtype}; expected {dtype}, the type of the weights")


def check_weights(cell: CellDefinition, direction: Direction, label: Callable[[str], str] = str) -> Sizes:
    """`label` gives the caller's name for "w_ih" and the rest."""
    w_ih, w_hh, gates = direction.w_ih, direction.w_hh, cell.gates
    if w_ih is None:
        raise TypeError(f"{label('w_ih')} is missing")
    if w_ih.dtype not in FLOATS:
        raise TypeError(f"{label('w_ih')} has type {w_ih.dtype}; expected float16, bfloat16, float32 or float64")
    if len(w_ih.shape) != 2 or w_ih.shape[0] % gates or not all(w_ih.shape):
        raise ValueError(
            f"{label('w_ih')} has shape {w_ih.shape}; expected ({gates} * hidden, inputs), neither 0, for {cell.name}"
        )
    if (w_hh is None) != (cell.hidden_gates == 0) or (w_hh is None and direction.b_hh is not None):
        problem = (
            "is missing"
            if cell.hidden_gates
            else f"and {label('b_hh')} must be None: {cell.name} has no hidden product"
        )
        raise TypeError(f"{label('w_hh')} {problem}")
    for name, shape in cell.params.items():
        if direction.params.get(name) is None:
            raise TypeError(f"{label(name)} is missing: {cell.name} needs it, with shape {shape}")
        if len(direction.params[name].shape) != len(shape):
            raise ValueError(f"{label(name)} has shape {direction.params[name].shape}; expected {shape}")
    if w_hh is not None and (len(w_hh.shape) != 2 or not all(w_hh.shape)):
        raise ValueError(f"{label('w_hh')} has shape {w_hh.shape}; expected ({cell.hidden_gates} * hidden, hidden)")
    sizes = direction.sizes(cell)
    if not 0 < min(sizes) <= max(*sizes, w_ih.shape[1]) <= MAX_FEATURES:
        raise ValueError(
            f"{label('w_ih')} has shape {w_ih.shape}; the limit is {MAX_FEATURES:,} inputs or hidden units"
        )
    why = f"as {label('w_ih')} of shape {w_ih.shape} gives {cell.name} {sizes.hidden} hidden units"
    expected = {
        "w_hh": (w_hh, (cell.hidden_gates * sizes.hidden, sizes.output)),
        "b_ih": (direction.b_ih, (gates * sizes.hidden,)),
        "b_hh": (direction.b_hh, (cell.hidden_gates * sizes.hidden,)),
    } | {name: (direction.params[name], tuple(map(sizes.of, shape))) for name, shape in cell.params.items()}
    for name, (array, shape) in expected.items():
        if array is not None:
            expect(label(name), array, shape, why, w_ih.dtype)
    return sizes


def gathered(given: Mapping[str, Any]) -> dict[str, Array]:
    """Those that are not None, as arrays."""
    arrays = {name: as_array(value, name) for name, value in given.items() if value is not None}
    for name in INDICES:
        if name in arrays:
            if not arrays[name].size:  # NumPy makes floats of an empty list
                arrays[name] = arrays[name].astype(np.int64)
            if arrays[name].dtype.kind not in "iu":
                raise TypeError(f"{name} has type {arrays[name].dtype}; expected integers")
            if arrays[name].ndim != 1:
                raise ValueError(f"{name} has shape {arrays[name].shape}; expected one axis")
    return arrays


def packed_batch(arrays: Mapping[str, Array]) -> int | None:
    """The batch size of packed rows: the one thing that a plan depends on besides shapes."""
    if "batch_sizes" not in arrays:
        return None
    if arrays["x"].ndim == 2:
        check_batch_sizes(arrays["batch_sizes"], len(arrays["x"]))
    return int(arrays["batch_sizes"][:1].sum())


def described(arrays: Mapping[str, Array]) -> dict[str, Described]:
    return {name: Described(array.dtype, array.shape, element_strides(array)) for name, array in arrays.items()}


def new_program(inputs: Mapping[str, Described]) -> Program:
    program = Program()
    for name, (dtype, shape, strides) in inputs.items():
        program.input(name, shape, dtype, strides)
    return program


def step_axes(cell: CellDefinition, inputs: Mapping[str, Described], batch_first: bool) -> dict[str, int]:
    """The axis that grows with the sequences, in each input that has one."""
    axis = int(batch_first and len(inputs["x"].shape) == 3)
    seeds = [name for name in inputs if name == "dy" or name.startswith("dgates.")]
    axes = dict.fromkeys(["x", "mask", "reset", *cell.step_inputs, *seeds], axis) | {"batch_sizes": 0, "tape": 0}
    return {name: axis for name, axis in axes.items() if name in inputs}


def explain_failure(arrays: Mapping[str, Array], steps: int) -> None:
    if "lengths" in arrays:
        check_lengths(arrays["lengths"], steps)


class Batch:
    """Sees a caller's arrays over steps and rows as the kernels do: [steps, batch, ...] or [1, rows, ...]."""

    def __init__(
        self,
        program: Program,
        buffers: Mapping[str, Buffer],
        inputs: int,
        dtype: DType,
        packed: int | None,
        batch_first: bool = False,
        unbatched: bool = False,
    ) -> None:
        self.program, self.buffers, self.dtype = program, buffers, dtype
        x, self._packed, self._unbatched = buffers["x"], packed is not None, unbatched
        self._swapped = batch_first and not self._packed and not unbatched
        self.axes = (
            "rows" if self._packed else "steps" if unbatched else "batch, steps" if batch_first else "steps, batch"
        )
        if len(x.shape) != self.axes.count(",") + 2:
            raise ValueError(f"x has shape {x.shape}; expected ({self.axes}, {inputs})")
        self.leading = x.shape[:-1]
        self.x = self.per_step("x", inputs)
        lengths = buffers.get("lengths")
        if packed is not None:
            if lengths:
                raise ValueError("lengths and batch_sizes were both given; expected one or the other")
            self.rows: Rows = packed_rows(program, x.shape[0], packed, buffers["batch_sizes"])
            return
        if lengths:
            expect("lengths", lengths, self.x.shape[1:2], "one for each sequence")
        self.rows = padded_rows(program, self.x.shape[0], self.x.shape[1], lengths)

    def arranged(self, buffer: Buffer) -> Buffer:
        if self._swapped:
            return buffer.transpose(1, 0, *range(2, len(buffer.shape)))
        return buffer.view(None) if self._packed else buffer.view(slice(None), None) if self._unbatched else buffer

    def per_step(self, name: str, width: int) -> Buffer:
        expect(name, self.buffers[name], (*self.leading, width), f"that is ({self.axes}, width)", self.dtype)
        return self.arranged(self.buffers[name])

    def output(self, name: str, directions: int, width: int) -> Buffer:
        """A new output of the program, seen as [steps, batch, directions, width]."""
        buffer = self.program.output(name, (*self.leading, directions * width), self.dtype)
        return self.arranged(buffer).split(2, directions, width)

    def per_sequence_shape(self, layers: int | None, width: int) -> Shape:
        return (*([] if layers is None else [layers]), *([] if self._unbatched else [self.rows.batch]), width)

    def _per_sequence_view(self, buffer: Buffer, layers: int | None) -> Buffer:
        buffer = buffer.view(None) if layers is None else buffer
        return buffer.view(slice(None), None) if self._unbatched else buffer

    def per_sequence(self, name: str, layers: int | None, width: int) -> Buffer | None:
        """An optional input, seen as [layers, batch, width]. The caller's has no first axis if `layers` is None."""
        if name not in self.buffers:
            return None
        axes = ", ".join(["layers * directions"] * (layers is not None) + ["batch"] * (not self._unbatched) + ["width"])
        expect(name, self.buffers[name], self.per_sequence_shape(layers, width), f"that is ({axes})", self.dtype)
        return self._per_sequence_view(self.buffers[name], layers)

    def state_output(self, name: str, layers: int | None, width: int) -> Buffer:
        return self._per_sequence_view(
            self.program.output(name, self.per_sequence_shape(layers, width), self.dtype), layers
        )

    def extras(self, cell: CellDefinition, sizes: Sizes, layers: int | None) -> Extras:
        if missing := [name for name in cell.step_inputs | cell.sequence_inputs if name not in self.buffers]:
            raise TypeError(f"{missing[0]} is missing: it is an input of {cell.name}")
        mask, reset = self.buffers.get("mask"), self.buffers.get("reset")
        if mask:
            mask = mask.view(*[slice(None)] * len(mask.shape), None) if mask.shape == self.leading else mask
            if mask.shape[:-1] != self.leading or mask.shape[-1] not in (1, 1 if cell.projected else sizes.hidden):
                per_unit = "" if cell.projected else f" or {(*self.leading, sizes.hidden)}"
                raise ValueError(f"mask has shape {self.buffers['mask'].shape}; expected {self.leading}{per_unit}")
        if reset:
            expect("reset", reset, self.leading, f"that is ({self.axes})")
        sequence_inputs = {name: self.per_sequence(name, None, sizes.of(n)) for name, n in cell.sequence_inputs.items()}
        return Extras(
            mask and self.arranged(mask),
            reset and self.arranged(reset),
            self.per_sequence("keep", layers, sizes.output),
            {name: self.per_step(name, sizes.of(width)) for name, width in cell.step_inputs.items()},
            {name: buffer.view(0) for name, buffer in sequence_inputs.items() if buffer},
        )


def initial_states(cell: CellDefinition, state: Any) -> dict[str, Any]:
    """`state` is None, the one state of a cell that has one, or a tuple with an array or None for each."""
    names = [f"{name}0" for name in cell.states]
    if state is None:
        return {}
    if len(names) == 1 and not (type(state) is tuple and len(state) == 1):
        return {names[0]: state}
    if not isinstance(state, tuple | list) or len(state) != len(names):
        found = f"{len(state)} items" if isinstance(state, tuple | list) else f"type {type(state).__name__}"
        raise TypeError(f"state has {found}; expected a tuple ({', '.join(cell.states)})")
    return dict(zip(names, state, strict=True))


def refuse_unknown(cell: CellDefinition, given: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{cell.name} takes no argument called {unknown[0]!r}")

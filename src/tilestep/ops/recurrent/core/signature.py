"""What a call means: its description, the checks of its arguments, and the shapes of its results.

Nothing here adds to a program. Each error names the argument, what it was and what was expected.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import CellDefinition, Sizes
from tilestep.ops.recurrent.core.layer import ALL
from tilestep.ops.recurrent.core.tape import checkpoint_count, tape_width
from tilestep.ops.recurrent.core.weights import TORCH_NAMES, FrozenWeights, Shaped, check_weights, expect, torch_name
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.program import Buffer

INDICES = ("lengths", "batch_sizes")
NOT_DIFFERENTIABLE = (*INDICES, "mask", "reset", "keep")
Viewable = TypeVar("Viewable", Buffer, Array)


class Description(NamedTuple):
    """All that a call's program depends on besides its arrays.

    These go by name: "x", the weights, the cell's inputs, a state's name and "0", and those in `NOT_DIFFERENTIABLE`.
    The `form` gives the weights' names and the axes:

    - "layer", as `ts.lstm`: "w_ih" and so on, for one direction of one layer. States are [batch, width].
    - "stack", as `torch.nn.LSTM`: "weight_ih_l0" and so on. States and "keep" are [layers * directions, batch, width],
      saved values lie side by side for all layers, and the batch may have no axis.
    - "step", as `torch.nn.LSTMCell`: a "layer" with no axis of steps, and no y. The batch may have no axis.
    """

    cell: CellDefinition
    form: Literal["layer", "stack", "step"] = "layer"
    layers: int = 1
    directions: int = 1
    reverse: bool = False  # for a single direction; of two, the second is the reversed one
    batch_first: bool = False
    save: tuple[str, ...] = ()
    recompute: bool = False
    packed_batch: int | None = None  # the first of "batch_sizes"

    @property
    def results(self) -> list[str]:
        return [*["y"] * (self.form != "step"), *self.cell.states, *(f"gates.{name}" for name in self.save)]

    def weight_name(self, part: str, layer: int = 0, direction: int = 0) -> str:
        return torch_name(part, layer, direction) if self.form == "stack" else part

    def frozen_name(self, name: str) -> str:
        """This form's name for one of `FrozenWeights.arrays`."""
        part = name.removesuffix("_l0")
        return name if self.form == "stack" else next((k for k, v in TORCH_NAMES.items() if v == part), part)

    def sizes(self, inputs: Mapping[str, Shaped]) -> Sizes:
        """Checks only the weights."""
        return check_weights(self.cell, inputs, self.layers, self.directions, self.weight_name)

    def check(self, inputs: Mapping[str, Shaped], frozen: FrozenWeights | None = None) -> Signature:
        """The shape rule. The numbers of steps and of sequences may be symbols, ours or PyTorch's."""
        return Signature(self, inputs, frozen)

    def _step_axis(self, rank: int) -> int:
        return int(self.batch_first and rank == 3)

    def step_axes(self, inputs: Mapping[str, Shaped]) -> dict[str, int]:
        """The axis that grows with the sequences, in each input that has one."""
        if self.form == "step" or "x" not in inputs:
            return {}
        names = ["x", "mask", "reset", *self.cell.step_inputs, "dy", *(f"dgates.{name}" for name in self.save)]
        axes = dict.fromkeys(names, self._step_axis(len(inputs["x"].shape))) | {"batch_sizes": 0, "tape": 0}
        return {name: axis for name, axis in axes.items() if name in inputs and axis < len(inputs[name].shape)}

    def with_indices(self, x_shape: Sequence[int], lengths: Any = None, batch_sizes: Any = None) -> Self:
        """Sets `packed_batch`, and checks what the kernels also do, but with the offending value named."""
        if lengths is not None and len(x_shape) > 1:
            _check_lengths(_as_indices(lengths, "lengths"), x_shape[self._step_axis(len(x_shape))])
        if batch_sizes is None:
            return self
        batch_sizes = _as_indices(batch_sizes, "batch_sizes")
        if len(x_shape) == 2:
            _check_batch_sizes(batch_sizes, x_shape[0])
        return self._replace(packed_batch=int(batch_sizes[:1].sum()))

    def with_values(self, arrays: Mapping[str, Array]) -> Self:
        return self.with_indices(np.shape(arrays.get("x", ())), arrays.get("lengths"), arrays.get("batch_sizes"))


def gathered(given: Mapping[str, Any]) -> dict[str, Array]:
    """Those that are not None, as arrays."""
    return {k: _as_indices(v, k) if k in INDICES else as_array(v, k) for k, v in given.items() if v is not None}


def _as_indices(value: Any, name: str) -> Array:
    array = as_array(value, name)
    array = array if array.size else array.astype(np.int64)  # NumPy makes floats of an empty list
    _check_index_type(name, array)
    return array


def _check_index_type(name: str, array: Shaped) -> None:
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} has type {array.dtype}; expected integers")
    if len(array.shape) != 1:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected one axis")


def _check_lengths(lengths: Array, steps: int) -> None:
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > steps))).size:
        raise ValueError(f"lengths[{wrong[0]}] is {lengths[wrong[0]]}; expected 0 to {steps}, the number of steps")


def _check_batch_sizes(batch_sizes: Array, rows: int) -> None:
    ceiling = np.concatenate([batch_sizes[:1], batch_sizes[:-1]])
    if (wrong := np.flatnonzero((batch_sizes < 0) | (batch_sizes > ceiling))).size:
        found = f"batch_sizes[{wrong[0]}] is {batch_sizes[wrong[0]]}"
        raise ValueError(f"{found}; expected sizes that never rise, none negative")
    if (total := int(batch_sizes.sum(dtype=np.float64))) != rows:
        raise ValueError(f"batch_sizes adds up to {total}; expected {rows}, the number of rows of x")


class Signature:
    """A call whose arguments have been checked. It also turns the caller's axes into those of the kernels."""

    def __init__(self, call: Description, inputs: Mapping[str, Shaped], frozen: FrozenWeights | None) -> None:
        if "x" not in inputs:
            raise TypeError("x is None; expected an array")
        self.call, self.depth = call, call.layers * call.directions
        if call.form != "stack" and self.depth != 1:
            raise ValueError(f"a call of form {call.form!r} has one layer and one direction")
        if frozen is None:
            self.sizes = call.sizes(inputs)
            first: Shaped = inputs[call.weight_name("w_ih")]
        elif (frozen.cell, frozen.layers, frozen.directions) == (call.cell, call.layers, call.directions):
            self.sizes, first = frozen.sizes, frozen.arrays["weight_ih_l0"]
        else:
            raise ValueError("the frozen weights are for another cell, or other numbers of layers and directions")
        self.cell, self.dtype = call.cell.sized(self.sizes), first.dtype
        self.tape_dtype = ts.arithmetic_type(self.dtype)
        self._check_batch(inputs, first.shape[1])
        self._check_extras(inputs)
        if unknown := [name for name in call.save if name not in self.cell.widths or call.save.count(name) > 1]:
            known = ", ".join(self.cell.widths)
            raise ValueError(f"save names {unknown[0]!r}; expected each at most once, out of {known}")
        shapes = {"y": (*self.leading, call.directions * self.cell.output)}
        shapes |= {name: self._state_shape(width) for name, width in self.cell.states.items()}
        shapes |= {f"gates.{name}": (*self.leading, self.depth * self.cell.widths[name]) for name in call.save}
        self.shapes = {name: shapes[name] for name in call.results}
        self._keeps = "keep" in inputs

    def _check_batch(self, inputs: Mapping[str, Shaped], features: int) -> None:
        call, shape = self.call, tuple(inputs["x"].shape)
        if "batch_sizes" in inputs:
            self.axes: tuple[str, ...] = ("rows",)
        elif call.form == "step":
            self.axes = () if len(shape) == 1 else ("batch",)
        elif call.form == "stack" and len(shape) == 2:
            self.axes = ("steps",)
        else:
            self.axes = ("batch", "steps") if call.batch_first else ("steps", "batch")
        if len(shape) != len(self.axes) + 1:
            raise ValueError(f"x has shape {shape}; expected ({', '.join(self.axes)}, {features})")
        self.leading, self._batched = shape[:-1], self.axes not in ((), ("steps",))
        self._expect_by_step(inputs, "x", features)
        sizes = dict(zip(self.axes, self.leading, strict=True))
        self.steps, self.batch = sizes.get("steps", 1), sizes.get("batch", 1)
        for name in INDICES:
            if name in inputs:
                _check_index_type(name, inputs[name])
        if "batch_sizes" in inputs:
            if "lengths" in inputs:
                raise ValueError("lengths and batch_sizes were both given; expected one or the other")
            assert call.packed_batch is not None, "see with_indices"
            self.steps, self.batch = inputs["batch_sizes"].shape[0], call.packed_batch
        elif "lengths" in inputs:
            expect("lengths", inputs["lengths"], (self.batch,), "one for each sequence")

    def _check_extras(self, inputs: Mapping[str, Shaped]) -> None:
        cell, leading = self.cell, self.leading
        axes = ["layers * directions"] * (self.call.form == "stack") + ["batch"] * self._batched + ["width"]
        for name, width in [*((f"{name}0", width) for name, width in cell.states.items()), ("keep", cell.output)]:
            if name in inputs:
                expect(name, inputs[name], self._state_shape(width), f"that is ({', '.join(axes)})", self.dtype)
        if missing := [name for name in cell.step_inputs | cell.sequence_inputs if name not in inputs]:
            raise TypeError(f"{missing[0]} is missing: it is an input of {cell.name}")
        for name, width in cell.step_inputs.items():
            self._expect_by_step(inputs, name, width)
        for name, width in cell.sequence_inputs.items():
            expect(name, inputs[name], (*[self.batch] * self._batched, width), "a row for each sequence", self.dtype)
        if "reset" in inputs:
            expect("reset", inputs["reset"], leading, f"that is ({', '.join(self.axes)})")
        if "mask" in inputs:
            by_unit = [] if cell.definition.projected else [(*leading, cell.hidden)]
            found = tuple(inputs["mask"].shape)
            if not any(len(found) == len(shape) and found == shape for shape in [leading, (*leading, 1), *by_unit]):
                raise ValueError(f"mask has shape {found}; expected {' or '.join(map(str, [leading, *by_unit]))}")

    def _expect_by_step(self, inputs: Mapping[str, Shaped], name: str, width: int) -> None:
        expect(name, inputs[name], (*self.leading, width), f"that is ({', '.join([*self.axes, 'width'])})", self.dtype)

    def _state_shape(self, width: int) -> ts.Shape:
        return (*[self.depth] * (self.call.form == "stack"), *[self.batch] * self._batched, width)

    @property
    def tape_shapes(self) -> list[ts.Shape]:
        """Of the parts that lie one after another: each layer's own, and then the outputs between layers."""
        call, cell = self.call, self.cell
        rows = (1, *self.leading) if self.axes == ("rows",) else (self.steps, self.batch)
        if call.recompute:
            own = checkpoint_count(self.steps), call.directions, self.batch, sum(cell.states.values())
        else:
            own = call.directions, rows[0], rows[1], tape_width(cell, self._keeps)
        return [*[own] * call.layers, *[(*rows, call.directions * cell.output)] * (call.layers - 1)]

    @property
    def tape_size(self) -> int:
        """In elements of `tape_dtype`."""
        return sum([math.prod(shape) for shape in self.tape_shapes])

    def by_step(self, array: Viewable) -> Viewable:
        """Sees an array over steps as [steps, batch, ...], or as [1, rows, ...] if it is packed."""
        if self.axes == ("batch", "steps"):
            return array.transpose(1, 0, *range(2, len(array.shape)))
        return _indexed(array, ALL if "steps" in self.axes else None, ALL if self._batched else None)

    def by_layer(self, array: Viewable) -> Viewable:
        """Sees a state as [layers * directions, batch, width]."""
        return _indexed(array, ALL if self.call.form == "stack" else None, ALL if self._batched else None)

    def by_sequence(self, array: Viewable) -> Viewable:
        return _indexed(array, ALL if self._batched else None)

    def mask(self, array: Viewable) -> Viewable:
        """As [steps, batch, 1 or hidden]."""
        array = self.by_step(array)
        return array if len(array.shape) == 3 else _indexed(array, ALL, ALL, None)


def _indexed(array: Viewable, *key: slice | None) -> Viewable:
    return array.view(*key) if isinstance(array, Buffer) else array[key]


def initial_states(cell: CellDefinition, state: Any) -> dict[str, Any]:
    """`state` is None, the one state of a cell that has one, or a tuple with an array or None for each."""
    if state is None:
        return {}
    names = [f"{name}0" for name in cell.states]
    if len(names) == 1 and not (type(state) is tuple and len(state) == 1):
        return {names[0]: state}
    if not isinstance(state, tuple | list) or len(state) != len(names):
        found = f"{len(state)} items" if isinstance(state, tuple | list) else f"type {type(state).__name__}"
        raise TypeError(f"state has {found}; expected a tuple ({', '.join(cell.states)})")
    return dict(zip(names, state, strict=True))


def refuse_unknown(cell: CellDefinition, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{cell.name} takes no argument called {unknown[0]!r}")

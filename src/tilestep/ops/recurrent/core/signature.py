"""What a call means: its description, the checks of its arguments, and the shapes of its results.

Nothing here adds to a program. Each error names the argument, what it was and what was expected.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import CellDefinition
from tilestep.ops.recurrent.core.layer import ALL
from tilestep.ops.recurrent.core.sizes import Sizes, learn
from tilestep.ops.recurrent.core.tape import checkpoint_count, tape_width
from tilestep.ops.recurrent.core.weights import (
    TORCH_NAMES,
    FrozenWeights,
    Shaped,
    check_weights,
    direction_of,
    expect,
    torch_name,
)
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

    def check(self, inputs: Mapping[str, Shaped], frozen: FrozenWeights | None = None) -> Signature:
        """The shape rule. The numbers of steps and of sequences may be symbols, ours or PyTorch's."""
        return Signature(self, inputs, frozen)

    def leading_rank(self, x_shape: Sequence[int]) -> int:
        """How many axes x has for the steps and the batch."""
        return len(x_shape) - self.cell.x_rank

    def step_axis(self, x_shape: Sequence[int]) -> int:
        return int(self.batch_first and self.leading_rank(x_shape) == 2)

    def varying_axes(self, inputs: Mapping[str, Shaped], frozen: FrozenWeights | None = None) -> dict[str, Any]:
        """For a planner: the axis that grows with the sequences, in each input that has one.

        A scan's kernels are compiled for the sizes that are not symbols, so if it may be one, the batch varies too.
        """
        signature, cell = self.check(inputs, frozen), self.cell
        names = ["x", "mask", "reset", *cell.step_inputs, "dy", *(f"dgates.{name}" for name in self.save)]
        if signature.cell.has_product or not signature.cell.is_gated:
            states = [*cell.layer_inputs, *[f"d{name}" for name in cell.states]]
            batch = dict.fromkeys(states, int(self.form == "stack")) | dict.fromkeys(cell.sequence_inputs, 0)
            by_step = dict.fromkeys(names, range(len(signature.leading)))
            return by_step | dict.fromkeys(INDICES, 0) | (batch if signature.is_batched else {})
        if self.form == "step":
            return {}
        return dict.fromkeys(names, self.step_axis(inputs["x"].shape)) | {"batch_sizes": 0, "tape": 0}

    def with_indices(self, x_shape: Sequence[int], lengths: Any = None, batch_sizes: Any = None) -> Self:
        """Sets `packed_batch`, and checks what the kernels also do, but with the offending value named."""
        if lengths is not None and self.leading_rank(x_shape) > 0:
            _check_lengths(_as_indices(lengths, "lengths"), x_shape[self.step_axis(x_shape)])
        if batch_sizes is None:
            return self
        batch_sizes = _as_indices(batch_sizes, "batch_sizes")
        if self.leading_rank(x_shape) == 1:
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
        weights, name_of = (inputs, call.weight_name) if frozen is None else (frozen.arrays, torch_name)
        if frozen is None:
            sizes = check_weights(call.cell, inputs, call.layers, call.directions, call.weight_name)
        elif (frozen.cell, frozen.layers, frozen.directions) == (call.cell, call.layers, call.directions):
            sizes = frozen.sizes
        else:
            raise ValueError("the frozen weights are for another cell, or other numbers of layers and directions")
        first, *_ = *ts.leaves(direction_of(call.cell, weights, lambda part: name_of(part, 0, 0))), inputs["x"]
        if first.dtype not in ts.FLOATS:
            raise TypeError(f"x has type {first.dtype}; expected float16, bfloat16, float32 or float64")
        self.cell, self.dtype = call.cell.sized(_with_inputs(call.cell, sizes, inputs)), first.dtype
        self.tape_dtype = ts.arithmetic_type(self.dtype)
        self._check_batch(inputs, first.shape[1:] if call.cell.gates else self.cell.shapes["x"])
        self._check_extras(inputs)
        self.shapes = self._result_shapes()
        self._keeps = "keep" in inputs

    def _result_shapes(self) -> dict[str, ts.Shape]:
        call, cell = self.call, self.cell

        def side_by_side(shape: ts.Shape, count: int) -> ts.Shape:
            return *shape[:-1], count * shape[-1]

        y = side_by_side(cell.saved_shapes[call.cell.output], call.directions)
        if call.layers > 1 and not cell.gates and y != cell.shapes["x"]:
            raise ValueError(f"a layer of {cell.name} gives shape {y}, and the next one takes {cell.shapes['x']}")
        if unknown := [name for name in call.save if name not in cell.widths or call.save.count(name) > 1]:
            raise ValueError(f"save names {unknown[0]!r}; expected each at most once, out of {', '.join(cell.widths)}")
        shapes = {"y": (*self.leading, *y)} | {name: self._state_shape(cell.shapes[name]) for name in cell.states}
        shapes |= {f"gates.{k}": (*self.leading, *side_by_side(cell.saved_shapes[k], self.depth)) for k in call.save}
        return {name: shapes[name] for name in call.results}

    def _check_batch(self, inputs: Mapping[str, Shaped], features: ts.Shape) -> None:
        call, shape = self.call, tuple(inputs["x"].shape)
        rank = call.leading_rank(shape)
        if "batch_sizes" in inputs:
            self.axes: tuple[str, ...] = ("rows",)
        elif call.form == "step":
            self.axes = () if rank == 0 else ("batch",)
        elif call.form == "stack" and rank == 1:
            self.axes = ("steps",)
        else:
            self.axes = ("batch", "steps") if call.batch_first else ("steps", "batch")
        if rank != len(self.axes):
            raise ValueError(f"x has shape {shape}; expected ({', '.join(map(str, [*self.axes, *features]))})")
        self.leading, self.is_batched = shape[:rank], self.axes not in ((), ("steps",))
        self._expect(inputs, "x", self.axes, (*self.leading, *features))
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
        cell, leading, batch = self.cell, self.leading, ["batch"] * self.is_batched
        states = {f"{name}0": cell.shapes[name] for name in cell.states} | {"keep": (cell.output,)}
        for name in [name for name in states if name in inputs]:
            axes = ["layers * directions"] * (self.call.form == "stack") + batch
            self._expect(inputs, name, axes, self._state_shape(states[name]))
        for name in cell.step_inputs:
            self._expect(inputs, name, self.axes, (*leading, *cell.shapes[name]))
        for name in cell.sequence_inputs:
            self._expect(inputs, name, batch, (*[self.batch] * self.is_batched, *cell.shapes[name]))
        if "reset" in inputs:
            expect("reset", inputs["reset"], leading, f"that is ({', '.join(self.axes)})")
        self.masks_units = False
        if "mask" in inputs:
            results = [cell.definition.shapes[name] for name in (*cell.states, cell.definition.output)]
            by_unit = [(*leading, cell.hidden)] if all(shape == ("H",) for shape in results) else []
            found = tuple(inputs["mask"].shape)
            if not any(len(found) == len(shape) and found == shape for shape in [leading, (*leading, 1), *by_unit]):
                raise ValueError(f"mask has shape {found}; expected {' or '.join(map(str, [leading, *by_unit]))}")
            self.masks_units = len(found) > len(leading) and found[-1] != 1

    def _expect(self, inputs: Mapping[str, Shaped], name: str, axes: Sequence[str], shape: ts.Shape) -> None:
        declared, dtype = self.cell.definition.shapes.get(name.removesuffix("0"), ("H",)), self.cell.dtypes.get(name)
        meaning = f"that is ({', '.join([*axes, *(['width'] if len(declared) == 1 else map(str, declared))])})"
        expect(name, inputs[name], shape, meaning, self.dtype if dtype is None else None)
        if dtype is not None and not np.can_cast(inputs[name].dtype, dtype):
            raise TypeError(f"{name} has type {inputs[name].dtype}; expected {dtype}, as {self.cell.name} declares")

    def _state_shape(self, shape: ts.Shape) -> ts.Shape:
        return (*[self.depth] * (self.call.form == "stack"), *[self.batch] * self.is_batched, *shape)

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
        """In elements of `tape_dtype`. A scan's backward pass makes its own."""
        return sum([math.prod(shape) for shape in self.tape_shapes]) if self.cell.is_gated else 0

    def by_step(self, array: Viewable) -> Viewable:
        """Sees an array over steps as [steps, batch, ...], or as [1, rows, ...] if it is packed."""
        if self.axes == ("batch", "steps"):
            return array.transpose(1, 0, *range(2, len(array.shape)))
        return _indexed(array, ALL if "steps" in self.axes else None, ALL if self.is_batched else None)

    def by_layer(self, array: Viewable) -> Viewable:
        """Sees a state as [layers * directions, batch, width]."""
        return _indexed(array, ALL if self.call.form == "stack" else None, ALL if self.is_batched else None)

    def by_sequence(self, array: Viewable) -> Viewable:
        return _indexed(array, ALL if self.is_batched else None)

    def mask(self, array: Viewable) -> Viewable:
        """As [steps, batch, 1 or hidden]."""
        array = self.by_step(array)
        return array if len(array.shape) == 3 else _indexed(array, ALL, ALL, None)


def _with_inputs(cell: CellDefinition, sizes: Sizes, inputs: Mapping[str, Shaped]) -> Sizes:
    """The sizes that no weight gives come from the inputs."""
    known = sizes.known
    for name in [*["x"] * (not cell.gates), *cell.step_inputs, *cell.sequence_inputs]:
        if name not in inputs:
            raise TypeError(f"{name} is missing: it is an input of {cell.name}")
        learn(known, name, cell.shapes[name], inputs[name].shape)
    return Sizes.named(known, cell.projected)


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

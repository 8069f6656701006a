"""Frozen stacks for inference. They own a packed copy of their weights."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilestep.backends.cpu.target import Target, host
from tilestep.ir.types import DType, Shape, float64
from tilestep.language.definition import leaves, rebuilt
from tilestep.ops.recurrent.arguments import (
    Batch,
    check_weights,
    described,
    expect,
    explain_failure,
    gathered,
    initial_states,
    new_program,
    packed_batch,
    refuse_unknown,
    step_axes,
)
from tilestep.ops.recurrent.definition import CellDefinition
from tilestep.ops.recurrent.layer import Direction, Layer, add_packing
from tilestep.ops.recurrent.stacking import add_stack
from tilestep.ops.recurrent.words import PRECISIONS
from tilestep.runtime.arrays import Array, aligned_empty, as_array, layout
from tilestep.runtime.lengths import Described, Family, plan_for_length
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan, delivered, run_into
from tilestep.runtime.program import Buffer, Program

TORCH_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
PICKLE_FORMAT = 1
_KEY = re.compile(r"(.+)_l(0|[1-9]\d*)(_reverse)?")


def torch_name(part: str, layer: int, direction: int) -> str:
    return f"{TORCH_NAMES.get(part, part)}_l{layer}{'_reverse' * direction}"


def read_layers(cell: CellDefinition, weights: Mapping[str, Any]) -> list[Layer]:
    """Checks arrays or buffers under PyTorch's names, and sorts them into layers."""
    parts = [*TORCH_NAMES.values(), *cell.params]
    matches = [_KEY.fullmatch(key) if isinstance(key, str) else None for key in weights]
    if strangers := [key for key, match in zip(weights, matches, strict=True) if not match or match[1] not in parts]:
        raise ValueError(
            f"weights has {strangers[0]!r}; {cell.name} takes {', '.join(f'{part}_l0' for part in parts)} and so on"
        )
    count = 1 + max((int(match[2]) for match in matches if match), default=0)
    directions = 1 + any(match and match[3] for match in matches)
    layers: list[Layer] = []
    for number in range(count):
        own: list[Direction] = []
        for d in range(directions):
            w_ih, w_hh, b_ih, b_hh, *params = (weights.get(torch_name(part, number, d)) for part in parts)
            own.append(Direction(w_ih, w_hh, b_ih, b_hh, dict(zip(cell.params, params, strict=True))))
            sizes = check_weights(cell, own[d], lambda part: torch_name(part, number, d))  # noqa: B023
            first = layers[0].weights[0] if layers else own[0]
            assert isinstance(first, Direction)
            for part, array, model in zip(parts, own[d][:4], first[:4], strict=False):
                name = torch_name(part, number, d)
                if (array is None) != (model is None):
                    raise ValueError(f"weights has one of {torch_name(part, 0, 0)} and {name} without the other")
                if array is not None:
                    shape = (
                        (model.shape[0], directions * first.sizes(cell).output)
                        if number and part == "weight_ih"
                        else model.shape
                    )
                    expect(name, array, shape, f"to go with {torch_name(part, 0, 0)}", model.dtype)
        layers.append(Layer(cell, sizes, own))
    return layers


def frozen(layer: Layer, target: Target, precision: str | None) -> Layer:
    """A layer of arrays, with a packed copy of them in their place."""
    program, arrays = Program(target=target), leaves(list(layer.weights))
    buffers = [program.input_like("weights", array) for array in arrays]
    packed: dict[Buffer, Array] = {}

    def allocate(shape: Shape, dtype: DType) -> Buffer:
        buffer = program.output("packed", shape, dtype)
        packed[buffer] = aligned_empty(shape, dtype)
        return buffer

    layer = add_packing(
        program, layer._replace(weights=rebuilt(list(layer.weights), iter(buffers))), allocate, precision
    )
    Plan(program)(*arrays, out=list(packed.values()))
    return layer._replace(weights=rebuilt(layer.weights, (packed[buffer] for buffer in leaves(layer.weights))))


def held_by(program: Program, layer: Layer) -> Layer:
    """A frozen layer, with its arrays as the program's constants."""
    return layer._replace(weights=rebuilt(layer.weights, map(program.constant, leaves(layer.weights))))


def add_call(
    program: Program,
    layers: Sequence[Layer],
    buffers: Mapping[str, Buffer],
    inputs: int,
    dtype: DType,
    packed: int | None,
    batch_first: bool,
) -> None:
    """Checks a call with `torch.nn.LSTM`'s shapes, and adds its launches and outputs: y, then the states."""
    cell, sizes, directions = layers[0].cell, layers[0].sizes, layers[0].directions
    unbatched = packed is None and len(buffers["x"].shape) == 2
    batch, depth = Batch(program, buffers, inputs, dtype, packed, batch_first, unbatched), len(layers) * directions
    states = list(zip(cell.states, cell.widths(sizes), strict=True))
    initial = [batch.per_sequence(f"{name}0", depth, width) for name, width in states]
    y = batch.output("y", directions, sizes.output)
    final = [batch.state_output(name, depth, width) for name, width in states]
    add_stack(program, layers, batch.x, batch.rows, initial, y, final, batch.extras(cell, sizes, depth))


def _flat(out: Any) -> tuple[Any, ...]:
    """y or (y, state) as a flat tuple, in which a None keeps its place."""
    if not isinstance(out, tuple | list):
        return (out,)
    return (out[0], *out[1]) if len(out) == 2 and isinstance(out[1], tuple | list) else tuple(out)


class Stack:
    """Layers of any cell: `y, state = stack(x, state)`, with the shapes of `torch.nn.LSTM`.

    `weights` maps PyTorch's names (`weight_ih_l0`, `bias_hh_l1_reverse`; a cell's `gain` is `gain_l0`) to arrays.
    A `precision` of "int16" or "int8" does the two main products in integers: faster, and less exact.
    """

    def __init__(
        self,
        cell: CellDefinition,
        weights: Mapping[str, Any],
        *,
        batch_first: bool = False,
        precision: str | None = None,
    ) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights has type {type(weights).__name__}; expected a mapping such as a state_dict")
        # The packed form suits only this CPU, so a plain copy serves for pickling and for other targets.
        self._weights = {name: as_array(value, str(name)).copy() for name, value in weights.items()}
        layers, first = read_layers(cell, self._weights), self._weights["weight_ih_l0"]
        if precision is not None and precision not in PRECISIONS:
            raise ValueError(f"precision is {precision!r}; expected 'int16', 'int8', or None for that of the weights")
        if precision and first.dtype == float64:
            raise ValueError(f"precision is {precision!r}, but the weights are float64; convert them to float32")
        self.precision = precision
        self.cell, self._batch_first = cell, bool(batch_first)
        self.input_size, self.dtype = first.shape[1], first.dtype
        self.hidden_size, self.output_size = layers[0].sizes
        self.num_layers, self.bidirectional = len(layers), layers[0].directions == 2
        self.layers = [frozen(layer, host(), precision) for layer in layers]
        self._single_state = len(cell.states) == 1
        self._plans: PlanCache[Plan] = PlanCache()
        self._recent: list[PlanCache[Plan]] = [PlanCache() for _ in range(4)]  # with and without state and lengths
        self._families: PlanCache[Family] = PlanCache()

    @property
    def batch_first(self) -> bool:
        return self._batch_first

    def __call__(
        self, x: Any, state: Any = None, lengths: Any = None, *, out: Any = None, **inputs: Any
    ) -> tuple[Array, Any]:
        """`inputs` may be `batch_sizes`, `mask`, `reset`, `keep` and the cell's own. `out` is y, or (y, state)."""
        result: Any = None
        states = () if state is None else (state,) if self._single_state else state
        if not inputs and type(states) is tuple and (state is None or len(states) == len(self.cell.states)):
            # A stream repeats its shapes, and the last entry point checks them in far less time than Python can.
            entry = self._recent[(state is None) + 2 * (lengths is None)].recent
            given = (x, *states) if lengths is None else (x, *states, lengths)
            if out is None:
                result = entry(*given)
            elif len(targets := _flat(out)) <= 1 + len(self.cell.states):
                result = entry(*given, *targets)
                if result is None and type(fresh := entry(*given)) is tuple:  # say, the state is updated in place
                    result = delivered(fresh, targets)
        if type(result) is not tuple:
            result = self._run(x, state, lengths, out, inputs)
        return result if self._single_state else (result[0], result[1:])

    def _run(self, x: Any, state: Any, lengths: Any, out: Any, inputs: dict[str, Any]) -> Any:
        arrays = self._arrays(x, state, lengths, inputs)
        plan = self._plan(arrays)
        explain_failure(arrays, arrays["x"].shape[self.batch_first and arrays["x"].ndim == 3])
        if not inputs and len(arrays) - (lengths is not None) == 1 + (state is not None) * len(self.cell.states):
            self._recent[(state is None) + 2 * (lengths is None)].recent = plan.entry
        return run_into(plan, list(arrays.values()), out if out is None else _flat(out))

    def plan(self, x: Any, state: Any = None, lengths: Any = None, **inputs: Any) -> Plan:
        return self._plan(self._arrays(x, state, lengths, inputs))

    def _arrays(self, x: Any, state: Any, lengths: Any, inputs: dict[str, Any]) -> dict[str, Array]:
        names = ["batch_sizes", "mask", "reset", "keep", *self.cell.step_inputs, *self.cell.sequence_inputs]
        refuse_unknown(self.cell, inputs, names)
        given = {"x": as_array(x, "x")} | initial_states(self.cell, state) | {"lengths": lengths}
        return gathered(given | {name: inputs.get(name) for name in names})

    def _plan(self, arrays: dict[str, Array]) -> Plan:
        def program(inputs: Mapping[str, Described]) -> Program:
            program = new_program(inputs)
            self.add_to(program, dict(zip(inputs, program.inputs, strict=True)), packed)
            return program

        def build() -> Plan:
            inputs = described(arrays)
            return plan_for_length(
                self._families, packed, inputs, step_axes(self.cell, inputs, self.batch_first), program
            )

        packed = packed_batch(arrays)
        return self._plans.get((packed, *arrays, *map(layout, arrays.values())), build)

    def add_to(self, program: Program, buffers: Mapping[str, Buffer], packed: int | None = None) -> None:
        """Adds a call to a program, for the program's own target. `buffers` has "x", and perhaps "h0" and the rest."""
        layers = self.layers
        if program.target != host():
            layers = [frozen(layer, program.target, self.precision) for layer in read_layers(self.cell, self._weights)]
        held = [held_by(program, layer) for layer in layers]
        add_call(program, held, buffers, self.input_size, self.dtype, packed, self.batch_first)

    def weights(self) -> dict[str, Array]:
        """A copy of the weights, under PyTorch's names."""
        return {name: array.copy() for name, array in self._weights.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": PICKLE_FORMAT,
            "cell": self.cell,
            "weights": self._weights,
            "batch_first": self.batch_first,
            "precision": self.precision,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (found := state.pop("format")) > PICKLE_FORMAT:
            raise ValueError(
                f"this stack was pickled in format {found}, by a later tilestep; this one reads {PICKLE_FORMAT}"
            )
        Stack.__init__(self, **state)

    def __repr__(self) -> str:
        sizes = (
            f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}, bidirectional={self.bidirectional}"
        )
        return f"{type(self).__name__}({self.cell}, {sizes}, batch_first={self.batch_first}, dtype={self.dtype})"

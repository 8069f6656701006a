"""Frozen stacks for inference. They own a packed copy of their weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from tilestep.ops.recurrent import CellDefinition, FrozenWeights, gathered, initial_states, refuse_unknown
from tilestep.recurrent.recurrence import Recurrence
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.plan import Plan, delivered, run_into
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Buffer, Layout, Program

PICKLE_FORMAT = 1
_WITH_STATE_ALONE = 2  # a kind of call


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
        self.frozen = FrozenWeights(
            cell, {name: as_array(value, str(name)) for name, value in weights.items()}, precision
        )
        # Copied only now that the sizes have been checked. It serves for pickling, and for packing for each target.
        self.frozen.arrays = self.weights()
        self.recurrence = Recurrence(
            cell, "stack", self.frozen.layers, self.frozen.directions, batch_first=bool(batch_first)
        )
        self.cell, self.precision, self.dtype, sizes = cell, precision, self.frozen.dtype, self.frozen.sizes
        self.hidden_size, self.output_size = sizes.hidden, sizes.output
        self.input_size = (
            self.frozen.arrays["weight_ih_l0"].shape[1] if cell.gates else sizes.known.get(str(cell.shapes["x"][-1]), 0)
        )
        self.num_layers, self.bidirectional = self.frozen.layers, self.frozen.directions == 2
        self._single_state = len(cell.states) == 1
        self._planner = Planner(
            self._build, varying=lambda inputs, _: self.recurrence.varying_axes(inputs, self.frozen)
        )
        self._stream = self._planner.recent[_WITH_STATE_ALONE]

    @property
    def batch_first(self) -> bool:
        return self.recurrence.batch_first

    def __call__(
        self, x: Any, state: Any = None, lengths: Any = None, *, out: Any = None, **inputs: Any
    ) -> tuple[Array, Any]:
        """`inputs` may be `batch_sizes`, `mask`, `reset`, `keep` and the cell's own. `out` is y, or (y, state)."""
        if lengths is None and out is None and not inputs:  # a stream pays for each operation here at every step
            is_pair = type(state) is tuple and len(state) == 2 and not self._single_state
            if type(result := self._stream(x, state[0], state[1]) if is_pair else self._stream(x, state)) is tuple:
                return (result[0], (result[1], result[2])) if is_pair else result
        return self._call(x, state, lengths, out, inputs)

    def _call(self, x: Any, state: Any, lengths: Any, out: Any, inputs: dict[str, Any]) -> tuple[Array, Any]:
        result: Any = None
        states = () if state is None else (state,) if self._single_state else state
        kind = (state is None) + 2 * (lengths is None)
        if not inputs and type(states) is tuple and (state is None or len(states) == len(self.cell.states)):
            # The recent plans check the arrays in far less time than Python can.
            entry = self._planner.recent[kind]
            given = (x, *states) if lengths is None else (x, *states, lengths)
            if out is None:
                result = entry(*given)
            elif len(targets := _flat(out)) <= 1 + len(self.cell.states):
                result = entry(*given, *targets)
                if result is None and type(fresh := entry(*given)) is tuple:  # say, the state is updated in place
                    result = delivered(fresh, targets)
        if type(result) is not tuple:
            arrays = self._arrays(x, state, lengths, inputs)
            usual = 1 + (lengths is not None) + (state is not None) * len(self.cell.states)
            plan = self._plan(arrays, kind if not inputs and len(arrays) == usual else None)
            result = run_into(plan, list(arrays.values()), out if out is None else _flat(out))
        self._stream = self._planner.recent[_WITH_STATE_ALONE]
        return result if self._single_state else (result[0], result[1:])

    def plan(self, x: Any, state: Any = None, lengths: Any = None, **inputs: Any) -> Plan:
        return self._plan(self._arrays(x, state, lengths, inputs))

    def _arrays(self, x: Any, state: Any, lengths: Any, inputs: dict[str, Any]) -> dict[str, Array]:
        names = ["batch_sizes", "mask", "reset", "keep", *self.cell.step_inputs, *self.cell.sequence_inputs]
        refuse_unknown(self.cell, inputs, names)
        given = {"x": as_array(x, "x")} | initial_states(self.cell, state) | {"lengths": lengths}
        return gathered(given | {name: inputs.get(name) for name in names})

    def _plan(self, arrays: dict[str, Array], kind: Hashable = None) -> Plan:
        layouts = {name: Layout.of(array) for name, array in arrays.items()}
        return self._planner.plan(layouts, self.recurrence.with_values(arrays).packed_batch, kind=kind)

    def _build(self, inputs: Mapping[str, Layout], packed_batch: int | None) -> Program:
        program = Program.taking(inputs)
        self.add_to(program, dict(zip(inputs, program.inputs, strict=True)), packed_batch)
        return program

    def add_to(self, program: Program, buffers: Mapping[str, Buffer], packed_batch: int | None = None) -> None:
        """Adds a call to a program, for the program's own target. `buffers` has "x", and perhaps "h0" and the rest."""
        self.recurrence._replace(packed_batch=packed_batch).add_forward(program, buffers, frozen=self.frozen)

    def weights(self) -> dict[str, Array]:
        """A copy of the weights, under PyTorch's names."""
        return {name: array.copy() for name, array in self.frozen.arrays.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": PICKLE_FORMAT,
            "cell": self.cell,
            "weights": self.frozen.arrays,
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

"""One call of a cell as an operator: one layer, one direction, on the caller's current weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilestep.ops.recurrent.arguments import Batch, check_weights, explain_failure, gathered, packed_batch
from tilestep.ops.recurrent.cell import CellDefinition
from tilestep.ops.recurrent.forward import Results
from tilestep.ops.recurrent.layer import Direction, Layer, add_layer
from tilestep.runtime.arrays import Array, layout
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan, run_into
from tilestep.runtime.program import Buffer, Program


class Named(tuple[Any, ...]):
    """A tuple of arrays that also gives each by its name, as an attribute or a key."""

    names: Sequence[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(f"there is no {name!r}; there are {', '.join(self.names)}")
        return self[self.names.index(name)]

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__(key) if isinstance(key, str) else super().__getitem__(key)


class Result(Named):
    """Unpacks as (y, *states). `gates` holds what was asked to be saved, or is None."""

    gates: Named | None = None

    @staticmethod
    def of(outputs: Sequence[Array], states: tuple[str, ...], saved: tuple[str, ...]) -> Result:
        result = Result(outputs[: 1 + len(states)])
        result.names = ("y", *states)
        if saved:
            result.gates = Named(outputs[1 + len(states) :])
            result.gates.names = saved
        return result


_plans: PlanCache[Plan] = PlanCache()
_recent: PlanCache[list[Any]] = PlanCache()  # for each kind of call, the entry point that served the last one


class Call:
    def __init__(
        self, cell: CellDefinition, given: dict[str, Any], reverse: bool, save: tuple[str, ...], out: Any
    ) -> None:
        self.cell, self.reverse, self.save, self.out = cell, bool(reverse), save, out
        self.given = {name: value for name, value in given.items() if value is not None}
        self.kind = (cell, self.reverse, save, *self.given)

    def plan(self) -> Plan:
        return self._plan(gathered(self.given))

    def _plan(self, arrays: dict[str, Array]) -> Plan:
        if "x" not in arrays:
            raise TypeError("x is None; expected an array")
        packed = packed_batch(arrays)
        return _plans.get(
            (self.kind, packed, *map(layout, arrays.values())), lambda: Plan(self.program(arrays, packed))
        )

    def run(self) -> Result:
        recent = _recent.get(self.kind, list)
        outputs = recent[0](*self.given.values()) if recent and self.out is None else None
        if type(outputs) is not tuple:
            arrays = gathered(self.given)
            plan = self._plan(arrays)
            explain_failure(arrays, len(arrays["x"]))
            outputs = run_into(plan, list(arrays.values()), self.out)
            recent[:] = [plan.entry]
        return Result.of(outputs, self.cell.states, self.save)

    def program(self, arrays: dict[str, Array], packed: int | None) -> Program:
        program = Program()
        buffers = {name: program.input_like(name, array) for name, array in arrays.items()}
        layer, batch, initial = layer_of(self.cell, program, buffers, packed, self.reverse)
        exposed, widths = self.cell.traits(layer.sizes).exposed, self.cell.widths(layer.sizes)
        if unknown := [name for name in self.save if name not in exposed or self.save.count(name) > 1]:
            raise ValueError(f"save names {unknown[0]!r}; expected each at most once, out of {', '.join(exposed)}")
        results = Results(
            batch.output("y", 1, layer.sizes.output),
            [batch.state_output(name, None, width) for name, width in zip(self.cell.states, widths, strict=True)],
            {name: batch.output(f"gates.{name}", 1, exposed[name]) for name in self.save},
        )
        add_layer(program, layer, batch.x, batch.rows, initial, results, batch.extras(self.cell, layer.sizes, None))
        return program


def layer_of(
    cell: CellDefinition, program: Program, buffers: dict[str, Buffer], packed: int | None, reverse: bool
) -> tuple[Layer, Batch, list[Buffer | None]]:
    """Checks an operator's arguments. Gives the layer, its rows and its initial states."""
    w_ih, w_hh, b_ih, b_hh = map(buffers.get, ("w_ih", "w_hh", "b_ih", "b_hh"))
    direction = Direction(w_ih, w_hh, b_ih, b_hh, {name: buffers.get(name) for name in cell.params})
    sizes = check_weights(cell, direction)
    batch = Batch(program, buffers, direction.w_ih.shape[1], direction.w_ih.dtype, packed)
    initial = [batch.per_sequence(f"{name}0", None, n) for name, n in zip(cell.states, cell.widths(sizes), strict=True)]
    return Layer(cell, sizes, [direction], reverse), batch, initial

"""The gradient of a recurrent layer, by its own backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilestep.graph.array import Array
from tilestep.graph.gated import Gated
from tilestep.graph.gradients import Gradients, Pullback, linearise
from tilestep.graph.nodes import Operator, Value, apply
from tilestep.ir.types import TileType
from tilestep.ops.recurrent import NOT_DIFFERENTIABLE, Description, layers
from tilestep.runtime.program import Buffer, Program


@dataclass(frozen=True)
class _Pass(Operator):
    """The forward pass, which also gives a tape; or the backward one, if any gradients are `wanted`."""

    call: Description
    names: tuple[str, ...]
    wanted: tuple[str, ...] = ()

    def folds(self) -> bool:
        return False

    def types(self, *inputs: Value) -> Sequence[TileType]:
        named = dict(zip(self.names, inputs, strict=True))
        signature = self.call.check(named)
        if self.wanted:
            return [TileType(signature.dtype, named[name].shape) for name in self.wanted]
        results = [TileType(signature.dtype, shape) for shape in signature.shapes.values()]
        return [*results, TileType(signature.tape_dtype, (signature.tape_size,))]

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        named = dict(zip(self.names, inputs, strict=True))
        add, names = (
            (layers.add_backward, self.wanted) if self.wanted else (layers.add_forward, (*self.call.results, "tape"))
        )
        add(program, self.call.check(named), named, dict(zip(names, outputs, strict=True)))


@linearise.register
def _gated(layer: Gated, inputs: list[Array], wanted: list[bool]) -> tuple[list[Array], Pullback] | None:
    names = [name for name, flag in zip(layer.names, wanted, strict=True) if flag and name not in NOT_DIFFERENTIABLE]
    if not names:
        return None
    values = [x.value for x in inputs]
    *results, tape = apply(_Pass(layer.call, layer.names), *values)

    def pull(seeds: Sequence[Array | None]) -> Gradients:
        given = {f"d{name}": g.value for name, g in zip(layer.call.results, seeds, strict=True) if g is not None}
        backward = _Pass(layer.call, (*layer.names, "tape", *given), tuple(names))
        gradients = dict(zip(names, map(Array, apply(backward, *values, tape, *given.values())), strict=True))
        return [gradients.get(name) for name in layer.names]

    return list(map(Array, results)), pull

"""A cell's call as a scan for each layer and direction, with the schedules and the gradient of any other scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilestep.language as ts
from tilestep.graph.array import Array, asarray
from tilestep.graph.cells.meanings import MEANINGS
from tilestep.graph.functions import arange, minimum, where, zeros
from tilestep.graph.gradients import or_zeros, vjp
from tilestep.graph.graph import trace
from tilestep.graph.indexing import cumsum, scatter, take
from tilestep.graph.nodes import Operator, Value, apply
from tilestep.graph.scan.function import StepFunction, scan
from tilestep.graph.training import add_block
from tilestep.ir.types import TileType
from tilestep.laziness import cached_property
from tilestep.ops.dense import add_copy
from tilestep.ops.recurrent import FrozenWeights, PlainCall, Signature, cpu
from tilestep.runtime.program import Buffer, Program

Buffers = Mapping[str, Buffer]


@dataclass(frozen=True)
class _Lengths(Operator):
    """Of each sequence, checked when the program runs. Its input is those, or the batch sizes of so many `rows`."""

    steps: int
    batch: int
    rows: int | None

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(ts.int64, (self.batch,))]

    def folds(self) -> bool:
        return False

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        given = (inputs[0], None, 0) if self.rows is None else (None, inputs[0], self.rows)
        lengths = cpu.add_batch(program, self.steps, self.batch, *given).lengths
        assert lengths
        add_copy(program, lengths, outputs[0])


class ScannedCall(PlainCall):
    meanings, hoists = MEANINGS, True

    def live_rows(self) -> Array:
        signature = self.signature
        given, rows = ("lengths", None) if "lengths" in self.arrays else ("batch_sizes", signature.leading[0])
        (lengths,) = apply(_Lengths(signature.steps, signature.batch, rows), self.arrays[given].value)
        return arange(signature.steps)[:, None] < Array(lengths)

    @cached_property
    def _places(self) -> Array:
        """[steps, batch]: the packed row of each, or one past the last."""
        live = self.live_rows()
        return where(live, cumsum(live.reshape(-1).astype(ts.int64), 0).reshape(live.shape) - 1, self._rows)

    @property
    def _rows(self) -> int:
        return self.signature.leading[0]

    def padded(self, rows: Array) -> Array:
        if self._rows == 0:
            return zeros((self.signature.steps, self.signature.batch, *rows.shape[1:]), rows.dtype)
        return take(rows, minimum(self._places, self._rows - 1), 0)

    def packed(self, array: Array) -> Array:
        count = self.signature.steps * self.signature.batch
        flat = array.reshape(count, *array.shape[2:])
        if self._rows == 0:
            return flat[:0]
        sources = scatter(zeros(self._rows + 1, ts.int64), [self._places.reshape(count)], arange(count))
        return take(flat, sources[: self._rows], 0)

    def scan(self, step: StepFunction, carry: list[Array], xs: list[Array], reverse: bool) -> Any:
        return scan(step, carry, xs, reverse=reverse)


def add_forward(
    program: Program, signature: Signature, inputs: Buffers, outputs: Buffers, frozen: FrozenWeights | None = None
) -> None:
    """As `layers.add_forward`, but with no tape."""
    call = signature.call
    weights = {call.frozen_name(name): array for name, array in frozen.arrays.items()} if frozen else {}

    def results(arrays: dict[str, Array]) -> dict[str, Array]:
        given = arrays | {name: asarray(array) for name, array in weights.items()}
        return dict(zip(call.results, ScannedCall(signature, given, differentiated=False).results(), strict=True))

    graph = trace(results, inputs, frozen.precision if frozen else None)
    add_block(program, graph.block, [*inputs.values()], [outputs[name] for name in call.results])


def add_backward(program: Program, signature: Signature, inputs: Buffers, gradients: Buffers) -> None:
    """What a scan keeps is its schedule's choice, which two programs may make differently. So this runs both passes."""

    def pulled_back(arrays: dict[str, Array]) -> dict[str, Array]:
        def results(*own: Array) -> list[Array]:
            given = arrays | dict(zip(gradients, own, strict=True))
            return ScannedCall(signature, given, differentiated=True).results()

        sources = [arrays[name] for name in gradients]
        found = vjp(results, *sources)[1]([arrays.get(f"d{name}") for name in signature.call.results])
        return dict(zip(gradients, or_zeros(found, sources), strict=True))

    add_block(program, trace(pulled_back, inputs).block, [*inputs.values()], [*gradients.values()])

"""Adds a checked call to a program, a layer at a time, by the schedules of the program's device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import tilestep.language as ts
from tilestep.ops.copying import add_copy, add_sum
from tilestep.ops.recurrent import cpu
from tilestep.ops.recurrent.core.layer import ALL, Direction, Extras, Gradients, Layer, Results
from tilestep.ops.recurrent.core.signature import Signature
from tilestep.ops.recurrent.core.weights import FrozenWeights, direction_of, expect
from tilestep.runtime.program import Buffer, Program

Buffers = Mapping[str, Buffer]


def add_forward(
    program: Program, signature: Signature, inputs: Buffers, outputs: Buffers, frozen: FrozenWeights | None = None
) -> None:
    """Writes those results that `outputs` names, and a "tape" if it names one. y's last axis may be split."""
    call = signature.call
    if frozen is not None:
        named = frozen.arrays.items()
        inputs = {**inputs, **{call.frozen_name(name): program.constant(array) for name, array in named}}
    layers = _Stack(program, signature, inputs).layers(outputs, outputs.get("tape"))
    _schedules(program).add_forward(program, layers, call.recompute, frozen)


def add_backward(program: Program, signature: Signature, inputs: Buffers, gradients: Buffers) -> None:
    """`inputs` also has the "tape", and "d" and a result's name for each result that has a gradient."""
    seeds = {name: inputs[f"d{name}"] for name in signature.shapes if f"d{name}" in inputs}
    _Stack(program, signature, inputs).add_backward(seeds, gradients)


def _schedules(program: Program) -> ModuleType:
    """Each has `add_batch`, `add_forward` and `add_backward`."""
    if program.device == "cuda":
        from tilestep.ops.recurrent import cuda  # it needs PyTorch

        return cuda
    if program.device == "ascend":
        from tilestep.ops.recurrent import ascend

        return ascend
    return cpu


class _Stack:
    """Gives each layer its part of a checked call's buffers."""

    def __init__(self, program: Program, signature: Signature, inputs: Buffers) -> None:
        self.program, self.signature, self.inputs = program, signature, inputs
        self.call, self.cell = signature.call, signature.cell
        self.x = signature.by_step(inputs["x"])
        indices = inputs.get("lengths"), inputs.get("batch_sizes"), self.x.shape[1]
        self.batch = _schedules(program).add_batch(program, signature.steps, signature.batch, *indices)

    def _own(self, number: int) -> slice:
        return slice(number * self.call.directions, (number + 1) * self.call.directions)

    def _by_layer(self, buffer: Buffer | None, number: int) -> Buffer | None:
        return buffer and self.signature.by_layer(buffer).view(self._own(number))

    def _weights(self, buffers: Buffers, number: int) -> list[Direction[Any]]:
        names = [partial(self.call.weight_name, layer=number, direction=d) for d in range(self.call.directions)]
        return [direction_of(self.call.cell, buffers, name_of) for name_of in names]

    def _extras(self, number: int) -> Extras[Buffer]:
        inputs, signature = self.inputs, self.signature
        return Extras(
            signature.mask(inputs["mask"]) if "mask" in inputs else None,
            signature.by_step(inputs["reset"]) if "reset" in inputs else None,
            self._by_layer(inputs.get("keep"), number),
            {name: signature.by_step(inputs[name]) for name in self.cell.step_inputs},
            {name: signature.by_sequence(inputs[name]) for name in self.cell.sequence_inputs},
        )

    def _by_direction(self, buffer: Buffer, width: int) -> Buffer:
        return buffer if len(buffer.shape) == 4 else buffer.split(2, buffer.shape[2] // width, width)

    def _results(self, given: Buffers, number: int, y: Buffer | None) -> Results[Buffer]:
        saved = {
            name: self._by_direction(self.signature.by_step(given[f"gates.{name}"]), self.cell.widths[name])
            for name in self.call.save
            if f"gates.{name}" in given
        }
        return Results(
            y and self._by_direction(y, self.cell.output),
            [self._by_layer(given.get(name), number) for name in self.cell.states],
            {name: buffer.view(ALL, ALL, self._own(number)) for name, buffer in saved.items()},
        )

    def _between(self, dtype: ts.DType) -> list[Buffer]:
        """A buffer above each layer but the last. Two, in turn, are enough."""
        shape, count = (*self.x.shape[:2], self.call.directions * self.cell.output), self.call.layers - 1
        pair = [self.program.temporary(shape, dtype) for _ in range(min(2, count))]
        return [pair[number % 2] for number in range(count)]

    def _tape_parts(self, tape: Buffer) -> list[Buffer]:
        signature, parts, used = self.signature, [], 0
        if len(tape.shape) != 1 or tape.shape[0] < signature.tape_size or tape.dtype != signature.tape_dtype:
            expect("tape", tape, (signature.tape_size,), "as the forward pass gave it", signature.tape_dtype)
        for number, shape in enumerate(signature.tape_shapes):
            start, used = used, used + math.prod(shape)
            dtype = tape.dtype if number < self.call.layers else signature.dtype
            parts.append(tape.view(slice(start, used)).reshape(*shape, dtype=dtype))
        return parts

    def layers(self, results: Buffers, tape: Buffer | None, backward: bool = False) -> list[Layer]:
        """For the `backward` pass, `results` are their gradients."""
        count, dtype = self.call.layers, self.signature.dtype
        parts: Sequence[Buffer | None] = self._tape_parts(tape) if tape else [None] * count
        between = [part for part in parts[count:] if part] if tape else self._between(dtype)
        last = self.signature.by_step(results["y"]) if "y" in results else None
        above = [*(self._between(self.signature.tape_dtype) if backward else between), last]
        return [
            Layer(
                self.cell,
                self._weights(self.inputs, number),
                self.call.reverse,
                x,
                self.batch,
                [self._by_layer(self.inputs.get(f"{name}0"), number) for name in self.cell.states],
                self._extras(number),
                self._results(results, number, above[number]),
                parts[number],
            )
            for number, x in enumerate([self.x, *between])
        ]

    def add_backward(self, seeds: Buffers, gradients: Buffers) -> None:
        program, signature, cell = self.program, self.signature, self.cell
        if not signature.steps or not signature.batch:
            passed = {f"{name}0": seeds.get(name) for name in cell.states}
            for name, gradient in gradients.items():
                add_copy(program, passed.get(name), gradient)
            return
        layers = self.layers(seeds, self.inputs["tape"], backward=True)
        # Every direction of every layer has a share in the gradients of the cell's inputs.
        totals = {name: signature.by_step(gradients[name]) for name in cell.step_inputs if name in gradients}
        totals |= {name: signature.by_sequence(gradients[name]) for name in cell.sequence_inputs if name in gradients}
        shares = {
            name: program.temporary((signature.depth, *t.shape), signature.tape_dtype) for name, t in totals.items()
        }
        for share in shares.values():
            add_copy(program, None, share.reshape(math.prod(share.shape[:-1]), share.shape[-1]))
        wanted: list[Gradients] = []
        x = signature.by_step(gradients["x"]) if "x" in gradients else None
        for number, layer in enumerate(layers):
            own = {name: share.view(self._own(number)) for name, share in shares.items()}
            wanted.append(
                Gradients(
                    x,
                    self._weights(gradients, number),
                    [self._by_layer(gradients.get(f"{name}0"), number) for name in cell.states],
                    {name: own[name].transpose(1, 2, 0, 3) for name in cell.step_inputs if name in own},
                    {name: own[name] for name in cell.sequence_inputs if name in own},
                )
            )
            if number + 1 < len(layers) and ts.leaves(wanted[-1]) and layer.results.y:
                x = layer.results.y.reshape(*layers[number + 1].x.shape)
        for layer, own_wanted in zip(reversed(layers), reversed(wanted), strict=True):
            if ts.leaves(own_wanted):
                _schedules(program).add_backward(program, layer, own_wanted, self.call.recompute)
        for name, total in totals.items():
            add_sum(program, shares[name], total)

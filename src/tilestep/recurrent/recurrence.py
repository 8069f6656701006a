"""`Recurrence`: the one way to add a stack of recurrent layers to a program, for every front end and target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilestep.ops.recurrent import Description, FrozenWeights, Signature, UnsupportedOnGpu, expect, layers
from tilestep.runtime.program import Buffer, Program

Buffers = Mapping[str, Buffer]


class Recurrence(Description):
    """The description of a call, which can add itself to a program for any target."""

    __slots__ = ()

    def add_forward(
        self, program: Program, inputs: Buffers, frozen: FrozenWeights | None = None, taped: bool = False
    ) -> None:
        """The program gains an output for each of the `results`, and then a tape if `taped`."""
        signature = self.check(inputs, frozen)
        outputs: dict[str, Buffer] = {}
        if signature.cell.is_gated:
            outputs = {name: program.output(name, shape, signature.dtype) for name, shape in signature.shapes.items()}
        else:
            _scanned(program, signature).add_forward(program, signature, inputs, frozen)
        if taped:
            outputs["tape"] = program.output("tape", (signature.tape_size,), signature.tape_dtype)
        if signature.cell.is_gated:
            layers.add_forward(program, signature, inputs, outputs, frozen)

    def add_backward(self, program: Program, inputs: Buffers, wanted: Sequence[str]) -> None:
        """`inputs` also has the "tape", and "d" and a result's name for each result that has a gradient.

        The program gains an output for the gradient of each argument in `wanted`.
        """
        signature = self.check(inputs)
        for name, shape in signature.shapes.items():
            if f"d{name}" in inputs:
                expect(f"d{name}", inputs[f"d{name}"], shape, f"as {name} has", signature.dtype)
        if not signature.cell.is_gated:
            return _scanned(program, signature).add_backward(program, signature, inputs, wanted)
        outputs = {name: program.output(f"gradient of {name}", inputs[name].shape, signature.dtype) for name in wanted}
        layers.add_backward(program, signature, inputs, outputs)

    def add_phase(self, program: Program, phase: str, wanted: Sequence[str] = ()) -> Program:
        """Adds "inference", "forward" or "backward" on all of the program's inputs."""
        inputs = {buffer.allocation.name: buffer for buffer in program.inputs}
        if phase == "backward":
            self.add_backward(program, inputs, wanted)
        else:
            self.add_forward(program, inputs, taped=phase == "forward")
        return program


def refusal_off_cpu(signature: Signature) -> str | None:
    return None if signature.cell.is_gated else f"{signature.cell.name} runs as a scan, which only CPUs have"


def _scanned(program: Program, signature: Signature) -> Any:
    if program.device != "cpu":
        raise (UnsupportedOnGpu if program.device == "cuda" else ValueError)(refusal_off_cpu(signature))
    from tilestep.graph.cells import scanned  # the graph layer would add a sixth to the start of every program

    return scanned

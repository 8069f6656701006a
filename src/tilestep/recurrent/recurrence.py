"""`Recurrence`: the one way to add a stack of recurrent layers to a program, for every front end and target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilestep.ops.recurrent import Description, FrozenWeights, Signature, UnsupportedOnGpu, expect, layers, runs_as_scan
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
        outputs = {name: program.output(name, shape, signature.dtype) for name, shape in signature.shapes.items()}
        if taped:
            outputs["tape"] = program.output("tape", (signature.tape_size,), signature.tape_dtype)
        is_free = not taped and not (frozen and frozen.precision)
        _schedules(program, signature, is_free).add_forward(program, signature, inputs, outputs, frozen)

    def add_backward(self, program: Program, inputs: Buffers, wanted: Sequence[str]) -> None:
        """`inputs` also has the "tape", and "d" and a result's name for each result that has a gradient.

        The program gains an output for the gradient of each argument in `wanted`.
        """
        signature = self.check(inputs)
        for name, shape in signature.shapes.items():
            if f"d{name}" in inputs:
                expect(f"d{name}", inputs[f"d{name}"], shape, f"as {name} has", signature.dtype)
        outputs = {name: program.output(f"gradient of {name}", inputs[name].shape, signature.dtype) for name in wanted}
        _schedules(program, signature).add_backward(program, signature, inputs, outputs)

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


def _schedules(program: Program, signature: Signature, is_free: bool = False) -> Any:
    """Unless the choice `is_free`, a gated cell keeps to the gated schedules, whose tape and integers it must have."""
    prefers_scan = is_free and program.device == "cpu" and runs_as_scan(signature, program.threads)
    if signature.cell.is_gated and not prefers_scan:
        return layers
    if program.device != "cpu":
        raise (UnsupportedOnGpu if program.device == "cuda" else ValueError)(refusal_off_cpu(signature))
    from tilestep.graph.cells import scanned  # the graph layer would add a sixth to the start of every program

    return scanned

"""Compiles a plan's kernels for a GPU that is not there, and reads the machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from emulated_gpu import Emulated

from tilestep.backends.cuda import machine
from tilestep.recurrent import Recurrence
from tilestep.runtime.cuda import CudaPlan, CudaProgram


class Code(NamedTuple):
    name: str
    shared_bytes: int
    ptx: str
    instructions: list  # (address, text)

    def count(self, pattern, in_loops=False):
        """With `in_loops`, only between a backward branch and its target."""
        branches = [(at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for at, text in self.instructions]
        loops = [(int(found[1], 16), at) for at, found in branches if found and int(found[1], 16) < at]
        matches = [at for at, text in self.instructions if re.search(pattern, text)]
        return sum(not in_loops or any(start <= at <= end for start, end in loops) for at in matches)


def compile_step(step, gpu):
    kernel = machine.compiled(step.kernel, step.divisors([0] * 256), gpu.capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions = [(int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", text)]
    return Code(step.kernel.name, kernel.metadata.shared, kernel.asm["ptx"], instructions)


def layer_plan(gpu, cell, dtype, hidden, batch, phase, steps=64):
    """With no tensors, so that any size is cheap."""
    program, size = CudaProgram(gpu=gpu), {"H": hidden, "P": hidden // 2 if cell.projected else hidden}
    shapes = {"x": (steps, batch, hidden), "w_ih": (cell.gates * hidden, hidden), "b_ih": (cell.gates * hidden,)}
    if cell.hidden_gates:
        shapes |= {"w_hh": (cell.hidden_gates * hidden, size["P"]), "b_hh": (cell.hidden_gates * hidden,)}
    shapes |= {name: tuple(size.get(n, n) for n in shape) for name, shape in cell.params.items()}
    inputs, recurrence = {name: program.input(name, shape, dtype) for name, shape in shapes.items()}, Recurrence(cell)
    if phase == "backward":
        signature = recurrence.check(inputs)
        program.input("tape", (signature.tape_size,), signature.tape_dtype)
        program.input("dy", signature.shapes["y"], dtype)
    return CudaPlan(recurrence.add_phase(program, phase, tuple(shapes)), Emulated(gpu))

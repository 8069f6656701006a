"""The recurrence as it is scheduled for other CPUs. test_stacks.py runs their machine code."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import tilestep as ts
from tilestep.backends.cpu import binding, machine
from tilestep.backends.cpu.target import Target
from tilestep.recurrent import Recurrence
from tilestep.runtime.compiled import llvm_text

CPUS = ["avx2", "avx512", "neon"]
# A block that ends by jumping to its own label.
LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?)\t(?:j\w+|b\.\w+|cbn?z)\t(?:\w+, )?\1\n", re.MULTILINE)
MULTIPLY_ADD = {"avx2": r"vfmadd\w+ps.*%ymm", "avx512": r"vfmadd\w+ps.*%zmm", "neon": r"fmla\tv\d+\.4s"}


def commented_assembly(function, target):
    """LLVM's comments tell a spill from an array that lives on the stack."""
    with binding.LOCK:
        compiler = machine._new_machine(target, for_this_process=False)
        compiler.set_asm_verbosity(True)
        return compiler.emit_assembly(machine._optimised(llvm_text(function, target, "kernel")[0], target, compiler))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("gates", "hidden", "batch"), [(4, 128, 1), (4, 200, 32), (3, 256, 1), (3, 96, 32), (1, 128, 32)]
)
def test_the_inner_loops_of_products_do_not_spill(cpu, gates, hidden, batch):
    shapes = {"weight_ih_l0": (gates * hidden, 64), "weight_hh_l0": (gates * hidden, hidden)}
    stack = ts.Stack.from_weights({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    program = ts.Program(target=Target.named(cpu), threads=1)
    stack.add_to(program, {"x": program.input("x", (1000, batch, 64), np.float32)})
    assert_no_spills(cpu, program, program.target.registers * 5 // 8)


@pytest.mark.parametrize("cpu", CPUS)
def test_nor_do_those_on_the_callers_own_weights(cpu):
    program = ts.Program(target=Target.named(cpu), threads=1)
    for name, shape in {"x": (1, 64, 320), "w_ih": (1024, 320), "w_hh": (1024, 256)}.items():
        program.input(name, shape, np.float32)
    Recurrence(ts.cells.lstm).add_phase(program, "inference")
    assert len(program.launches) == 1
    assert_no_spills(cpu, program, program.target.registers // 2)


def assert_no_spills(cpu, program, sums):
    text = "".join(commented_assembly(launch.function, program.target) for launch in program.launches)
    assert "Spill" in text  # of the registers that a function must preserve, if no others

    # The cell's own loops have multiply-adds too, but their activations clamp and divide.
    loops = [body for _, body in LOOP.findall(text) if re.search(MULTIPLY_ADD[cpu], body)]
    products = [body for body in loops if not re.search(r"\t(v?f?div|v?f?min|v?f?max)", body)]
    assert max(len(re.findall(MULTIPLY_ADD[cpu], body)) for body in products) >= sums
    assert [body for body in products if re.search("Spill|Reload", body)] == []


CHECK = """
import numpy as np, tilestep as ts
from tilestep.backends.cpu.target import Target, host
from tilestep.bench.problem import Problem
from tilestep.bench.workloads import StackShape
assert host().vector_bytes == Target.named({cpu!r}).vector_bytes
ts.set_num_threads(2)
for shape in [("lstm", 100, 1, 5, 250), ("gru", 9, 70, 11, 37, 1, 2, 1), ("lstm", 1, 3, 20, 18)]:
    problem = Problem.draw(StackShape("", "", *shape))
    state = problem.state or None
    y, _ = ts.Stack.from_weights(problem.weights)(problem.x, state, problem.lengths)
    np.testing.assert_allclose(y, problem.expected()[0], rtol=0, atol=2e-6)
y = ts.lstm(problem.x, *problem.layer(0, 0), h0=state[0][0], c0=state[1][0])[0]
np.testing.assert_allclose(y, problem.expected()[0], rtol=0, atol=2e-6)
"""


@pytest.mark.parametrize("cpu", CPUS)
def test_schedules_run_here_with_another_cpus_vectors(cpu):
    subprocess.run([sys.executable, "-c", CHECK.format(cpu=cpu)], env=os.environ | {"TILESTEP_CPU": cpu}, check=True)

"""The compiler, held to the interpreter on generated programs."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from language import programs

import tilestep as ts
from tilestep.backends.cpu import target
from tilestep.backends.cpu.emit import Module
from tilestep.backends.cpu.lower import LOWERED, lower
from tilestep.backends.cpu.target import CPUS, host
from tilestep.backends.interpreter.run import EFFECTS
from tilestep.ir.table import MARKS, OPS

SEEDS = range(100)
# Rows that generated programs do not reach, and the test that holds the back ends together on each.
TESTED_ELSEWHERE = {
    **dict.fromkeys(["exp", "log", "tanh", "sigmoid"], "language/test_activations.py::test_special_values"),
    **dict.fromkeys(["worker", "workers", "barrier"], "runtime/test_threads.py::test_barriers_order_memory"),
    **dict.fromkeys(["expm1", "log1p", "erf", "sin", "cos"], "language/test_activations.py::test_accuracy"),
    **dict.fromkeys(["power", "arctan2"], "language/test_activations.py::test_functions_of_two_numbers"),
    **dict.fromkeys(["concatenate", "batched_dot"], "language/test_operations.py::test_joins_and_batched_products"),
    **dict.fromkeys(MARKS, "language/test_gradients.py::test_gradients_can_be_stopped_and_replaced"),
    "check": "language/test_hazards.py::test_a_failed_check_raises_the_chosen_error",
    "prefetch": "language/test_operations.py::test_a_prefetch_touches_nothing",
    "bitcast": "language/test_operations.py::test_views_keep_every_bit",
}
check = functools.cache(programs.check)


@pytest.mark.parametrize("seed", SEEDS)
def test_back_ends_agree(seed):
    check(seed)


@pytest.mark.parametrize(("cpu", "first"), [("sse2", 1000), ("avx2", 2000), ("neon", 3000)])
def test_back_ends_agree_at_other_vector_widths(cpu, first):
    command = [sys.executable, "-m", "language.programs", str(first), str(first + 16)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | {"TILESTEP_CPU": cpu}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("length", range(58, 63))
def test_a_long_expression_may_be_cut_anywhere(length):
    @ts.kernel
    def chain(x, out):
        y = x[:, :].reshape(128)[3:99]
        for _ in range(length):
            y = y + 1
        out[:] = y

    x, out = np.arange(256).reshape(4, 64)[:, :32], np.zeros(96, int)
    chain(x, out)
    np.testing.assert_array_equal(out, x.ravel()[3:99] + length)


def test_a_long_kernel_is_compiled_in_parts():
    """LLVM's time is quadratic in the length of a function, so no function may grow with the kernel."""

    @ts.kernel
    def long(x, out, passes, *, count):
        firsts, window = [x[i] for i in range(count)], ts.var(x[0:4])
        for step in ts.range(passes):
            for i, first in enumerate(firsts):
                with ts.when(first > step):
                    window += out[i]
                out[i + 1] = first - window.sum() % 7

    x, found, expected = np.random.default_rng(0).integers(0, 4, 200), np.ones(161, int), np.ones(161, int)
    long(x, found, 3, count=160)
    with ts.interpreted():
        long(x, expected, 3, count=160)
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(ts.KernelError, match="store of `out` is out of bounds"):
        long(x, found[:100], 3, count=160)

    def longest_function(count):
        function = long.program(1, x, found, 3, count=count).launches[0].function
        lower(function, host(), module := Module(), "long")
        return max(len(code.lines) for code in module.functions)

    assert longest_function(800) < 1.5 * longest_function(400)


def test_arms_dot_product_is_found_although_llvm_does_not_report_it(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True))
    monkeypatch.delenv("TILESTEP_CPU", raising=False)
    for present in (False, True):
        monkeypatch.setitem(target.__cpu_features__, "ASIMDDP", present)
        assert bool(host.__wrapped__().isa.packed_product(ts.int8, 128)) == present


def test_every_row_has_a_lowering_and_a_meaning():
    assert set(OPS) - set(MARKS) <= LOWERED
    assert {name for name, row in OPS.items() if not row.meaning} <= {*EFFECTS, "for", "if", "barrier"}


def test_every_row_has_a_case():
    assert set(OPS) - set().union(*map(check, SEEDS)) <= set(TESTED_ELSEWHERE)
    for test in TESTED_ELSEWHERE.values():
        file, name = test.split("::")
        assert f"def {name}(" in (Path(__file__).parents[1] / file).read_text()


@pytest.mark.parametrize("cpu", CPUS)
def test_assembly_for_any_cpu(cpu):
    @ts.kernel(flush_subnormals=True)
    def layer(x, w, out):
        out[ts.span(0, 8), :] = ts.tanh(x[ts.span(0, 8), :] @ w[:, :])

    x, w = np.zeros((8, 32), np.float32), np.zeros((32, 32), np.float16)
    others = {"sse2": "mulps", "neon32": "vmul.f32", "cortex-m": "vmul.f32", "wasm": "f32x4.mul"}
    instruction = others.get(cpu, "fmla" if "neon" in cpu else "zmm" if "512" in cpu else "vfmadd")
    assert instruction in layer.assembly(x, w, x, cpu=cpu)
    assert "= dot(" in layer.ir(x, w, x)

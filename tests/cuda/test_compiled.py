"""Each schedule compiles for sm_80 and sm_90, and its machine code is as intended."""

import re

import pytest
from compiled_gpu import compile_step, layer_plan
from emulated_gpu import Emulated, generated, within_limits
from triton.compiler import CompiledKernel

import tilestep as ts
from tilestep.backends import Gpu
from tilestep.backends.cuda import machine
from tilestep.backends.cuda.target import A100, H100
from tilestep.ops.repeat_interleave import gpu as repeat
from tilestep.runtime.cuda import CudaPlan, CudaProgram
from tilestep.runtime.cuda.device import Device

each_gpu = pytest.mark.parametrize("target", [A100, H100], ids=["sm_80", "sm_90"])
MATRIX, SPILL = r"\bHG?MMA\b", r"\b(LDL|STL)\b"


@each_gpu
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("regime", "cell", "dtype", "hidden", "batch"),
    [
        ("resident", ts.cells.lstm, ts.bfloat16, 128, 16),
        ("shared", ts.cells.lstm, ts.float16, 768, 16),
        ("shared", ts.cells.layer_norm_lstm, ts.float16, 256, 32),
        ("in waves", ts.cells.layer_norm_lstm, ts.float16, 256, 1024),
        ("streamed", ts.cells.gru, ts.float32, 1024, 128),
        ("stepwise", ts.cells.gru, ts.float16, 1024, 512),
    ],
    ids=str,
)
def test_schedules(target, regime, cell, dtype, hidden, batch, phase):
    plan = layer_plan(target._replace(tf32=dtype == ts.float32), cell, dtype, hidden, batch, phase, steps=3)
    step = next(step for step in plan.steps if step.kernel.name.endswith("recurrence"))
    code = compile_step(step, target)
    assert f"schedule: {regime}" in str(plan)
    assert code.shared_bytes <= target.shared_bytes
    assert code.count(MATRIX, in_loops=True)
    assert step.kernel.cooperative == (regime in ("shared", "streamed", "in waves"))
    if step.kernel.cooperative:
        assert step.blocks <= target.processors
        # A block's threads meet, one of them releases, it spins on an acquiring read, and they meet again.
        order = "".join(re.findall(r"bar\.sync|barrier\.sync|\.release|\.acquire", code.ptx))
        assert re.search(r"sync\.release(bar\w*\.sync)*(\.acquire(bar\w*\.sync)+)+", order)
        assert "ld.global.nc" not in code.ptx  # which could see another block's stores late
    spills = code.count(SPILL, in_loops=True)
    if spills and (regime, phase) == ("in waves", "backward"):
        pytest.xfail("whole rows of a cell's gradients take more registers than a block has")
    assert not spills


@pytest.mark.parametrize("capability", [86, 89, 120])
def test_a_cells_own_matrix_fits_cards_with_little_shared_memory(capability):
    target = Gpu(capability, 84, 99 << 10, tf32=True)
    steps = layer_plan(target, ts.cells.reset_before_gru, ts.float32, 128, 32, "backward", steps=3).steps
    step = next(step for step in steps if step.kernel.name.endswith("recurrence"))
    assert machine.compiled(step.kernel, step.divisors([0] * 256), capability).metadata.shared <= target.shared_bytes


@each_gpu
def test_exact_float32_keeps_off_the_tensor_cores(target):
    for step in layer_plan(target, ts.cells.gru, ts.float32, 64, 8, "inference").steps:
        code = compile_step(step, target)
        assert code.count("FFMA", in_loops=True) and not code.count(MATRIX) and not code.count(SPILL, in_loops=True)


def test_a_shallow_product_stays_exact():
    @ts.kernel(checked=False)
    def multiply(a, b, out):
        out[...] = a[...] @ b[...]

    program = CudaProgram()
    program.launch(multiply, 1, *[program.input("x", shape, ts.float32) for shape in ((32, 8), (8, 32), (32, 32))])
    assert not compile_step(CudaPlan(program, Emulated()).steps[0], H100).count(MATRIX)


@each_gpu
def test_the_plain_products_are_pipelined(target):
    steps = layer_plan(target, ts.cells.lstm, ts.float16, 256, 64, "backward").steps
    for step in {step.kernel.source: step for step in steps if step.kernel.name.endswith("product")}.values():
        code = compile_step(step, target)
        assert code.count(MATRIX, in_loops=True) and code.count("LDGSTS", in_loops=True) and not code.count(SPILL)


@each_gpu
def test_repeat_moves_sixteen_bytes_at_a_time(target):
    program = CudaProgram(gpu=target)
    x, y = (program.input(name, (2, rows, 512), ts.float32) for name, rows in (("x", 3000), ("y", 9000)))
    counts = program.input("counts", (3000,), ts.int64)
    repeat.add_repeat(program, x, counts, 3000, y)
    repeat.add_gradient(program, y, 3, 3000, x)
    *_, forward, backward = (compile_step(step, target) for step in CudaPlan(program, Emulated(target)).steps)
    assert all(code.count(r"LDG\.E\.128") and code.count(r"STG\.E\.128") for code in (forward, backward))


@pytest.mark.parametrize("seed", range(10))
def test_generated_programs_compile(seed):
    with within_limits():
        (step,) = CudaPlan(generated(seed)[0], Emulated()).steps
    assert compile_step(step, H100).count("EXIT")


def test_kernels_that_differ_only_in_their_pointers_types_are_compiled_apart(monkeypatch):
    @ts.kernel(checked=False)
    def copy(x, out):
        out[0] = x[0]

    monkeypatch.setattr(CompiledKernel, "__getitem__", lambda compiled, grid: compiled.asm["ptx"])
    device = Emulated()
    for dtype in (ts.float32, ts.float64):
        program = CudaProgram()
        program.launch(copy, 1, program.input("x", (1,), dtype), program.output("out", (1,), dtype))
        (step,) = CudaPlan(program, device).steps
        assert f"st.global.b{8 * dtype.itemsize}" in Device.launcher(device, step.kernel, (), 1)


def test_tiles_are_never_divided_with_a_sign():
    """Triton would work out one of -120, -119, -118 and -117 for all four, which its interpreter does not do."""

    @ts.kernel(checked=False)
    def wrapped(out):
        out[:] = (ts.arange(256) - 128) % 12 + (ts.arange(256) - 64) // out.shape[0]

    program = CudaProgram()
    program.launch(wrapped, 1, program.output("out", (256,), ts.int64))
    (step,) = CudaPlan(program, Emulated()).steps
    assert set(re.findall(r"arith\.((?:div|rem)[su]i)", machine.compiled(step.kernel, (), 90).asm["ttir"])) == {"divui"}


def test_a_delay_line_is_carried():
    @ts.kernel(checked=False)
    def delayed(x, out):
        older, newer = ts.var(ts.zeros(32)), ts.var(ts.zeros(32))
        for i in ts.range(x.shape[0]):
            older.set(newer)
            newer.set(x[i, ts.span(0, 32, 32)])
        out[:] = older

    program = CudaProgram()
    program.launch(delayed, 1, program.input("x", (9, 32), ts.float32), program.output("out", (32,), ts.float32))
    assert compile_step(CudaPlan(program, Emulated()).steps[0], H100).count("LDG")

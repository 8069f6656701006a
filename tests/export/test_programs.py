"""Exported plans and kernels, and what export refuses."""

import shutil
import subprocess

import numpy as np
import pytest
import torch

import tilestep as ts
from tilestep.export import to_c


@ts.kernel
def scale(x, factor, out):
    part = ts.span(ts.worker(0) * 8, 8)
    out[ts.worker(1), part] = x[ts.worker(1), part] * factor


def scaling():
    return scale.program((3, 2), np.ones((2, 20), np.float32), 2.5, np.ones((2, 20), np.float32))


@pytest.mark.parametrize("cpu", ["native", "neon"])
def test_kernel_on_a_grid_with_strided_input(link, cpu):
    memory, out = np.arange(40, dtype=np.float32).reshape(20, 2), np.zeros((2, 20), np.float32)
    exported = to_c(scale.program((3, 2), memory.T, -2.5, out), "model", cpu=cpu)
    assert "with strides of 1, 2 elements" in exported.header
    assert link(exported, cpu)(memory, out)[0] == 0
    np.testing.assert_array_equal(out, memory.T * -2.5)


def test_constants_are_copied_without_their_neighbours(link):
    secret = np.frombuffer(b"password", np.float64)[0]
    memory, program = np.full((2, 40), secret), ts.Program()
    memory[:, ::2] = np.arange(40).reshape(2, 20)
    program.launch(scale, (3, 2), program.constant(memory[::-1, ::2]), 2, program.output("out", (2, 20), np.float64))
    exported, out = to_c(program, "model"), np.zeros((2, 20))
    assert b"password" not in exported.object_code
    assert link(exported)(out)[0] == 0
    np.testing.assert_array_equal(out, memory[::-1, ::2] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_without_the_c_library(link, dtype):
    @ts.kernel
    def rounded(x, out):
        out[0, :], out[1, :] = ts.floor(x[:]), ts.rint(x[:])

    x = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, -0.2, 0.7, 2**23 - 0.5, 2**23 + 1, 2**52 + 1, -np.inf, np.nan], dtype)
    out = np.zeros((2, len(x)), dtype)
    assert link(to_c(rounded.program(1, x, out), "model", cpu="sse2"), "sse2")(x, out)[0] == 0
    assert out.tobytes() == np.array([np.floor(x), np.rint(x)]).tobytes()


def test_plan_scheduled_for_many_threads(link, threads):
    threads(4)
    torch.manual_seed(0)
    module, x = torch.nn.GRU(8, 512).requires_grad_(False), torch.randn(40, 1, 8)
    arrays = [array.numpy() for array in (x, *module.parameters())]
    plan = ts.gru.plan(*arrays)
    assert max(launch.gang for launch in plan.program.launches) > 1
    y, h = np.zeros((40, 1, 512), np.float32), np.zeros((1, 512), np.float32)
    assert link(to_c(plan, "model"))(*arrays, y, h)[0] == 0
    np.testing.assert_allclose(y, module(x)[0], rtol=0, atol=2e-6)
    np.testing.assert_array_equal(h, y[-1])


def test_repeat_interleave_plan(link):
    x, counts, out = np.arange(12, dtype=np.int16).reshape(4, 3), np.array([2, 0, 3, 1]), np.zeros((6, 3), np.int16)
    run = link(to_c(ts.repeat_interleave.plan(x, counts, 0, output_size=6), "model"))
    assert run(x, counts, out)[0] == 0
    np.testing.assert_array_equal(out, x.repeat(counts, 0))
    assert run(x, counts + 1, out)[0] >= 5


def test_branches_and_loops(link):
    @ts.kernel
    def halve(n, count, going):
        n[0], count[0] = n[0] // 2, count[0] + 1
        going[0] = n[0] > 0

    program = ts.Program()
    n, count, going = (program.input(*each) for each in [("n", [1], int), ("count", [1], int), ("going", [1], bool)])
    with program.when(going), program.repeat_while(going):
        program.launch(halve, 1, n, count, going)
    with program.otherwise():
        program.launch(scale, 1, count.view(None), -1, count.view(None))
    run = link(to_c(program, "model"))
    for flag, expected in [(True, 5 + 10), (False, -5)]:
        assert run(np.array([1000]), result := np.array([5]), np.array([flag]))[0] == 0 and result == expected


def test_barriers(link):
    @ts.kernel
    def meet(out):
        out[ts.worker()] = 1
        ts.barrier()

    out = np.zeros(2, np.int32)
    with pytest.raises(ValueError, match="2 workers meet at the barriers of meet"):
        to_c(meet.program(2, out), "model")
    assert link(to_c(meet.program(1, out), "model"))(out)[0] == 0 and out.tolist() == [1, 0]


def test_users_text_stays_text(link):
    text = 'é */ " \\00 %s\n#error'

    @ts.kernel
    def pick(register, named):
        index = register[0]
        ts.check(index >= 0, text)
        named[text][0] = named["workspace"][index]

    index, source, out = np.array([1]), np.array([5, 6]), np.array([0])
    exported = to_c(pick.program(1, index, {"workspace": source, text: out}), "model")
    run = link(exported)
    assert run(index, source, out)[0] == 0 and out[0] == 6
    status, message = run(index * -1, source, out)
    assert status >= 5 and message == text
    assert "out of bounds" in run(index * 2, source, out)[1]
    if shutil.which("g++"):
        subprocess.run(["g++", "-fsyntax-only", "-Werror", "-xc++", "-"], input=exported.header.encode(), check=True)


def test_two_exports_link_together(link, tmp_path):
    first, second = to_c(scaling(), "model"), to_c(scaling(), "int")
    link(first)
    files = [*first.save(tmp_path), *second.save(tmp_path)]
    (tmp_path / "both.c").write_text('#include "model.h"\n#include "int.h"\n')
    subprocess.run(["gcc", "-shared", "-o", tmp_path / "both.so", tmp_path / "both.c", *files[1::2]], check=True)
    symbols = subprocess.check_output(["nm", "--extern-only", "-j", files[3]], text=True).split()
    assert symbols == ["int_message", "int_run", "int_workspace_size"]


@pytest.mark.parametrize(
    ("cpu", "system", "magic"),
    [("neon", "macos", b"\xcf\xfa\xed\xfe"), ("avx2", "windows", b"\x64\x86"), ("neon-dot", "linux", b"\x7fELF")],
)
def test_object_formats(cpu, system, magic):
    assert to_c(scaling(), "model", cpu=cpu, system=system).object_code.startswith(magic)


@pytest.mark.parametrize("name", ["", "1a", "_a", "a b", "a\n", "é", "../a", 'a"', "a" * 65, None])
def test_names_are_identifiers(name):
    with pytest.raises(ValueError, match="expected a C identifier"):
        to_c(scaling(), name)


def test_wrong_arguments():
    stack = ts.RNN.from_weights(torch.nn.RNN(3, 5).state_dict())
    for what, options, message in [
        (stack, {"cpu": "z80"}, "cpu is 'z80'"),
        (stack, {"cpu": "neon", "system": "dos"}, "system is 'dos'"),
        (stack, {"system": "macos"}, "needs a named cpu"),
        (stack, {"batch": 0}, "batch is 0"),
        (stack, {"steps": 1.5}, "steps is 1.5"),
        (stack, {"inputs": ["length"]}, "inputs has 'length'"),
        (scaling(), {"batch": 2}, "are for stacks"),
        (stack, {"cpu": "neon,avx2"}, "only levels of x86"),
        (stack, {"max_sizes": {"time": 4}}, "the free sizes are: steps"),
        (stack, {"sizes": {"steps": 4}}, "are for whole models"),
        (scale, {}, r"cannot export a Kernel.*\.program"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            to_c(what, "model", **options)


def test_a_failed_save_leaves_the_old_files(tmp_path):
    old = to_c(scaling(), "other").header
    (tmp_path / "model.h").write_text(old)
    (tmp_path / "model.o").mkdir()
    with pytest.raises(IsADirectoryError):
        to_c(scaling(), "model").save(tmp_path)
    assert (tmp_path / "model.h").read_text() == old and len(list(tmp_path.iterdir())) == 2


def test_only_an_exported_header_is_replaced(tmp_path):
    exported = to_c(scaling(), "model")
    header, _ = exported.save(tmp_path)
    exported.save(tmp_path)
    header.write_text("struct model;")
    with pytest.raises(FileExistsError, match="tilestep did not write it"):
        exported.save(tmp_path)
    assert header.read_text() == "struct model;"

"""How work is divided, for machines larger than the one that runs the tests."""

import itertools

import numpy as np
import pytest
import torch
from gradient_checks import check
from torch.nn.utils.rnn import pack_padded_sequence
from torch_loops import random_arguments

import tilestep as ts
import tilestep.torch
from tilestep.backends.cpu.target import Target
from tilestep.ops.recurrent import Sizes
from tilestep.ops.recurrent.cpu.schedule import GROUP_ROWS, CellCost, Machine, Problem, choose
from tilestep.recurrent import Recurrence
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout
from tilestep.runtime.system import Caches

each_machine = pytest.mark.parametrize(
    ("cpu", "threads"), list(itertools.product(["avx2", "avx512", "neon"], [8, 24, 64]))
)


def schedule(cpu, threads, hidden, batch, directions=1, steps=200, cell=ts.cells.lstm):
    problem = Problem(CellCost.of(cell.sized(Sizes(hidden, hidden))), hidden, ts.float32, directions, steps, batch)
    return choose(problem, Machine(Target.named(cpu), Caches(32 << 10, 1 << 20, 64 << 20), threads))


@each_machine
def test_every_worker_has_work_and_every_gang_has_threads(cpu, threads):
    for hidden, batch, directions in itertools.product([3, 40, 200, 2048], [1, 5, 64, 1000], [1, 2]):
        chosen = schedule(cpu, threads, hidden, batch, directions)
        assert chosen.shares <= min(threads, ts.cdiv(hidden, chosen.tiling.tile_units))
        assert chosen.groups <= batch <= chosen.groups * chosen.tiling.capacity <= chosen.groups * GROUP_ROWS


@each_machine
def test_large_work_fills_the_machine_and_small_work_stays_on_one_core(cpu, threads):
    many_rows = schedule(cpu, threads, 128, 1024, 2)
    assert many_rows.shares == 1 and many_rows.groups * 2 % threads == 0
    assert schedule(cpu, threads, 2048, 1).shares >= threads // 2
    assert np.prod(schedule(cpu, threads, 1024, 64).grid(64)) >= threads * 3 // 4
    assert schedule(cpu, threads, 18, 1).grid(1) == (1, 1, 1)
    assert schedule(cpu, threads, 2048, 1, cell=ts.cells.layer_norm_lstm).shares > 1


@each_machine
def test_more_threads_are_never_expected_to_take_longer(cpu, threads):
    for hidden, batch, directions, steps in itertools.product([8, 200, 1024], [1, 33, 500], [1, 2], [1, 200]):
        chosen = schedule(cpu, threads, hidden, batch, directions, steps)
        assert chosen.elapsed <= schedule(cpu, 2, hidden, batch, directions, steps).elapsed * 1.05
    assert schedule(cpu, threads, 8, 33, steps=1).grid(33) == (1, 1, 1)


def test_batch_sizes_and_lengths_compile_a_bounded_set_of_kernels():
    shapes = itertools.product(range(1, 300, 7), [1, 10, 1000])
    assert len({schedule("avx512", 2, 256, batch, steps=steps).tiling for batch, steps in shapes}) <= 6


def test_changing_lengths_and_batches_build_few_programs():
    builds, given = [], random_arguments(ts.cells.gru, 1, 1, 3, 4)
    weights = {name: Layout.of(given[name]) for name in ("w_ih", "w_hh")}

    def build(inputs):
        builds.append(inputs)
        return Recurrence(ts.cells.gru).add_phase(ts.Program.taking(inputs), "inference")

    planner = Planner(build)
    for steps, batch in itertools.product(range(16, 64), range(32, 64)):
        planner.plan(weights | {"x": Layout.dense(ts.float64, (steps, batch, 3))})
    assert len(builds) < 20


@pytest.mark.parametrize(("count", "batch", "hidden"), [(16, 1, 500), (16, 70, 30), (64, 19, 500)])
def test_many_threads_give_the_right_results_and_gradients(threads, count, batch, hidden):
    threads(count)
    plan = ts.lstm.plan(**random_arguments(ts.cells.lstm, 26, batch, 8, hidden))
    assert np.prod(plan.program.launches[-1].grid) > count // 4
    check(ts.cells.lstm, (26, batch, 8, hidden), lengths=26 - np.arange(batch) % 9)


def test_ragged_groups_in_both_directions_keep_totals_of_their_own(threads):
    threads(8)
    torch.manual_seed(0)
    theirs, x = torch.nn.GRU(5, 40, bidirectional=True).double(), torch.randn(61, 70, 5).double().requires_grad_()
    ours = tilestep.torch.Recurrent(ts.cells.gru, 5, 40, bidirectional=True, recompute=True).double()
    ours.load_state_dict(theirs.state_dict())
    packed = pack_padded_sequence(x, 61 - torch.arange(70) * 7 % 50, enforce_sorted=False)
    found, expected = (
        torch.autograd.grad(module(packed)[0].data.square().sum(), [x, *module.parameters()], retain_graph=True)
        for module in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)


def test_weights_that_overflow_every_cache_are_prefetched(backend, threads, monkeypatch):
    monkeypatch.setattr("tilestep.ops.recurrent.cpu.layer.caches", lambda: Caches(1 << 10, 2 << 10, 4 << 10))
    threads(1)
    theirs, x = torch.nn.GRU(3, 20), torch.randn(3, 30, 3)
    stack = ts.GRU.from_weights(theirs.state_dict())
    assert any(list(launch.function.ops("prefetch")) for launch in stack.plan(x).program.launches)
    np.testing.assert_allclose(stack(x)[0], theirs(x)[0].detach(), atol=1e-6)


@pytest.mark.parametrize(("cpu", "widened"), [("avx2", True), ("avx512", False), ("cortex-m", False)])
def test_small_sixteen_bit_weights_are_widened_once_only_where_that_pays(cpu, widened):
    given = random_arguments(ts.cells.gru, 30, 1, 5, 20, dtype=np.float16)
    stack = ts.GRU.from_weights({"weight_ih_l0": given["w_ih"], "weight_hh_l0": given["w_hh"]})
    program = ts.Program(target=Target.named(cpu))
    stack.add_to(program, {"x": program.input_like("x", given["x"])})
    buffers = [arg for arg in program.launches[0].args if isinstance(arg, ts.Buffer)]
    held = {buffer.dtype for buffer in buffers if buffer.allocation.kind == "constant"}
    assert held == {ts.float32 if widened else ts.float16}
    np.testing.assert_allclose(ts.Plan(program)(given["x"])[0], stack(given["x"])[0], atol=1e-3)

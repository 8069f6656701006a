"""How work is divided, for machines larger than the one that runs the tests."""

import itertools

import numpy as np
import pytest
from torch_loops import random_arguments

import tilestep as ts
from tilestep.backends.cpu.target import Target
from tilestep.ops.recurrent import Sizes
from tilestep.ops.recurrent.cpu.schedule import GROUP_ROWS, CellCost, Machine, Problem, choose
from tilestep.runtime.system import Caches

each_machine = pytest.mark.parametrize(
    ("cpu", "threads"), list(itertools.product(["avx2", "avx512", "neon"], [16, 64]))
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


def test_batch_sizes_and_lengths_compile_a_bounded_set_of_kernels():
    shapes = itertools.product(range(1, 300, 7), [1, 10, 1000])
    assert len({schedule("avx512", 2, 256, batch, steps=steps).tiling for batch, steps in shapes}) <= 6


@pytest.mark.parametrize(("batch", "hidden"), [(1, 500), (70, 30)])
def test_sixteen_threads_give_what_one_does(threads, batch, hidden):
    given = random_arguments(ts.cells.lstm, 30, batch, 8, hidden)
    threads(1)
    expected = ts.lstm(**given)
    threads(16)
    assert np.prod(ts.lstm.plan(**given).program.launches[-1].grid) > 4
    for found, wanted in zip(ts.lstm(**given), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-13)

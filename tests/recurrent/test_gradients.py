"""Every cell's results and gradients against autograd through a plain PyTorch loop."""

import os
import subprocess
import sys

import gradient_checks
import numpy as np
import pytest
import torch
from gradient_checks import check, every_option
from torch_loops import LOOPS, as_keywords, conditioned, leaky, random_arguments, run_loop

import tilestep as ts
from tilestep.ops.recurrent.cpu import schedule, training

each_cell = pytest.mark.parametrize("cell", LOOPS, ids=repr)


@each_cell
def test_every_cell(cell):
    check(cell, (9, 5, 6, 21))


@each_cell
def test_every_cell_with_every_option_on_the_interpreter(cell):
    with ts.interpreted():
        check(cell, (5, 6, 3, 5), **every_option(cell, 5, 6, 5))


@pytest.mark.parametrize("cell", [ts.cells.gru, ts.cells.projected_lstm, conditioned], ids=repr)
def test_every_option_with_recomputation(cell):
    check(cell, (30, 15, 3, 10), recompute=True, **every_option(cell, 30, 15, 10))


@pytest.mark.parametrize("cell", [ts.cells.lstm, ts.cells.layer_norm_lstm], ids=repr)
def test_a_mask_for_each_unit(cell):
    with ts.interpreted():
        check(cell, (6, 5, 3, 5), **every_option(cell, 6, 5, 5, per_unit=True))


@pytest.mark.parametrize("recompute", [False, True])
def test_packed_rows(backend, recompute):
    options = every_option(leaky, 7, 5, 9) | {"lengths": [7, 7, 4, 2, 1]}
    check(leaky, (7, 5, 4, 9), packed=True, recompute=recompute, **options)


@pytest.mark.parametrize("cell", [ts.cells.gru, ts.cells.reset_before_gru], ids=repr)
@pytest.mark.parametrize("shape", [(1, 1, 5, 64), (2, 3, 1, 1), (1, 37, 19, 21)])
def test_brief_calls_read_the_weights_in_place(cell, shape):
    check(cell, shape)


@pytest.mark.parametrize("cell", [ts.cells.gru, leaky, ts.cells.projected_lstm, conditioned], ids=repr)
def test_workers_that_share_the_hidden_units(cell, backend, monkeypatch, threads):
    for name in ("_BARRIER", "_BARRIER_PER_WORKER", "_FIRST_ROW_SHARED", "_FURTHER_ROW_SHARED", "_TEAM_LAUNCH"):
        monkeypatch.setattr(schedule, name, 0)
    monkeypatch.setattr("tilestep.ops.recurrent.cpu.layer.choose", schedule.choose.__wrapped__)
    monkeypatch.setattr(training, "choose", schedule.choose.__wrapped__)
    threads(3)
    assert "split-hidden" in str(cell.plan(**as_keywords(cell, random_arguments(cell, 26, 1, 4, 100))))
    check(cell, (26, 1, 4, 100), lengths=[23], reset=np.arange(26)[:, None] == 9, reverse=True)


def test_many_segments_and_wide_products(monkeypatch):
    monkeypatch.setattr(training, "_SEGMENT_BYTES", 0)
    check(ts.cells.lstm, (25, 70, 300, 130), dtype=np.float32, tolerance=2e-5)


@pytest.mark.parametrize("inputs", [7, 64, 330])
def test_a_block_of_the_weights_gradients_takes_columns_of_both_or_of_one(threads, inputs):
    threads(1)
    with ts.interpreted():
        check(ts.cells.lstm, (2, 2, inputs, 60))


@pytest.mark.parametrize("first", [0, 6])
def test_drawn_sizes_stay_in_bounds(first):
    command = [sys.executable, gradient_checks.__file__, str(first), str(first + 6)]
    subprocess.run(command, env=os.environ | {"TILESTEP_CHECKED": "1"}, check=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(ts.float16, 2e-3), (ts.bfloat16, 2e-2)])
def test_sixteen_bit_storage(dtype, tolerance):
    check(ts.cells.peephole_lstm, (23, 5, 33, 28), dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("wrt", [["x"], ["b_hh", "h0"], ["weight_hr"]])
def test_only_some_gradients(wrt):
    with ts.interpreted():
        check(ts.cells.projected_lstm, (4, 2, 3, 6), wrt=wrt)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_nothing_to_do_passes_the_state_gradient_through(steps, batch):
    arrays = random_arguments(ts.cells.gru, steps, batch, 3, 4)
    (y, h), pullback = ts.gru.vjp(**arrays)
    gradients = pullback(y, h + 1)
    np.testing.assert_array_equal(gradients.h0, arrays["h0"] + 1)
    assert not gradients.w_hh.any() and not gradients.b_ih.any() and gradients.x.shape == (steps, batch, 3)


def test_a_tapes_memory_is_used_again_but_never_shared():
    arrays = random_arguments(ts.cells.gru, 100, 100, 3, 4)
    (y, _), first = ts.gru.vjp(**arrays)
    expected, address = first(y), first._tape.ctypes.data
    _, second = ts.gru.vjp(**arrays | {"x": -arrays["x"]})
    np.testing.assert_array_equal(first(y).w_hh, expected.w_hh)
    del first
    assert second._tape.ctypes.data != address == ts.gru.vjp(**arrays)[1]._tape.ctypes.data


def test_recomputation_takes_memory_of_order_root_t():
    def kept(steps):
        arrays = random_arguments(ts.cells.gru, steps, 2, 3, 4)
        return ts.gru.vjp(**arrays, recompute=True)[1]._tape.nbytes

    assert kept(10_000) < 11 * kept(100)


@pytest.mark.parametrize(
    ("cell", "shape"),
    [
        (ts.cells.lstm, (1, 123, 8, 1500)),  # deep products
        (ts.cells.elman, (1000, 100, 4, 4)),  # long sums over rows, for the biases
        (leaky, (1, 100_000, 2, 4)),  # and for a cell's parameters
    ],
    ids=str,
)
def test_long_sums_stay_within_four_times_pytorchs_error(cell, shape):
    arrays = random_arguments(cell, *shape, dtype=np.float32)
    (y, *_), pullback = cell.vjp(**as_keywords(cell, arrays))
    seed = 128 * (np.ones_like(y) if cell is leaky else np.random.default_rng(1).standard_normal(y.shape, np.float32))

    def by_pytorch(dtype):
        tensors = {name: torch.tensor(array, dtype=dtype, requires_grad=True) for name, array in arrays.items()}
        if cell is leaky:
            y = run_loop(cell, tensors)[0]
        else:
            h0, weights = tensors["h0"][None], [tensors[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
            run, state = (torch.lstm, (h0, tensors["c0"][None])) if "c0" in tensors else (torch.rnn_tanh, h0)
            y = run(tensors["x"], state, weights, True, 1, 0.0, True, False, False)[0]
        return torch.autograd.grad(y, list(tensors.values()), torch.tensor(seed, dtype=dtype))

    ours = pullback(seed)
    for name, theirs, exact in zip(arrays, by_pytorch(torch.float32), by_pytorch(torch.float64), strict=True):
        allowed = 4 * (theirs - exact).abs().max().item() + 1e-6
        assert np.abs(ours[name] - exact.numpy()).max() <= allowed, name

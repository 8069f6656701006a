"""Every cell's results and gradients against autograd through a plain PyTorch loop."""

import numpy as np
import pytest
import torch
from torch_loops import LOOPS, as_keywords, conditioned, leaky, random_arguments, run_loop

import tilestep as ts
from tilestep.ops.recurrent import schedule, training

each_cell = pytest.mark.parametrize("cell", LOOPS, ids=repr)


def check(cell, shape, *, dtype=np.float64, tolerance=1e-9, packed=False, recompute=False, wrt=None, **options):
    arrays = random_arguments(cell, *shape, dtype=dtype)
    tensors = {name: torch.tensor(array.astype(np.float64), requires_grad=True) for name, array in arrays.items()}
    y, states, every = run_loop(cell, tensors, **options)
    expected, rng = [y, *states, every[-1]], np.random.default_rng(1)
    seeds = [rng.standard_normal(value.shape).astype(dtype) for value in expected]
    torch.autograd.backward(expected, [torch.tensor(seed.astype(np.float64)) for seed in seeds])
    expected = [value.detach().numpy() for value in expected]
    gradients = {name: (torch.zeros_like(t) if t.grad is None else t.grad).numpy() for name, t in tensors.items()}

    live = np.arange(shape[0])[:, None] < np.asarray(options.get("lengths", [shape[0]] * shape[1]))
    skipped = ~live | ~options.get("mask", live).reshape(*live.shape, -1).any(-1)
    for name in ("x", *cell.step_inputs):
        arrays[name][skipped] = np.nan
    if packed:
        options["batch_sizes"] = live.sum(1)
        del options["lengths"]
        for group, names in [(arrays, ["x", *cell.step_inputs]), (gradients, ["x", *cell.step_inputs])]:
            group |= {name: group[name][live] for name in names}
        options |= {name: options[name][live] for name in ("mask", "reset") if name in options}
        for values in (expected, seeds):
            values[0], values[-1] = values[0][live], values[-1][live]
    last = cell.states[-1]
    result, pullback = cell.vjp(**as_keywords(cell, arrays), save=[last], recompute=recompute, **options)
    found = pullback(*seeds[:-1], gates={last: seeds[-1]}, wrt=wrt)

    assert set(found.names) == set(wrt or arrays)
    pairs = [*zip([*result, *result.gates], expected, strict=True), *((found[k], gradients[k]) for k in found.names)]
    for (value, wanted), name in zip(pairs, [*result.names, "saved", *found.names], strict=True):
        assert value.dtype == dtype
        scale = max(1, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(value.astype(np.float64), wanted, rtol=0, atol=tolerance * scale, err_msg=name)


def every_option(cell, steps, batch, hidden, per_unit=False):
    rng = np.random.default_rng(2)
    width = max(1, hidden // 2) if cell.projected else hidden
    return {
        "lengths": rng.permutation(np.linspace(0, steps, batch).astype(int)),
        "mask": rng.random((steps, batch, hidden) if per_unit else (steps, batch)) < 0.7,
        "reset": rng.random((steps, batch)) < 0.2,
        "keep": (rng.random((batch, width)) < 0.8) / 0.8,
        "reverse": True,
    }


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
    for name in ("_BARRIER", "_BARRIER_PER_WORKER", "_CYCLES_PER_SHARED_BYTE", "_TEAM_LAUNCH"):
        monkeypatch.setattr(schedule, name, 0)
    monkeypatch.setattr("tilestep.ops.recurrent.layer.choose", schedule.choose.__wrapped__)
    threads(3)
    assert "split-hidden" in str(cell.plan(**as_keywords(cell, random_arguments(cell, 26, 1, 4, 100))))
    check(cell, (26, 1, 4, 100), lengths=[23], reset=np.arange(26)[:, None] == 9, reverse=True)


def test_many_stretches_and_wide_products(monkeypatch):
    monkeypatch.setattr(training, "_STRETCH_BYTES", 0)
    check(ts.cells.lstm, (25, 70, 300, 130), dtype=np.float32, tolerance=2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(ts.float16, 2e-3), (ts.bfloat16, 2e-2)])
def test_sixteen_bit_storage(dtype, tolerance):
    check(ts.cells.peephole_lstm, (12, 3, 5, 20), dtype=dtype, tolerance=tolerance)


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


def test_recomputation_takes_memory_of_order_root_t():
    def kept(steps):
        arrays = random_arguments(ts.cells.gru, steps, 2, 3, 4)
        return ts.gru.vjp(**arrays, recompute=True)[1]._tape.nbytes

    assert kept(10_000) < 11 * kept(100)

"""Every cell and schedule, forward and backward, against autograd through a plain PyTorch loop."""

import contextlib

import numpy as np
import pytest
import torch
from emulated_gpu import array_of
from gradient_checks import by_autograd, every_option
from torch_loops import LOOPS, as_keywords, conditioned, leaky, random_arguments

import tilestep as ts
from tilestep.ops.recurrent import TORCH_NAMES, UnsupportedOnGpu, reference
from tilestep.ops.recurrent.cuda import schedule
from tilestep.recurrent import Recurrence, gpu_calls, gpu_refusal

# Limits under which 20 to 40 hidden units get each schedule.
REGIMES = {
    "resident": {},
    "shared": {"processors": 6, "room": 9 << 10},
    "streamed": {"processors": 3, "room": 0},
    "stepwise": {"processors": 1, "room": 0},
}


def force(gpu, monkeypatch, processors=None, room=None):
    if processors:
        gpu.shrink(processors=processors)
        monkeypatch.setattr(schedule, "_STAGING_BYTES", gpu.device.gpu.shared_bytes - room)
        monkeypatch.setattr(schedule, "_own_matrices", lambda *_: 0)
        monkeypatch.setattr(schedule, "_UNITS", (8, 16))
        monkeypatch.setattr(schedule, "_ROWS", (16,))
        monkeypatch.setattr(schedule, "_SLICE_BYTES", 256)


def assert_close(found, expected, tolerance, name=""):
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(
        array_of(found).astype(np.float64), expected, rtol=0, atol=tolerance * scale, err_msg=name
    )


def check(gpu, cell, shape, regime=None, *, dtype=np.float32, tolerance=1e-5, packed=False, wrt=None, **options):
    arrays, expected, seeds, gradients = by_autograd(cell, shape, dtype, options)

    live = np.arange(shape[0])[:, None] < np.asarray(options.get("lengths", [shape[0]] * shape[1]))
    for name in ("x", *cell.step_inputs):
        arrays[name][~live | ~options.get("mask", live).reshape(*live.shape, -1).any(-1)] = np.nan
    if "keep" in options:
        options["keep"] = options["keep"].astype(dtype)
    if packed:
        del options["lengths"]
        for group in (arrays, gradients, options):
            group |= {name: group[name][live] for name in ("x", "mask", "reset", *cell.step_inputs) if name in group}
        for values in (expected, seeds):
            values[0], values[-1] = values[0][live], values[-1][live]
    last = cell.states[-1]
    arguments = gpu(as_keywords(cell, arrays) | options) | {
        "save": [last],
        "batch_sizes": live.sum(1) if packed else None,
    }
    assert regime is None or f"schedule: {regime}" in str(cell.plan(**arguments))
    result, pullback = cell.vjp(**arguments)
    found = pullback(*gpu(tuple(seeds[:-1])), gates={last: gpu(seeds[-1])}, wrt=wrt)

    assert set(found.names) == set(wrt or arrays)
    for value, wanted in zip([*result, *result.gates], expected, strict=True):
        assert_close(value, wanted, tolerance)
    for name in found.names:
        assert_close(found[name], gradients[name], tolerance, name)


@pytest.fixture(params=["triton", "checked"])
def either(request):
    """Our own interpreter reports races, deadlocks and reads of what nothing wrote."""
    with ts.interpreted() if request.param == "checked" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("cell", LOOPS, ids=repr)
def test_every_cell_with_every_option(gpu, cell):
    gpu.shrink(processors=1)
    check(gpu, cell, (3, 4, 5, 18), "resident", **every_option(cell, 3, 4, 18))


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("cell", [ts.cells.gru, leaky], ids=repr)
def test_every_schedule(gpu, either, monkeypatch, cell, regime):
    force(gpu, monkeypatch, **REGIMES[regime])
    check(gpu, cell, (3, 4, 3, 36), regime, **every_option(cell, 3, 4, 36, per_unit=True))


@pytest.mark.parametrize("regime", REGIMES)
def test_packed_rows_in_several_groups(gpu, either, monkeypatch, regime):
    force(gpu, monkeypatch, **REGIMES[regime])
    gpu.shrink(processors={"resident": 2, "streamed": 4}.get(regime, gpu.device.gpu.processors))
    lengths = np.array([3] * 2 + [2] * 15 + [1] * 2)
    check(gpu, ts.cells.lstm, (3, 19, 3, 20), regime, packed=True, lengths=lengths, reverse=regime != "shared")


@pytest.mark.parametrize(
    ("cell", "regime", "batch"),
    [
        (ts.cells.layer_norm_lstm, "shared", 7),
        (ts.cells.projected_lstm, "streamed", 7),
        (conditioned, "in waves", 18),
    ],
    ids=str,
)
def test_cells_that_mix_units_trade_columns_for_rows(gpu, either, monkeypatch, cell, regime, batch):
    force(gpu, monkeypatch, **REGIMES.get(regime, REGIMES["streamed"]))
    check(gpu, cell, (2, batch, 3, 34), regime, **every_option(cell, 2, batch, 34))


def test_the_checker_would_see_a_missing_barrier(gpu, monkeypatch):
    force(gpu, monkeypatch, **REGIMES["shared"])
    monkeypatch.setattr(schedule.Tiling, "meets", False)
    with ts.interpreted(), pytest.raises(ts.KernelError, match=r"races with|nothing has written"):
        ts.gru(**gpu(random_arguments(ts.cells.gru, 2, 2, 3, 39, dtype=np.float32)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(ts.float16, 4e-3), (ts.bfloat16, 4e-2), (ts.float64, 1e-12)])
@pytest.mark.parametrize("regime", ["resident", "shared"])
def test_other_types(gpu, monkeypatch, regime, dtype, tolerance):
    force(gpu, monkeypatch, **REGIMES[regime])
    check(gpu, ts.cells.gru, (2, 3, 5, 33), regime, dtype=dtype, tolerance=tolerance)


def test_steps_past_the_end_add_no_nan_to_a_parameters_gradient(gpu):
    @ts.cell(gates=1, params={"gain": "H"}, step_inputs={"gap": "H"})
    def singular_at_zero(x, u, h, *, gain, gap):
        return ts.tanh(x[0] + u[0] + gain * ts.log(gap * gap))

    arguments = as_keywords(singular_at_zero, random_arguments(singular_at_zero, 3, 3, 2, 4)) | {"lengths": [1, 3, 0]}
    result, pullback = singular_at_zero.vjp(**gpu(arguments))
    found = pullback(result.y).gain
    with ts.interpreted():
        expected, on_cpu = singular_at_zero.vjp(**arguments)
        assert_close(found, on_cpu(expected.y).gain, 1e-12)


def test_only_some_gradients(gpu):
    check(gpu, ts.cells.projected_lstm, (2, 1, 3, 6), wrt=["b_hh", "weight_hr"])


@pytest.mark.parametrize("regime", ["resident", "shared"])
def test_two_layers_both_directions_and_batch_first_against_pytorch(gpu, monkeypatch, regime):
    force(gpu, monkeypatch, **REGIMES[regime])
    torch.manual_seed(0)
    module, x = torch.nn.GRU(3, 20, 2, batch_first=True, bidirectional=True), torch.randn(2, 3, 3, requires_grad=True)
    given = {"x": x} | dict(module.named_parameters())
    expected = module(x)
    gradients = torch.autograd.grad(expected, list(given.values()), expected)
    form, arguments = Recurrence(ts.cells.gru, "stack", 2, 2, batch_first=True), gpu(given)
    y, h, tape = gpu_calls.run(form, arguments, "forward")
    found = gpu_calls.run(form, arguments | {"tape": tape, "dy": y, "dh": h}, "backward", tuple(given))
    for value, wanted in zip((y, h, *found), (*expected, *gradients), strict=True):
        assert_close(value, wanted.detach().numpy(), 1e-5)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_nothing_to_do_passes_the_state_through(gpu, steps, batch):
    arrays = random_arguments(ts.cells.gru, steps, batch, 3, 4)
    (y, h), pullback = ts.gru.vjp(**gpu(arrays))
    gradients = pullback(y, h)
    np.testing.assert_array_equal(array_of(gradients.h0), arrays["h0"])
    assert not gradients.w_hh.any() and gradients.x.shape == (steps, batch, 3)


def test_a_kernel_that_overflows_shared_memory_gives_way_to_the_next_schedule(gpu, monkeypatch):
    launcher, refused = gpu.device.launcher, []

    def without_the_first(kernel, *rest):
        if kernel.name.endswith("recurrence") and refused in ([], [kernel.source]):
            refused[:] = [kernel.source]
            raise ts.KernelError("it needs too much shared memory")
        return launcher(kernel, *rest)

    gpu.shrink(shared_bytes=64 << 10)
    given = random_arguments(ts.cells.gru, 2, 3, 5, 20, dtype=np.float32)
    monkeypatch.setattr(gpu.device, "launcher", without_the_first)
    assert "schedule: streamed" in str(ts.gru.plan(**gpu(given))) and refused
    assert_close(ts.gru(**gpu(given)).y, reference.gru(*map(given.get, ("x", *TORCH_NAMES)), h0=given["h0"]).y, 1e-5)


def test_what_a_gpu_cannot_run_is_refused_by_one_kind_of_error(gpu):
    gpu.shrink(processors=1)
    cell = ts.cells.layer_norm_lstm
    wide = gpu(random_arguments(cell, 2, 1, 3, 300, dtype=np.float32))
    assert "the limit is" in gpu_refusal(Recurrence(cell), wide)
    assert "recompute" in gpu_refusal(Recurrence(cell, recompute=True), wide)
    with pytest.raises(UnsupportedOnGpu, match="the limit is"):
        cell(**as_keywords(cell, wide))
    wrapped = ts.cell(gates=1)(lambda x, u, h: (x[0] + u[0]) % 1.5)
    with pytest.raises(UnsupportedOnGpu, match="remainder"):
        wrapped(**gpu(as_keywords(wrapped, random_arguments(wrapped, 2, 1, 3, 4))))

"""`Recurrent` against a plain PyTorch loop, on the fused path and as ordinary operations."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_loops import LOOPS, conditioned, run_loop
from torch_twins import assert_same, flat

import tilestep as ts
import tilestep.torch as tt
from tilestep.ir.table import OPS
from tilestep.ops.recurrent import TORCH_NAMES, torch_name
from tilestep.torch import meanings, recurrent, routes

each_cell = pytest.mark.parametrize("cell", LOOPS, ids=repr)
STEPS, BATCH, INPUTS, HIDDEN, LENGTHS = 4, 3, 2, 5, [2, 4, 1]


@pytest.fixture(params=[routes.DIRECT, routes.FOREIGN])
def route(request, monkeypatch):
    monkeypatch.setattr(recurrent, "route_of", lambda tensors: request.param)
    with ts.interpreted():
        yield


def problem(cell, **options):
    module = tt.Recurrent(cell, INPUTS, HIDDEN, proj_size=2 * cell.projected, dtype=torch.float64, **options)
    size, depth = {"H": HIDDEN, "P": module.proj_size or HIDDEN}, module.num_layers * (1 + module.bidirectional)
    shapes = {"x": (STEPS, BATCH, INPUTS)} | {k: (STEPS, BATCH, size.get(n, n)) for k, n in cell.step_inputs.items()}
    shapes |= {name: (BATCH, size.get(n, n)) for name, n in cell.sequence_inputs.items()}
    shapes |= {f"{name}0": (depth, BATCH, size["H" if i else "P"]) for i, name in enumerate(cell.states)}
    return module, {name: (torch.rand(shape).double() + 0.1).requires_grad_() for name, shape in shapes.items()}


def arguments(cell, data):
    extras = {name: data[name] for name in cell.step_inputs | cell.sequence_inputs}
    return {"input": data["x"], "state": tuple(data[f"{name}0"] for name in cell.states), **extras}


def looped(module, data, keep=None, **options):
    """y, each final state, and the last state at every step."""
    cell, x, finals, lasts = module.cell, data["x"], [], []
    for layer in range(module.num_layers):
        sides = []
        for d in range(1 + module.bidirectional):
            own = {part: getattr(module, torch_name(part, layer, d), None) for part in (*TORCH_NAMES, *cell.params)}
            own |= {f"{name}0": data[f"{name}0"][len(finals)] for name in cell.states}
            kept = None if keep is None else keep[len(finals)]
            y, states, every = run_loop(cell, data | own | {"x": x}, keep=kept, reverse=bool(d), **options)
            sides, finals, lasts = [*sides, y], [*finals, states], [*lasts, every[-1]]
        x = torch.cat(sides, 2)
    return [x, *map(torch.stack, zip(*finals, strict=True)), torch.cat(lasts, 2)]


def assert_same_gradients(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(sum(t.sin().sum() for t in each), leaves, materialize_grads=True)
        for each in (found, expected)
    ]
    torch.testing.assert_close(*gradients)


@each_cell
def test_gradcheck(cell, launches):
    module, data = problem(cell)
    weights = dict(module.named_parameters())

    def call(*tensors):
        given = dict(zip([*data, *weights], tensors, strict=True))
        return tuple(
            flat(torch.func.functional_call(module, {k: given[k] for k in weights}, (), arguments(cell, given)))
        )

    tensors = (*data.values(), *weights.values())
    with ts.interpreted():
        assert torch.autograd.gradcheck(call, tensors, fast_mode=True, check_undefined_grad=False)
    assert "backward" in launches


@each_cell
def test_the_loop_has_every_option(cell, monkeypatch):
    monkeypatch.setattr(recurrent, "route_of", lambda tensors: routes.FOREIGN)
    module, data = problem(cell, num_layers=2, bidirectional=True)
    options = {"lengths": LENGTHS, "mask": torch.rand(STEPS, BATCH) < 0.8, "reset": torch.rand(STEPS, BATCH) < 0.3}
    padded = torch.where(torch.arange(STEPS)[:, None, None] < torch.tensor(LENGTHS)[:, None], data["x"], torch.nan)
    found = module(**arguments(cell, data | {"x": padded}), save=cell.states[-1], **options)
    assert_same_gradients(flat(found), looped(module, data, **options), [*data.values(), *module.parameters()])


@pytest.mark.parametrize("form", ["batch_first", "packed", "recompute"])
def test_layers_with_extra_inputs_and_recurrent_dropout(form, route):
    options = {"batch_first": form == "batch_first", "recompute": form == "recompute", "recurrent_dropout": 0.3}
    module, data = problem(conditioned, num_layers=2, bidirectional=True, **options)
    given, reset = arguments(conditioned, data), torch.rand(STEPS, BATCH) < 0.3
    given |= {"reset": reset, "lengths": None if form == "packed" else LENGTHS}
    for name in ("input", "reset", *conditioned.step_inputs):
        if form == "packed":
            given[name] = pack_padded_sequence(given[name], LENGTHS, enforce_sorted=False)
        elif form == "batch_first":
            given[name] = given[name].transpose(0, 1)
    torch.manual_seed(1)
    y, h, saved = module(**given, save=["h"])
    torch.manual_seed(1)
    keep = torch.nn.functional.dropout(torch.ones(4, BATCH, HIDDEN).double(), 0.3)
    every = [y, saved["h"]]
    if form == "packed":
        every, keep = [pad_packed_sequence(t)[0] for t in every], keep[:, y.unsorted_indices]
    elif form == "batch_first":
        every = [t.transpose(0, 1) for t in every]
    expected = looped(module, data, keep, lengths=LENGTHS, reset=reset)
    assert_same_gradients([every[0], h, every[1]], expected, [*data.values(), *module.parameters()])


def test_no_gradient_crosses_a_reset(route):
    module, x = tt.Recurrent(ts.cells.lstm, 4, 8), torch.randn(4, 2, 4, requires_grad=True)
    reset = torch.zeros(4, 2, dtype=torch.bool)
    reset[2, 0] = True
    y = module(x, reset=reset)[0]
    torch.testing.assert_close(y[2:, 0], module(x[2:, 0])[0])
    (gradient,) = torch.autograd.grad(y[2:].sum(), x)
    assert not gradient[:2, 0].any() and gradient[:2, 1].all()


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4)])
def test_nothing_to_do(shape, route):
    h0 = torch.randn(1, shape[1], 8, requires_grad=True)
    y, h = tt.Recurrent(ts.cells.gru, 4, 8)(torch.ones(shape), h0, [0] * shape[1])
    assert y.shape == (*shape[:2], 8) and torch.equal(h, h0) and torch.autograd.grad(h.sum(), h0)[0].eq(1).all()


def test_a_built_in_cell_is_torch_nn(launches):
    theirs, ours = torch.nn.LSTM(4, 8), tt.Recurrent(ts.cells.lstm, 4, 8)
    ours.load_state_dict(theirs.state_dict())
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(theirs, module, torch.randn(5, 3, 4))
    assert launches == ["forward", "backward"] * 3


def test_initialisation():
    module = tt.Recurrent(ts.cells.layer_norm_lstm, 4, 16, init={"gain_c": 0.1, "weight_hh": torch.nn.init.orthogonal_})
    assert module.gain_x_l0.eq(1).all() and not module.shift_l0.any() and module.gain_c_l0.eq(0.1).all()
    torch.testing.assert_close(module.weight_hh_l0.T @ module.weight_hh_l0, torch.eye(16))
    assert 0.2 < module.weight_ih_l0.abs().max() <= 0.25


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"state": torch.ones(4, 1, 1)}, r"expected \(3, 10, 8\)"),
        ({"lengths": [9] * 10}, r"lengths\[0\] is 9"),
        ({"lengths": [1.5] * 10}, "expected integers"),
        ({"mask": torch.ones(5, 1)}, "mask has shape"),
        ({"save": ["q"]}, "save names 'q'"),
        ({"dt": torch.ones(1)}, "no argument called 'dt'"),
        ({"input": torch.ones(5, 10, 4).double()}, "expected float32"),
        ({"input": [1.0]}, "expected a tensor"),
    ],
)
def test_wrong_calls(given, message, route):
    with pytest.raises((ValueError, TypeError), match=message):
        tt.Recurrent(ts.cells.gru, 4, 8, 3)(**{"input": torch.ones(5, 10, 4)} | given)


def test_every_formula_row_has_a_meaning():
    assert set(meanings.MEANINGS) == {name for name, row in OPS.items() if row.meaning}


@ts.cell(gates=1, params={"gain": "H", "mix": ("H", "H")})
def rms_norm(x, u, h, *, gain, mix):
    total = x[0] + u[0]
    return (gain * total / ts.sqrt((total * total).mean(-1, keepdims=True))) @ mix


def test_a_cell_that_gives_nan_in_skipped_rows_has_finite_gradients(route):
    module, lengths = tt.Recurrent(rms_norm, 2, 5, bias=False, bidirectional=True), [2, 0, 3]
    x = torch.randn(4, 3, 2, requires_grad=True)
    found = module(x, lengths=lengths)[0]
    alone = [functional.pad(module(x[:n, row])[0], (0, 0, 0, 4 - n)) for row, n in enumerate(lengths)]
    assert_same_gradients([found], [torch.stack(alone, 1)], [x, *module.parameters()])


@ts.custom_gradient(lambda gradient, spike, voltage: gradient / (1 + voltage * voltage))
def spike(voltage):
    return ts.where(voltage > 0, 1.0, 0.0).astype(voltage.dtype)


@ts.cell(gates=1)
def spiking(x, u, h, v):
    v = 0.9 * v + x[0] + u[0] - ts.stop_gradient(h)
    return spike(v), v


def test_custom_and_stopped_gradients(route):
    module, x = tt.Recurrent(spiking, 2, 5, bias=False), torch.randn(4, 3, 2, requires_grad=True)
    h = v = torch.zeros(3, 5)
    spikes = []
    for step in x:
        v = 0.9 * v + step @ module.weight_ih_l0.T + h @ module.weight_hh_l0.T - h.detach()
        spikes.append(h := (v > 0).float() + (v.atan() - v.atan().detach()))
    assert_same_gradients([module(x)[0]], [torch.stack(spikes)], [x, *module.parameters()])


@ts.cell(gates=1, hidden_gates=0, params={"decay": "H"}, step_inputs={"drift": "H"})
def decaying(x, u, h, *, decay, drift):
    return (decay + drift) * h + x[0]


@pytest.mark.parametrize(("decay", "drift"), [(0.999, 0.0), (0.0, 0.999)])
def test_autocast_does_not_round_a_cells_own_numbers(decay, drift):
    module = tt.Recurrent(decaying, 1, 1, bias=False, init={"decay": decay, "weight_ih": 1.0})
    x = torch.ones(4000, 1, 1, dtype=torch.bfloat16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        y, h = module(x, drift=torch.full(x.shape, drift))
    assert y.dtype == h.dtype == torch.float32 and h.item() == pytest.approx((1 - 0.999**4000) / 0.001, rel=1e-4)


def test_a_dropped_module_lets_go_of_its_cell():
    cell = ts.cell(gates=1)(lambda x, u, h: ts.tanh(x[0] + u[0]))
    module, known = tt.Recurrent(cell, 2, 3), weakref.ref(cell)
    with ts.interpreted():
        y = module(torch.ones(2, 1, 2))[0]
        y.sum().backward()
        torch.func.vmap(module)(torch.ones(2, 2, 1, 2))
        del cell, module, y
        gc.collect()
        assert known() is None

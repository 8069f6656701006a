"""Cells that are more than work on gates run as scans. Each is compared with a loop written by hand in PyTorch."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tilestep as ts
import tilestep.torch as tt
from tilestep.ops.ascend import schedule
from tilestep.ops.recurrent import reference
from tilestep.recurrent import Recurrence

STEPS, BATCH, INPUTS = 19, 5, 7
SIZES = {"H": 18, "N": 3, "D": 6, "K": 17, "V": 20}


@ts.cell(
    gates=0,
    shapes={"x": ("N", "K"), "s": ("N", "K", "V"), "y": ("N", "V")},
    step_inputs={"k": ("N", "K"), "v": ("N", "V"), "rate": "N"},
)
def delta_rule(x, u, s, *, k, v, rate):
    k = k / ts.sqrt((k * k).sum(-1, keepdims=True))  # NaN for the zeros of a skipped step
    error = v - (k[..., None, :] @ s)[..., 0, :]
    s = s + ts.sigmoid(rate)[..., None, None] * k[..., None] * error[..., None, :]
    return s, {"y": (x[..., None, :] @ s)[..., 0, :], "error": error}


def delta_rule_step(x, u, s, *, k, v, rate):
    k = functional.normalize(k, dim=-1)
    error = v - torch.einsum("bnk,bnkv->bnv", k, s)
    s = s + torch.einsum("bn,bnk,bnv->bnkv", rate.sigmoid(), k, error)
    return [s], torch.einsum("bnk,bnkv->bnv", x, s), error


@ts.cell(gates=2, hidden_gates=0, params={"r": (2, "N", "D", "D"), "gain": "H"})
def heads(x, u, h, c, *, r, gain):
    by_head = h.reshape(-1, r.shape[1], 1, r.shape[2])
    f, z = (gate + (by_head @ own).reshape(h.shape) for gate, own in zip(x, r, strict=True))
    c = ts.sigmoid(f) * c + ts.tanh(z)
    return gain * c / ts.sqrt((c * c).mean(-1, keepdims=True)), c, {"f": f}


def heads_step(x, u, h, c, *, r, gain):
    f, z = (x + torch.einsum("bni,gnij->bgnj", h.unflatten(1, r.shape[1:3]), r).flatten(1)).chunk(2, 1)
    c = f.sigmoid() * c + z.tanh()
    h = functional.rms_norm(c, c.shape[1:], gain, 0.0)
    return [h, c], h, f


@ts.custom_gradient(lambda g, y, v, threshold: (g / (1 + abs(v - threshold)) ** 2, -g / (1 + abs(v - threshold)) ** 2))
def spike(v, threshold):
    return (v > threshold).astype(v.dtype)


@ts.cell(
    gates=0,
    hidden_gates=1,
    params={"table": ("V", "H"), "threshold": "H"},
    step_inputs={"token": (), "muted": "H"},
    sequence_inputs={"shift": 1},
    dtypes={"token": np.int64, "muted": bool, "shift": np.int64},
)
def spiking(x, u, fired, v, *, table, threshold, token, muted, shift):
    chosen = (token[:, None] + shift) % table.shape[0] == ts.arange(table.shape[0])
    v = 0.8 * v * (1 - ts.stop_gradient(fired)) + u[0] + ts.where(muted, 0, x + chosen.astype(x.dtype) @ table)
    return spike(v, threshold), v, {"excess": v - threshold}


def spiking_step(x, u, fired, v, *, table, threshold, token, muted, shift):
    v = 0.8 * v * (1 - fired.detach()) + u + torch.where(muted, 0, x + table[(token + shift[:, 0]) % len(table)])
    excess = v - threshold
    smooth = excess / (1 + excess.abs())
    fired = (excess > 0).to(v.dtype) + (smooth - smooth.detach())
    return [fired, v], fired, excess


CELLS = {delta_rule: (delta_rule_step, "error"), heads: (heads_step, "f"), spiking: (spiking_step, "excess")}


def arguments(cell, steps=STEPS, batch=BATCH):
    rng, hidden = np.random.default_rng(0), SIZES["H"]
    own = {name: tuple(SIZES.get(n, n) for n in shape) for name, shape in (cell.params | cell.shapes).items()}
    shapes = {"x": (steps, batch, *own.get("x", [INPUTS]))} | {name: own[name] for name in cell.params}
    shapes |= {"w_ih": (cell.gates * hidden, INPUTS), "b_ih": (cell.gates * hidden,)} if cell.gates else {}
    shapes |= {"w_hh": (hidden, hidden)} if cell.hidden_gates else {}
    shapes |= {name: (steps, batch, *own[name]) for name in cell.step_inputs}
    shapes |= {name: (batch, *own[name]) for name in cell.sequence_inputs}
    shapes |= {f"{name}0": (batch, *own[name]) for name in cell.states}
    return {
        name: (rng.integers(0, 2 if name == "muted" else 9, shape).astype(cell.dtypes[name]))
        if name in cell.dtypes
        else rng.uniform(-0.5, 0.5, shape)
        for name, shape in shapes.items()
    }


def by_hand(cell, tensors, lengths=None, mask=None, reset=None, reverse=False):
    """y, the final states and the saved value. Each sequence runs alone, and its skipped steps are never computed."""
    step, (steps, batch), results = CELLS[cell][0], tensors["x"].shape[:2], []
    for row in range(batch):
        own = slice(row, row + 1)
        states, shown = [tensors[f"{name}0"][own] for name in cell.states], {}
        for t in range(steps if lengths is None else lengths[row])[:: -1 if reverse else 1]:
            states = [0 * state for state in states] if reset is not None and reset[t, row] else states
            if mask is None or mask[t, row]:
                x = tensors["x"][t, own]
                x = functional.linear(x, tensors["w_ih"], tensors["b_ih"]) if cell.gates else x
                extras = {name: tensors[name][t, own] for name in cell.step_inputs}
                extras |= {k: tensors[k][own] for k in cell.sequence_inputs} | {k: tensors[k] for k in cell.params}
                u = states[0] @ tensors["w_hh"].T if cell.hidden_gates else None
                states, *shown[t] = step(x, u, *states, **extras)
        results.append((states, shown))
    zeros = [0 * value.detach() for _, shown in results for pair in shown.values() for value in pair][:2]
    y, saved = (
        torch.stack([torch.cat([shown.get(t, zeros)[n] for _, shown in results]) for t in range(steps)]) for n in (0, 1)
    )
    return [y, *map(torch.cat, zip(*[states for states, _ in results], strict=True)), saved]


def as_tensors(arrays):
    return {name: torch.tensor(array, requires_grad=array.dtype.kind == "f") for name, array in arrays.items()}


def as_keywords(cell, arrays):
    initial = [f"{name}0" for name in cell.states]
    return {k: v for k, v in arrays.items() if k not in initial} | {"state": tuple(arrays[k] for k in initial)}


def assert_close(found, expected, tolerance=1e-9):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(a).double(), b, rtol=tolerance, atol=tolerance)


def skipping(cell, arrays):
    """Options that skip steps, whose inputs become NaN."""
    rng = np.random.default_rng(1)
    lengths, mask = np.array([STEPS, 0, 7, 18, 3]), rng.random((STEPS, BATCH)) < 0.8
    skipped = ~mask | (np.arange(STEPS)[:, None] >= lengths)
    for name in {"x", *cell.step_inputs} - set(cell.dtypes):
        arrays[name][skipped] = np.nan
    return {"lengths": lengths, "mask": mask, "reset": (rng.random(mask.shape) < 0.2) & mask, "reverse": True}


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_results_and_gradients_whatever_skipped_steps_hold(cell):
    arrays, saved = arguments(cell), CELLS[cell][1]
    options, tensors = skipping(cell, arrays), as_tensors(arrays)
    expected = by_hand(cell, tensors, **options)
    result, pullback = cell.vjp(**as_keywords(cell, arrays), **options, save=[saved])
    assert_close([*result, *result.gates], expected)
    gradients = pullback(*result, gates={saved: result.gates[0]})
    assert set(gradients.names) == arrays.keys() - cell.dtypes.keys()
    assert_close(gradients, torch.autograd.grad(expected, [tensors[name] for name in gradients.names], expected))
    call = Recurrence(cell, reverse=options.pop("reverse"), save=(saved,))
    assert_close(reference.run(call, arrays | options), expected)


def module_of(cell, arrays, **options):
    """With the arrays' weights in every layer and direction where they fit."""
    sizes = {n: SIZES[n] for shape in cell.params.values() for n in shape if n in SIZES and n != "H"}
    module = tt.Recurrent(cell, arrays["x"].shape[-1], SIZES["H"], sizes=sizes, dtype=torch.float64, **options)
    inputs = {name: torch.tensor(arrays[name]) for name in (*cell.step_inputs, *cell.sequence_inputs)}
    return module, torch.tensor(arrays["x"], requires_grad=True), inputs


def layer_of(module, layer, suffix=""):
    names = {"weight_ih": "w_ih", "bias_ih": "b_ih", "weight_hh": "w_hh"} | {k: k for k in module.cell.params}
    found = {ours: getattr(module, f"{theirs}_l{layer}{suffix}", None) for theirs, ours in names.items()}
    return {name: weight for name, weight in found.items() if weight is not None}


def test_packed_bidirectional_layers_train_natively_and_under_a_transform():
    module, x, _ = module_of(heads, arguments(heads), num_layers=2, bidirectional=True)
    lengths, wanted = [3, STEPS, 7, 18, 3], [x, *module.parameters()]
    first = torch.rand(2, 4, BATCH, SIZES["H"], dtype=torch.float64)
    y, finals = x, []
    for layer in range(2):
        sides = []
        for d, suffix in enumerate(["", "_reverse"]):
            given = layer_of(module, layer, suffix) | dict(zip(["h0", "c0"], first[:, 2 * layer + d], strict=True))
            side, _, c, _ = by_hand(heads, given | {"x": y}, lengths, reverse=d == 1)
            sides.append(side), finals.append(c)
        y = torch.cat(sides, 2)
    expected = [y, torch.stack(finals)]

    def run(x):
        packed, (_, c) = module(pack_padded_sequence(x, lengths, enforce_sorted=False), tuple(first))
        return pad_packed_sequence(packed)[0], c

    gradients = torch.autograd.grad(expected, wanted, expected)
    assert_close(found := run(x), expected)
    assert_close(torch.autograd.grad(found, wanted, found), gradients)
    found, pull = torch.func.vjp(lambda x: module(x, tuple(first), lengths)[::1][0], x)
    assert_close([found, *pull(found)], [y, torch.autograd.grad(run(x)[0], x, y)[0]])


@pytest.mark.parametrize("cell", [delta_rule, spiking], ids=repr)
@pytest.mark.parametrize("tool", ["loop", "compile"])
def test_pytorchs_tools(cell, tool):
    arrays = arguments(cell)
    lengths = skipping(cell, arrays)["lengths"]
    arrays = {name: np.nan_to_num(array, nan=0.3) for name, array in arrays.items()}
    module, x, inputs = module_of(cell, arrays, bias=False)
    given, wanted = as_tensors(arrays) | layer_of(module, 0) | {"x": x}, [x, *module.parameters()]
    state = tuple(given[f"{name}0"][None] for name in cell.states)
    expected = by_hand(cell, given, lengths)[0]
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if tool == "compile" else module
    y = run(x, state, torch.tensor(lengths), **inputs)[0]
    found = torch.autograd.grad(y, wanted, y.detach(), create_graph=tool == "loop")
    assert_close([y, *found], [expected, *torch.autograd.grad(expected, wanted, expected)])


def test_a_stack_streams_any_batch_with_no_more_kernels_and_pickles():
    arrays = arguments(heads, batch=9)
    weights = {"weight_ih": arrays["w_ih"], "bias_ih": arrays["b_ih"], "r": arrays["r"], "gain": arrays["gain"]}
    stack = ts.Stack(heads, {f"{name}_l0": w.astype(np.float32) for name, w in weights.items()}, batch_first=True)
    stack, x = pickle.loads(pickle.dumps(stack)), arrays["x"].transpose(1, 0, 2).astype(np.float32)
    expected = by_hand(heads, as_tensors(arrays | {"h0": 0 * arrays["h0"], "c0": 0 * arrays["c0"]}))[0].transpose(0, 1)
    built, add = [], stack.add_to
    stack.add_to = lambda *args: built.append(args) or add(*args)
    for batch in range(5, 10):
        head, state = stack(x[:batch, :8].copy())
        assert_close([head], [expected[:batch, :8]], 2e-5)
    assert len(built) == 2
    assert_close([stack(x[:, 8:], state)[0], stack(x[3])[0]], [expected[:, 8:], expected[3]], 2e-5)
    assert stack(x[:, :0], state)[1][1].tolist() == state[1].tolist() and stack(x[:0])[0].shape == (0, STEPS, 18)


def test_half_precision_is_for_storage():
    arrays = {name: array.astype(np.float16) for name, array in arguments(delta_rule).items()}
    expected = by_hand(delta_rule, as_tensors({name: array.astype(np.float64) for name, array in arrays.items()}))
    y, s = delta_rule(**as_keywords(delta_rule, arrays))
    assert y.dtype == s.dtype == np.float16
    assert_close([y, s], expected[:2], 1e-3)


@pytest.mark.parametrize(
    ("cell", "change", "error", "message"),
    [
        (delta_rule, {"v": np.zeros((STEPS, BATCH, 4, 20))}, ValueError, r"v has .* that is \(steps, batch, N, V\)"),
        (delta_rule, {"k": None}, TypeError, "k is missing"),
        (delta_rule, {"w_ih": np.zeros((3, 3))}, TypeError, "has no input product"),
        (delta_rule, {"state": np.zeros((BATCH, 3, 17))}, ValueError, "s0 has shape"),
        (delta_rule, {"mask": np.ones((STEPS, BATCH, 3))}, ValueError, "mask has shape"),
        (delta_rule, {"lengths": [1, 2, 3, 4, 99]}, ValueError, r"lengths\[4\] is 99"),
        (spiking, {"token": np.zeros((STEPS, BATCH))}, TypeError, "token has type float64; expected int64"),
        (heads, {"r": np.zeros((2, 3, 6, 5))}, ValueError, r"r has shape .*expected \(2, 3, 6, 6\)"),
        (heads, {"r": np.zeros((2, 3, 5, 5))}, ts.KernelError, "cannot be reshaped"),
    ],
)
def test_a_wrong_call_names_its_cause(cell, change, error, message):
    with pytest.raises(error, match=message):
        cell(**as_keywords(cell, arguments(cell)) | change)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"gates": 1, "shapes": {"x": 3}}, "'x', which has gates"),
        ({"gates": 1, "shapes": {"h": (2, "H")}}, "feeds the hidden product"),
        ({"gates": 0, "shapes": {"h": ("H", "K")}}, "no weight or input has a dimension 'K'"),
        ({"gates": 0, "shapes": {"h": ()}}, "at least one axis"),
        ({"gates": 1, "dtypes": {"h": int}}, "expected the cell's inputs"),
    ],
)
def test_a_wrong_declaration_names_its_cause(declared, message):
    with pytest.raises(ValueError, match=message):
        ts.cell(**declared)(lambda x, u, h: h)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, u, h: h + (x.T @ x)[0],
        lambda x, u, h: h + x.T.reshape(h.shape),
        lambda x, u, h: h + x.reshape(2, -1).sum(0).max(),
        lambda x, u, h: h + x[:1],
        lambda x, u, h: h + x.cumsum(0),
        lambda x, u, h: ts.concatenate([x[1:], h[:1]]),
    ],
)
def test_every_way_to_mix_rows_is_refused(body):
    with pytest.raises(ts.KernelError, match="mixes the rows"):
        ts.cell(gates=0)(body)(np.zeros((2, 3, 4)))


def test_an_npu_refuses_by_name():
    with pytest.raises(ValueError, match="heads runs as a scan"):
        schedule(heads, **as_keywords(heads, arguments(heads)))


@pytest.mark.parametrize(("batch", "threads", "is_scan"), [(1, 1, False), (1, 2, True), (16, 2, False), (16, 32, True)])
def test_a_large_product_of_the_cells_own_is_shared_where_threads_share_a_step(batch, threads, is_scan):
    module, x = torch.nn.LSTM(5, 400, proj_size=180).double(), torch.randn(6, batch, 5).double()
    arrays = {"x": x.numpy()} | {name: array.numpy() for name, array in module.state_dict().items()}
    program = ts.Program.taking({name: ts.Layout.of(array) for name, array in arrays.items()}, threads=threads)
    plan = ts.Plan(Recurrence(ts.cells.projected_lstm, "stack").add_phase(program, "inference"))
    assert any(note.startswith("scan") for note in program.notes) == is_scan
    y, state = module(x)
    assert_close(plan(*arrays.values()), [y, *state])


def test_a_wide_projected_lstm_trains_as_torch_does():
    theirs, x = torch.nn.LSTM(5, 400, 2, proj_size=180).double(), torch.randn(6, 2, 5).double()
    (ours := tt.LSTM(5, 400, 2, proj_size=180).double()).load_state_dict(theirs.state_dict())
    assert_close(*[torch.autograd.grad(each(x)[0].square().sum(), [*each.parameters()]) for each in (ours, theirs)])


@pytest.mark.parametrize(
    "tool", [tt.freeze, lambda model, _: tt.accelerate(model, frozen=True)], ids=["whole", "packed"]
)
def test_frozen_models(tool):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = tt.Recurrent(heads, INPUTS, 18, sizes={"N": 3, "D": 6})
            self.second = tt.Recurrent(delta_rule, 6, 1, num_layers=2)

        def forward(self, x):
            y = self.first(x)[0].unflatten(2, (3, 6))
            return self.second(y, k=y + 1, v=y, rate=y[..., 0])[0]

    model, x = Model().eval().requires_grad_(False), torch.randn(STEPS, BATCH, INPUTS)
    zeros = dict.fromkeys(["h0", "c0"], torch.zeros(BATCH, 18)) | {"s0": torch.zeros(BATCH, 3, 6, 6)}
    y = expected = by_hand(heads, layer_of(model.first, 0) | zeros | {"x": x})[0].unflatten(2, (3, 6))
    for _ in range(2):
        expected = by_hand(delta_rule, zeros | {"x": expected, "k": y + 1, "v": y, "rate": y[..., 0]})[0]
    assert_close([tool(model, (x,))(x)], [expected.double()], 1e-4)


@ts.custom_gradient(lambda g, y, w: g)
def rounded(w):
    return ts.rint(w * 8) / 8


@ts.cell(gates=0, params={"decay": "H", "table": 8}, step_inputs={"period": 1})
def awkward(x, u, h, *, decay, table, period):
    """In a skipped row it divides by zero, both as an integer and as a float."""
    index = (x[:, 0] * 1000).astype(ts.int8) % period[:, 0].astype(ts.int8)
    return rounded(decay) * h + ts.take(table, index)[:, None] * x / abs(x), {"fired": h > 0}


@pytest.mark.parametrize("create_graph", [False, True], ids=["native", "loop"])
def test_training_on_changing_lengths(create_graph):
    module = tt.Recurrent(awkward, 4, 4, dtype=torch.float64)
    decay, table = weights = [*module.parameters()]
    for steps in (5, 6, 9):
        x, lengths, h, total = torch.randn(steps, 2, 4).double(), [steps, 2], 0, 0
        for t in range(steps):
            chosen = table[(x[t, :, 0] * 1000).clamp(-128, 127).long() % 7]
            h = (decay + ((decay * 8).round() / 8 - decay).detach()) * h + chosen[:, None] * x[t].sign()
            total = total + h[: 1 + (t < 2)].square().sum()
        y, *_ = module(x, lengths=lengths, period=torch.full((steps, 2, 1), 7.0).double(), save=["fired"])
        found = torch.autograd.grad(y.square().sum(), weights, create_graph=create_graph)
        assert_close(found, torch.autograd.grad(total, weights))
    module(x[:, :0], period=x[:, :0, :1])[0].sum().backward()
    assert decay.grad.tolist() == [0] * 4


def test_a_pullback_survives_a_state_that_is_updated_in_place():
    given = as_keywords(heads, arguments(heads))
    result, pullback = heads.vjp(**given)
    expected = pullback(result.y)
    assert_close(heads.vjp(**given, out=(None, *given["state"]))[1](result.y), [*map(torch.tensor, expected)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_takes_other_lengths_and_masks():
    module, x = tt.Recurrent(ts.cells.gru, 4, 4).requires_grad_(False), torch.randn(3, 2, 4)
    first, second = ((x, torch.tensor(lengths), torch.rand(3, 2) < 0.7) for lengths in ([3, 1], [2, 3]))
    traced = torch.jit.trace(lambda x, lengths, mask: module(x, None, lengths, mask)[0], first)
    assert_close([traced(*second)], [module(x, None, *second[1:])[0].double()], 1e-6)


def test_a_partly_valid_tile_is_refused():
    with pytest.raises(ts.KernelError, match="with_valid"):
        ts.cell(gates=0)(lambda x, u, h: x.with_valid(None, 3).filled(0))(np.zeros((2, 3, 4)))

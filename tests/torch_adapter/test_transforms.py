"""Higher derivatives, vmap, the compiler and the exporters."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, grad, jvp, vmap
from torch_twins import HAS_TORCHSCRIPT, assert_same, flat, twins

import tilestep as ts
import tilestep.torch as tt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("hidden", [8, 256])
def test_a_gradient_of_a_gradient(hidden):
    x, state = torch.randn(5, 3, 4, requires_grad=True), torch.randn(1, 3, hidden, requires_grad=True)

    def penalty(module):
        y, (_, c) = module(x, (state, state))  # one tensor twice must not count double
        first = torch.autograd.grad(y.sin().sum() + c.sum(), [x, state], create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), [x, state, *module.parameters()])

    torch.testing.assert_close(*map(penalty, twins("LSTM", 4, hidden)), rtol=1e-4, atol=1e-4)


def test_vmap_over_inputs_and_weights():
    (theirs, ours), xs = twins("GRU", 4, 8), torch.randn(2, 5, 3, 4)
    torch.testing.assert_close(vmap(ours)(xs)[0], torch.stack([theirs(x)[0] for x in xs]))
    weights = {name: torch.stack([p, -p]).detach() for name, p in ours.named_parameters()}
    found = vmap(grad(lambda own: functional_call(ours, own, xs[0])[0].square().sum()))(weights)
    for i in range(2):
        theirs.load_state_dict({name: both[i] for name, both in weights.items()})
        expected = torch.autograd.grad(theirs(xs[0])[0].square().sum(), list(theirs.parameters()))
        torch.testing.assert_close([both[i] for both in found.values()], list(expected))


def test_vmap_under_compile():
    (theirs, ours), xs = twins("GRU", 4, 8), torch.randn(2, 2, 3, 4)
    found = torch.compile(lambda xs: vmap(ours)(xs), backend="aot_eager")(xs)
    torch.testing.assert_close(found[0], torch.stack([theirs(x)[0] for x in xs]))


def test_forward_mode_and_batched_gradients():
    x, found = torch.randn(5, 3, 4), []
    for module in twins("GRU", 4, 8):
        tangent = jvp(module, (x,), (x.cos(),))[1]
        found.append((tangent, torch.autograd.functional.jacobian(lambda x, m=module: m(x)[1], x, vectorize=True)))
    torch.testing.assert_close(*found)


def test_compile_gives_one_operator_for_every_length(launches):
    (theirs, ours), counter = twins("GRU", 4, 8), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for steps in (5, 6, 7, 30):
        assert_same(theirs, compiled, torch.randn(steps, 3, 4, requires_grad=True))
    assert counter.frame_count <= 2  # Dynamo makes a size symbolic when it first changes
    assert launches == ["forward", "backward"] * 4
    targets = [str(node.target) for node in counter.graphs[-1].graph.nodes if node.op == "call_function"]
    assert [target for target in targets if "getitem" not in target] == ["tilestep.recurrence"]


def test_compile_of_other_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = tt.LSTM(4, 8, 2, batch_first=True, bidirectional=True)
            self.second = tt.Recurrent(ts.cells.peephole_lstm, 16, 4, batch_first=True, recompute=True)
            self.last = tt.LSTMCell(4, 8)

        def forward(self, x, lengths):
            y, _, saved = self.second(self.first(x)[0], lengths=lengths, save=["c"])
            return self.last(tt.repeat_interleave(y + saved["c"], 2, 0)[:, 0])

    model = Model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with ts.interpreted():
        assert_same(model, compiled, torch.randn(2, 3, 4, requires_grad=True), torch.tensor([3, 1]))


@pytest.mark.parametrize("with_state", [False, True])
def test_compile_of_packed_input(with_state):
    theirs, ours = twins("GRU", 4, 8)
    x = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 4), [2, 5, 3], enforce_sorted=False)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with ts.interpreted():
        assert_same(theirs, compiled, x, torch.randn(1, 3, 8) if with_state else None)


def test_plain_modules_compile_as_they_did_beside_accelerated_ones():
    (theirs, ours), plain, x = twins("GRUCell", 4, 8), nn.Sequential(nn.GRU(4, 8)), torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(plain, backend="eager")(x), plain(x))  # with a graph break
    with torch.no_grad(), ts.interpreted():
        for module in (theirs, ours):
            torch.testing.assert_close(torch.compile(module, backend="eager", fullgraph=True)(x), theirs(x))


def test_a_tensor_that_has_outlived_its_transform():
    (theirs, ours), kept = twins("GRU", 4, 8), []
    grad(lambda x: kept.append(x * 2) or x.sum())(torch.randn(5, 3, 4))
    torch.testing.assert_close(ours(kept[0]), theirs(kept[0]))


def test_opcheck():
    weights = [p.detach().requires_grad_() for p in nn.GRU(4, 8).parameters()]
    tensors = [torch.randn(5, 3, 4, requires_grad=True), *weights]
    arguments = tensors, "x weight_ih_l0 weight_hh_l0 bias_ih_l0 bias_hh_l0", "gru", 1, False, "", False, True
    assert set(torch.library.opcheck(torch.ops.tilestep.recurrence, arguments).values()) == {"SUCCESS"}
    arguments = torch.randn(3, 4, requires_grad=True), torch.tensor([2, 0, 3]), 0, 5, False
    assert set(torch.library.opcheck(torch.ops.tilestep.repeat_rows, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_length(strict):
    (theirs, ours), file = twins("GRU", 4, 8), io.BytesIO()
    with torch.no_grad():  # so it keeps no tape, and must still have a gradient
        shapes = ({0: torch.export.Dim("steps")},)
        torch.export.save(
            torch.export.export(ours, (torch.randn(5, 3, 4),), dynamic_shapes=shapes, strict=strict), file
        )
    file.seek(0)
    program = torch.export.load(file)
    assert "tilestep.recurrence" in str(program.graph)
    assert_same(theirs, program.module(), torch.randn(9, 3, 4, requires_grad=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_standard_nodes(dynamo, tmp_path):
    import onnx
    import onnxruntime

    model, x, path = tt.accelerate(nn.LSTM(4, 8).eval()), torch.randn(5, 3, 4), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    nodes = onnx.load(path).graph.node
    assert "LSTM" in [node.op_type for node in nodes] and {node.domain for node in nodes} == {""}
    found = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    with torch.no_grad():
        for value, expected in zip(found, flat(model(x)), strict=True):
            np.testing.assert_allclose(value, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_onnx_of_a_bare_module_with_any_cell(tmp_path):
    import onnxruntime

    module, path = tt.Recurrent(ts.cells.peephole_lstm, 4, 40).eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.randn(3, 2, 4),), path, dynamo=False, input_names=["x"])
    x = torch.randn(3, 2, 4)
    found = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    with torch.no_grad(), ts.interpreted():
        torch.testing.assert_close([*map(torch.from_numpy, found)], flat(module(x)))


def test_export_takes_a_batch_whose_size_depends_on_the_data():
    class Chosen(nn.Module):
        def __init__(self, rnn):
            super().__init__()
            self.rnn = rnn

        def forward(self, x, wanted):
            return self.rnn(x[wanted])[0]

    theirs, ours = map(Chosen, twins("GRU", 4, 8, batch_first=True))
    x, wanted = torch.randn(3, 5, 4), torch.tensor([True, False, True])
    with torch.no_grad(), ts.interpreted():
        torch.testing.assert_close(torch.export.export(ours, (x, wanted)).module()(x, ~wanted), theirs(x, ~wanted))


@pytest.mark.filterwarnings("ignore", "error:Converting a tensor::tilestep.torch.calls")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch cannot script")
@pytest.mark.parametrize("kind", ["GRU", "LSTM", "LSTMCell"])
def test_torchscript_gets_pytorchs_own_code(kind, launches):
    (theirs, ours), x = twins(kind, 4, 8), torch.randn(3, 4)
    model = nn.Sequential(ours)
    for scripted in (
        torch.jit.trace(ours, x, check_trace=False),
        *map(torch.jit.script, [model, nn.Sequential(theirs)]),
    ):
        torch.testing.assert_close(scripted(x * 2), theirs(x * 2))
    assert not launches and tt.report(model)[0].taken

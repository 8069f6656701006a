"""The drop-ins against torch.nn."""

import contextlib
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import HAS_TORCHSCRIPT, assert_same, flat, outputs_and_gradients, twins

import tilestep as ts
import tilestep.torch as tt
from tilestep.torch import plans, tapes

KINDS = ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"]
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:dropout option")


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_same_parameters(kind):
    built = []
    for source in (nn, tt):
        torch.manual_seed(1)
        built.append(getattr(source, kind)(4, 8))
    theirs, ours = built
    assert type(ours) is type(theirs) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@settings(max_examples=12)
@given(st.randoms(use_true_random=True), st.sampled_from(["batched", "unbatched", "packed"]))
def test_sizes_and_options(random, form):
    kind, hidden, inputs = random.choice(KINDS[:3]), random.randint(2, 20), random.randint(1, 9)
    steps, batch, layers, both = random.randint(1, 6), random.randint(1, 4), random.randint(1, 2), random.random() < 0.5
    options = {"bias": random.random() < 0.7, "batch_first": random.random() < 0.5, "dropout": random.choice([0, 0.4])}
    if kind == "LSTM":
        options["proj_size"] = random.choice([0, hidden // 2])
    if kind == "RNN":
        options["nonlinearity"] = random.choice(["tanh", "relu"])
    theirs, ours = twins(kind, inputs, hidden, layers, bidirectional=both, dtype=torch.float64, **options)
    rows = () if form == "unbatched" else (batch,)
    x = noise(*((*rows, steps) if options["batch_first"] else (steps, *rows)), inputs, dtype=torch.float64)
    if form == "packed":
        lengths = [random.randint(1, steps) for _ in range(batch)]
        x = pack_padded_sequence(x, lengths, options["batch_first"], enforce_sorted=False)
    widths = [options["proj_size"] or hidden, hidden] if kind == "LSTM" else [hidden]
    state = [noise(layers * (1 + both), *rows, width, dtype=torch.float64) for width in widths]
    state = random.choice([None, tuple(state) if kind == "LSTM" else state[0]])
    with ts.interpreted():  # which also checks every access, and compiles nothing
        assert_same(theirs, ours, x, state)
        with torch.no_grad():
            torch.testing.assert_close(ours.eval()(x, state), theirs.eval()(x, state))


@pytest.mark.parametrize("kind", KINDS[3:])
def test_one_step_modules(kind, launches):
    theirs, ours = twins(kind, 4, 8)
    for rows in [(3,), ()]:
        x, h, c = noise(*rows, 4), noise(*rows, 8), noise(*rows, 8)
        state = (h, c) if kind == "LSTMCell" else h
        with ts.interpreted():
            assert_same(theirs, ours, x, state)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, state), theirs(x, state))
    assert launches == ["forward", "backward"] * 2 + ["inference"]


def test_packed_layers_in_both_directions(launches):
    x = pack_padded_sequence(noise(7, 3, 16), [4, 7, 1], enforce_sorted=False)
    assert_same(*twins("GRU", 16, 8, 2, bidirectional=True), x, noise(4, 3, 8))
    assert launches == ["forward", "backward"]


def test_a_projection_is_fused(launches):
    assert_same(*twins("LSTM", 4, 8, proj_size=2), noise(5, 3, 4))
    assert launches == ["forward", "backward"]


def test_weights_are_never_stale():
    (theirs, ours), x = twins("LSTM", 4, 8), torch.randn(5, 3, 4)
    with torch.no_grad():
        before = ours(x)
        for module in (theirs, ours):
            module.bias_hh_l0.data[8:16] = 3
            module.weight_ih_l0.data = module.weight_ih_l0.data * 2
        torch.testing.assert_close(ours(x), theirs(x))
        assert not torch.allclose(before[0], ours(x)[0])
        zeros = {name: torch.zeros_like(p) for name, p in ours.named_parameters()}
        assert not torch.func.functional_call(ours, zeros, x)[0].any()


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("packed", [False, True])
def test_a_wrong_state_names_the_right_shape(kind, packed):
    x, h = torch.randn(5, 10, 4), torch.randn(4, 1, 1)
    x = pack_padded_sequence(x, [5] * 10) if packed else x
    with pytest.raises(RuntimeError, match=r"\(3, 10, 8\)"):
        getattr(tt, kind)(4, 8, 3)(x, (h, h) if kind == "LSTM" else h)


@pytest.mark.parametrize(
    "x", [torch.ones(5, 3, 7), torch.ones(4), torch.ones(2, 2, 2, 4), torch.ones(5, 3, 4).double(), torch.ones(0, 3, 4)]
)
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_errors_are_pytorchs(kind, x):
    errors = []
    for module in twins(kind, 4, 8):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            module(x)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_what_would_crash_is_refused():
    ours = tt.GRU(4, 8)
    with pytest.raises(ValueError, match="adds up to 9; expected 5"):
        ours(PackedSequence(torch.ones(5, 4), torch.tensor([3, 3, 3])))
    with pytest.raises(RuntimeError, match="h0 is on meta; expected cpu"):
        ours(torch.ones(5, 3, 4), torch.ones(1, 3, 8, device="meta"))
    ours.weight_hh_l0 = nn.Parameter(torch.ones(24, 3))
    with pytest.raises(ValueError, match=r"expected \(24, 8\)"):
        ours(torch.ones(5, 3, 4))


@pytest.mark.parametrize("kept_bytes", [0, 400])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_view_into_a_storage_that_has_shrunk_is_refused(kind, kept_bytes):
    ours, shard, x = getattr(tt, kind)(4, 8), torch.ones(1000), torch.ones(3, 4)
    setattr(ours, "weight_hh" if kind == "GRUCell" else "weight_hh_l0", nn.Parameter(shard[64:256].view(24, 8)))
    counted = shard[64:256]
    calls = [partial(ours, x), partial(torch.no_grad()(ours), x), partial(tt.repeat_interleave, counted, 2)]
    with ts.interpreted():
        trained, *_ = [call() for call in calls]  # so that the next calls take shortcuts
        shard.untyped_storage().resize_(kept_bytes)
        for call in [*calls, trained[0].sum().backward, partial(tt.accelerate, ours, frozen=True)]:
            with pytest.raises(RuntimeError, match="of its storage, which was resized"):
                call()


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_seeded_dropout_after_a_batch_first_module_drops_the_same_units(kind):
    x, found = torch.randn(3, 5, 4), []
    for module in twins(kind, 4, 8, batch_first=True):
        with torch.no_grad(), ts.interpreted():
            results = flat(module(x))
        torch.manual_seed(0)
        found.append(([result.stride() for result in results], nn.functional.dropout(results[0])))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("form", ["steps first", "batch_first", "packed", "cell", "watched"])
def test_reset_is_a_loop_that_zeroes_the_state(form):
    kind, layers = ("LSTMCell", ()) if form == "cell" else ("LSTM", (2,))
    theirs, ours = twins(kind, 4, 8, *layers, **({"batch_first": True} if form == "batch_first" else {}))
    theirs.batch_first, x, reset = False, noise(4, 3, 4), torch.rand(4, 3) < 0.4
    initial = (noise(*layers, 3, 8), noise(*layers, 3, 8))

    def looped(step):
        state, ys = initial, []
        for row, flags in zip(x, reset, strict=True):
            state = step(row, state, flags)
            ys.append(state[0][-1] if layers else state[0])
        return torch.stack(ys), state

    def their_step(row, state, flags):
        state = tuple(part * ~flags[:, None] for part in state)
        return theirs(row[None], state)[1] if layers else theirs(row, state)

    with ts.interpreted(), FlopCounterMode(display=False) if form == "watched" else contextlib.nullcontext():
        if form == "cell":
            y, state = looped(lambda row, state, flags: ours(row, state, reset=flags))
        elif form == "packed":
            pack = partial(pack_padded_sequence, lengths=[4] * 3, enforce_sorted=False)
            y, state = ours(pack(x), initial, reset=pack(reset))
            y = pad_packed_sequence(y)[0]
        else:
            axes = 0, int(form == "batch_first")
            y, state = ours(x.transpose(*axes), initial, reset=reset.float().transpose(*axes))
            y = y.transpose(*axes)
    results = [flat((y, state)), flat(looped(their_step))]
    with ts.interpreted():
        gradients = [
            torch.autograd.grad(sum(part.sin().sum() for part in each), [x, *initial, *module.parameters()])
            for each, module in zip(results, (ours, theirs), strict=True)
        ]
    torch.testing.assert_close(*zip(results, gradients, strict=True))


def test_a_wrong_reset_is_named_and_never_ignored():
    x = torch.ones(5, 3, 4)
    with pytest.raises(ValueError, match=r"reset has shape \(3, 5\); expected \(5, 3\)"):
        tt.GRU(4, 8, batch_first=True)(x, reset=torch.ones(3, 5))
    with pytest.raises(TypeError, match="x has type float64"):
        tt.GRU(4, 8)(x.double(), reset=torch.ones(5, 3))
    with pytest.raises(TypeError, match="unexpected keyword argument 'reset'"):
        nn.GRU(4, 8)(x, reset=torch.ones(5, 3))


def test_tensors_as_they_come():
    theirs, ours = twins("GRU", 4, 8)
    with ts.interpreted():
        assert_same(theirs, ours, noise(4, 3, 10).permute(2, 1, 0)[::2], noise(1, 1, 8).expand(1, 3, 8))
        assert_same(theirs, ours, torch.randn(5, 3, 4, dtype=torch.complex64).conj().imag)
        assert_same(theirs, ours, noise(5, 0, 4))


def test_dropout_follows_the_seed_and_eval():
    (theirs, ours), x = twins("GRU", 8, 8, 2, dropout=0.5), noise(5, 3, 8)
    first, second, other = (outputs_and_gradients(ours, x, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first[0][0], other[0][0])
    theirs.dropout = 0
    assert_same(theirs, ours.eval(), x)


def test_autograds_rules_hold():
    (theirs, ours), x = twins("GRU", 4, 8), noise(5, 3, 4)
    y = ours(x)[0].mul_(2)  # an output may be changed in place, and a graph used twice
    twice = [torch.autograd.grad(y.square().sum(), x, retain_graph=True) for _ in range(2)]
    saved = torch.autograd.grad(checkpoint(ours, x, use_reentrant=False)[0].mul(2).square().sum(), x)
    torch.testing.assert_close([*twice, saved], [torch.autograd.grad(theirs(x)[0].mul(2).square().sum(), x)] * 3)
    with torch.no_grad():
        ours.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_that_have_no_dense_memory():
    (theirs, ours), x = twins("GRUCell", 4, 8), noise(3, 4)
    with ts.interpreted():
        picked = nn.functional.embedding(torch.tensor([1]), ours(x), sparse=True)
        found = torch.autograd.grad(picked.sum() + ours(x).sgn().sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(theirs(x)[1].sum(), x))


def test_arguments_that_have_no_dense_memory_go_to_pytorch():
    (theirs, ours), x, h = twins("GRUCell", 4, 8), noise(3, 4), noise(3, 8)
    no_x, no_h = torch.autograd.grad(x.sgn().sum() + h.sgn().sum(), (x, h))  # zeros at a null address
    for arguments in [(x, h), (no_x, h), (x, no_h)]:
        torch.testing.assert_close(ours(*arguments), theirs(*arguments))
    assert torch.equal(tt.repeat_interleave(no_x, 2, 0), torch.zeros(6, 4))
    for module in twins("GRU", 4, 8):
        with pytest.raises(RuntimeError, match="sparse, dense"):
            module(x[:, None], h[:1, None].to_sparse())


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind, launches):
    (theirs, ours), x = twins(kind, 4, 8), noise(5, 3, 4)[0 if "Cell" in kind else ...]
    expected = outputs_and_gradients(theirs, x)
    with torch.autocast("cpu", torch.bfloat16), ts.interpreted():
        found = outputs_and_gradients(ours, x)
        # PyTorch's own LSTM needs a CPU with bfloat16 here.
        dtype = torch.bfloat16 if kind == "LSTM" else flat(theirs(x))[0].dtype
    assert found[0][0].dtype == dtype and launches == ["forward", "backward"]
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("options", [{"proj_size": 2}, {}], ids=["projected", "packed"])
def test_autocast_leaves_c_in_float32_where_pytorch_does(options):
    (theirs, ours), x = twins("LSTM", 4, 8, **options), torch.randn(5, 3, 4)
    x = x if options else pack_padded_sequence(x, [5, 4, 1])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), ts.interpreted():
        found, expected = flat(ours(x)), flat(theirs(x))
    assert found[2].dtype == torch.float32
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_with_no_back_end_runs_pytorchs_code(kind, launches):
    x = torch.empty(3, 4, device="meta")
    assert flat(getattr(tt, kind)(4, 8, device="meta")(x))[0].shape == (3, 8) and not launches


@pytest.mark.filterwarnings("ignore")
def test_a_repeated_call_takes_a_shortcut_only_while_nothing_has_changed(monkeypatch):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    (theirs, ours), x, seen = twins("GRU", 4, 8), torch.randn(3, 3, 4), []

    planned, plan = [], plans.Runner.plan
    monkeypatch.setattr(plans.Runner, "plan", lambda *arguments: planned.append(1) or plan(*arguments))

    def after_a_plain_call(call):
        torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(call(ours), call(theirs))

    with torch.no_grad():
        after_a_plain_call(lambda module: module(x + 1))
        assert len(planned) <= 1
        after_a_plain_call(lambda module: module(x.transpose(0, 1)))
        after_a_plain_call(lambda module: module(x[:2]))
        after_a_plain_call(lambda module: module(x._neg_view()))
        if HAS_TORCHSCRIPT:
            after_a_plain_call(lambda module: torch.jit.trace(module, x, check_trace=False)(x + 1))
        after_a_plain_call(lambda module: torch.enable_grad()(module)(x)[0].requires_grad)
        after_a_plain_call(lambda module: torch.func.jvp(module, (x,), (x,)))
        after_a_plain_call(lambda module: setattr(module, "batch_first", True) or module(x))
        with Recorder():
            ours(x)
    assert "aten.addmm.default" in seen


def test_a_tapes_memory_is_used_again_but_never_shared():
    def new():
        return tapes.new_tape(1 << 20, torch.float32, torch.device("cpu"))

    view, other = new()[:5], new()
    address = view.data_ptr()
    assert address not in (other.data_ptr(), (third := new()).data_ptr())
    del view
    assert new().data_ptr() == address != third.data_ptr()

"""The state-space operators from NumPy and PyTorch, against their definitions in float64."""

import numpy as np
import pytest
import torch

import tilestep as ts
import tilestep.graph as g
import tilestep.torch as tt
from tilestep.graph import state_space
from tilestep.graph.scan.operator import Scan
from tilestep.torch.state_space import reference


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)), dtype=torch.float64)


def mamba(batch=2, channels=6, steps=19, size=3, b=(), c=()):
    """`b` and `c` hold the number of groups, if any, or are None for a matrix that is the same at every step."""
    given = {name: normal(batch, channels, steps, seed=seed) for seed, name in enumerate(("u", "delta", "z"))}
    for seed, (name, groups) in enumerate({"B": b, "C": c}.items()):
        given[name] = normal(*((channels, size) if groups is None else (batch, *groups, size, steps)), seed=seed + 3)
    given |= {"A": -normal(channels, size).exp(), "D": normal(channels), "delta_bias": normal(channels, seed=1)}
    return "selective_scan", given | {"state": normal(batch, channels, size)}, {"delta_softplus": True}


def attention(batch=2, steps=19, heads=(2, 2, 2), keys=5, values=4, decay=(), beta=True):
    q, k, v = (normal(batch, steps, heads[n], width, seed=n) for n, width in enumerate((keys, keys, values)))
    given = {"q": q, "k": k / k.norm(dim=-1, keepdim=True), "v": v, "state": normal(batch, heads[2], keys, values)}
    given |= {} if decay is None else {"decay": -normal(batch, steps, heads[2], *decay).abs() / 4}
    return "linear_attention", given | ({"beta": normal(batch, steps, heads[2]).sigmoid()} if beta else {}), {}


def convolution(batch=2, channels=5, steps=7, dilation=1):
    given = {"x": normal(batch, steps, channels).mT, "weight": normal(channels, 4), "bias": normal(channels)}
    given["state"] = normal(batch, channels, 3 * dilation)
    return "causal_conv", given, {"activation": "silu", "dilation": dilation}


def run(library, name, given, options):
    return getattr(library, name)(**given, **options, **({"return_last_state": True} if name[0] == "s" else {}))


def on_numpy(name, given, options):
    return [torch.from_numpy(y) for y in run(ts, name, {key: x.numpy() for key, x in given.items()}, options)]


def single(given):
    return {key: x.float() for key, x in given.items()}


def defined(name, given, options):
    return getattr(reference, name)(**given, **options)


def with_gradients(function, name, given, options):
    leaves = {key: x.clone().requires_grad_() for key, x in given.items()}
    results = function(name, leaves, options)
    return [*results, *torch.autograd.grad(results, [*leaves.values()], [normal(*y.shape).to(y) for y in results])]


def assert_as_exact_as_pytorch(ours, plain, exact):
    for found, theirs, wanted in zip(ours, plain, exact, strict=True):
        assert (found.dtype, found.shape) == (theirs.dtype, wanted.shape)
        assert (found - wanted).abs().max() <= 4 * (theirs - wanted).abs().max() + 1e-6


FORWARD = {
    "mamba, groups": mamba(b=(2,), c=(3,)),
    "mamba, fixed B": mamba(b=None),
    "mamba, one step": mamba(steps=1),
    "linear": attention(decay=None, beta=False),
    "gated, for each key": attention(decay=(5,), beta=False),
    "delta, several queries": attention(heads=(4, 2, 2), decay=None),
    "gated delta, shared keys": attention(heads=(2, 1, 4), decay=(5,)),
    "gated delta, one step": attention(steps=1),
    "linear, in chunks": attention(1, 16, (2, 1, 1), 64, 64, decay=None, beta=False),
    "gated delta, in chunks": attention(2, 18, (2, 1, 1), 64, 64),
    "convolution, shorter than its state": convolution(steps=2, dilation=2),
}


@pytest.mark.parametrize("case", FORWARD)
def test_each_form_on_numpy(case):
    name, given, options = FORWARD[case]
    narrow = single(given)
    assert_as_exact_as_pytorch(on_numpy(name, narrow, options), defined(name, narrow, options), defined(*FORWARD[case]))


TRAINED = {
    "mamba": mamba(1, 200, 48, 16),
    "gated delta": attention(1, 35, (1, 1, 1), 32, 160),
    "gated": attention(2, 32, (1, 1, 2), 32, 40, decay=(32,), beta=False),
    "convolution": convolution(channels=40),
}


@pytest.mark.parametrize("case", TRAINED)
def test_gradients_of_states_that_are_cut_and_recomputed(case):
    name, given, options = TRAINED[case]
    ours = with_gradients(lambda *call: run(tt, *call), name, single(given), options)
    plain, exact = (with_gradients(defined, name, each, options) for each in (single(given), given))
    assert_as_exact_as_pytorch(ours, plain, exact)


@pytest.mark.parametrize("case", [mamba(1, 2, 3, 2), attention(1, 3, (2, 1, 1), 2, 2), convolution(1, 2, 3)])
def test_gradcheck(case):
    name, given, options = case

    def function(*tensors):
        return run(tt, name, dict(zip(given, tensors, strict=True)), options)

    leaves = [x.clone().requires_grad_() for x in given.values()]
    assert torch.autograd.gradcheck(function, leaves)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize(("case", "dtype"), [(mamba(), torch.bfloat16), (attention(), torch.float16)])
def test_narrow_types_keep_a_float32_state(case, dtype):
    name, given, options = case
    narrow = {key: x.to(torch.float32 if key in ("state", "A") else dtype) for key, x in given.items()}
    y, state = run(tt, name, narrow, options)
    exact_y, exact_state = defined(name, {key: x.double() for key, x in narrow.items()}, options)
    torch.testing.assert_close(y, exact_y.to(dtype))
    torch.testing.assert_close(state, exact_state.float())


@pytest.mark.parametrize("case", [mamba(), attention(), convolution(steps=19)])
def test_a_carried_state_continues_the_sequence(case):
    name, given, options = case
    given, time, pieces = single(given), 1 if name == "linear_attention" else 2, []
    state = given["state"]
    for start, count in [(0, 7), (7, 1), (8, 0), (8, 11)]:
        part = {key: x.narrow(time, start, count) if x.dim() > 2 else x for key, x in given.items() if key != "state"}
        y, state = on_numpy(name, part | {"state": state}, options)
        pieces.append(y)
    torch.testing.assert_close([torch.cat(pieces, time), state], list(defined(name, given, options)))


@pytest.mark.parametrize("case", [mamba(), attention(), FORWARD["gated delta, in chunks"]])
def test_strong_decay_and_nan_in_the_padding_of_one_row(case):
    name, given, options = case[0], {key: x.clone() for key, x in case[1].items()}, case[2]
    given["A" if "A" in given else "decay"] *= 1e4
    for key in given.keys() & {"u", "q", "k", "v", "decay", "beta"}:
        given[key][1, 3:] = torch.nan
    (y, state), (exact_y, exact_state) = on_numpy(name, single(given), options), defined(name, given, options)
    assert y[0].isfinite().all() and y[1, :3].isfinite().all()
    torch.testing.assert_close([y, state], [exact_y.float(), exact_state.float()], equal_nan=True)


@pytest.mark.parametrize("make", [lambda n: mamba(1, 2, n, 2), lambda n: attention(1, n, (1, 1, 1), 2, 2)])
def test_a_hundred_thousand_steps(make):
    """The state forgets, so the definition need only be run on the end."""
    name, given, options = make(100_000)
    time = 1 if name == "linear_attention" else 2
    end = {key: x.narrow(time, -400, 400) if 100_000 in x.shape else x for key, x in given.items()}
    y, state = on_numpy(name, single(given), options)
    assert y.isfinite().all()
    exact_y, exact_state = defined(name, end, options)
    torch.testing.assert_close(
        [y.narrow(time, -9, 9), state], [exact_y.narrow(time, -9, 9).float(), exact_state.float()]
    )


@pytest.mark.parametrize(
    "case", [mamba(2, 256, 64, 16), attention(2, 64, (1, 1, 1), 48, 48), attention(2, 64, keys=64, values=64)]
)
def test_training_never_keeps_every_state(case):
    name, given, options = case

    def gradients(arrays):
        operator = getattr(state_space, name)
        results, pull = g.vjp(lambda *xs: operator(**dict(zip(arrays, xs, strict=True)), **options), *arrays.values())
        return dict(enumerate(pull(results)))

    graph = g.trace(gradients, {key: ts.Layout.of(x.numpy()) for key, x in given.items()})
    largest = max(y.size for node in graph.block.nodes if isinstance(node.operator, Scan) for y in node.outputs)
    assert largest <= 64 * given["state"].numel() // 8


@pytest.mark.parametrize("case", [mamba(0), attention(0, 20, keys=64, values=64), convolution(0)])
def test_an_empty_batch(case):
    torch.testing.assert_close(on_numpy(*case), list(defined(*case)))
    torch.testing.assert_close(with_gradients(lambda *call: run(tt, *call), *case), with_gradients(defined, *case))


def test_transforms_and_other_devices_get_the_definition():
    name, given, options = attention()
    meta = run(tt, name, {key: x.to("meta") for key, x in given.items()}, options)
    mapped = torch.vmap(lambda row: run(tt, name, row, options))({key: x[:, None] for key, x in given.items()})
    for shaped, found, wanted in zip(meta, mapped, defined(name, given, options), strict=True):
        assert shaped.shape == wanted.shape
        torch.testing.assert_close(found[:, 0], wanted)


def test_under_torch_compile():
    name, given, options = attention()
    compiled = torch.compile(lambda given: run(tt, name, given, options)[0] * 2, backend="eager")
    torch.testing.assert_close(compiled(single(given)), 2 * defined(name, single(given), options)[0])


@pytest.mark.parametrize(
    ("case", "change", "error", "message"),
    [
        (mamba(), {"A": np.zeros((5, 3))}, ValueError, r"A has shape \(5, 3\); expected \(channels, state size\)"),
        (mamba(), {"B": np.zeros((2, 4, 3, 19))}, ValueError, "B has 4 groups, which do not divide 6 channels"),
        (mamba(), {"z": np.zeros((2, 6, 19), int)}, TypeError, "z has type int64; expected floats"),
        (attention(), {"k": np.zeros((2, 19, 3, 5))}, ValueError, "q, k and v have 2, 3 and 2 heads"),
        (attention(), {"decay": np.zeros((2, 18, 2))}, ValueError, r"decay has shape \(2, 18, 2\)"),
        (convolution(), {"state": np.zeros((2, 5, 2))}, ValueError, "state holds 2 steps"),
        (convolution(), {"activation": "relu"}, ValueError, "activation is 'relu'"),
    ],
)
def test_errors_name_the_argument(case, change, error, message):
    name, given, _ = case
    with pytest.raises(error, match=message):
        getattr(ts, name)(**{key: x.numpy() for key, x in given.items()} | change)

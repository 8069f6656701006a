"""The derivatives of the op table and of what is written on it, against PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tilestep as ts

UNARY = ["erf", "sin", "cos", "log1p", "expm1", "arctan"]
CASES = {name: (lambda a, b, n=name: getattr(ts, n)(a), lambda a, b, n=name: getattr(torch, n)(a)) for name in UNARY}
CASES |= {name: (getattr(ts, name), getattr(torch, name)) for name in ("arctan2", "fmod")} | {
    "power": (lambda a, b: abs(a) ** b + b**-2 + 2**a,) * 2,
    "remainder": (lambda a, b: a % b,) * 2,
    "prod": (lambda a, b: a.prod(-1) * b.prod(),) * 2,
    "batched": (lambda a, b: a @ b + a @ b[0],) * 2,
    "softplus": (lambda a, b: ts.softplus(a) * ts.silu(b), lambda a, b: functional.softplus(a) * functional.silu(b)),
    "softmax": (lambda a, b: ts.softmax(a, 1), lambda a, b: a.softmax(1)),
    "concatenate": (lambda a, b: ts.concatenate([a, b * b], 1), lambda a, b: torch.cat([a, b * b], 1)),
}


@ts.kernel
def differentiate(a, b, seed, y, da, db, *, function):
    inputs = a[...], b[...]
    y[...] = result = function(*inputs)
    for out, tile, gradient in zip((da, db), inputs, ts.gradients([(result, seed[...])], inputs), strict=True):
        out[...] = gradient.dense(tile)


def compare(ours, theirs):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-0.9, 2, (2, 3, 5, 5))
    a[0, 0, 0], b[0, 0, 0] = 0, 2
    tensors = [torch.tensor(x, requires_grad=True) for x in (a, b)]
    y = theirs(*tensors)
    seed = rng.standard_normal(y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(seed), materialize_grads=True)]
    found = [np.empty(x.shape) for x in expected]
    differentiate(a, b, seed, *found, function=ours)
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, 1e-10, 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    with ts.interpreted():
        compare(*CASES[name])


@ts.custom_gradient(lambda g, y, x, threshold, *, slope: (g * slope, None))
def spike(x, threshold, *, slope):
    return (x > threshold).astype(x.dtype)


def test_gradients_can_be_stopped_and_replaced(backend):
    compare(
        lambda a, b: spike(a, b, slope=3) * b + ts.stop_gradient(a) * a,
        lambda a, b: ((a > b) + 3 * (a - a.detach())) * b + a.detach() * a,
    )


def test_a_formula_can_be_read_and_evaluated():
    formula = ts.Formula(lambda: {"y": ts.tanh(ts.sample([2, 3])).sum(1, keepdims=True)})
    assert [op.name for op in formula.operations if op.is_elementwise] == ["tanh"]
    x = np.ones((2, 3), np.float32)
    found = formula(x)
    np.testing.assert_array_equal(found["y"], np.tanh(x).sum(1, keepdims=True))

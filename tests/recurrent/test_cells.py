"""Declaring a cell: what is refused, and how."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from torch_loops import as_keywords, leaky, random_arguments

import tilestep as ts

NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "gain": "gain"}


def run(cell, **options):
    return cell(**as_keywords(cell, random_arguments(cell, 3, 2, 4, 5)), **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, u, h: x[0] - x[0].mean(0), "mixes the rows"),
        (lambda x, u, h: x[0] / x[0].sum(), "mixes the rows"),
        (lambda x, u, h: (x[0], u[0]), "must return a tile for each of h"),
        (lambda x, u, h: x[0].sum(-1, keepdims=True), "must return a tile for each of h"),
        (lambda x, u, h: x[0] + ts.worker(), "a cell is a formula"),
        (lambda x, u, h: x[0] if h.max() > 0 else h, "not known while"),
    ],
)
def test_mistakes_point_at_the_cell(body, message):
    with pytest.raises(ts.KernelError, match=message) as caught:
        run(ts.cell(gates=1)(body))
    assert caught.value.where == (__file__, body.__code__.co_firstlineno)


def test_a_wrong_declaration_is_refused_at_once():
    with pytest.raises(TypeError, match="at least one state"):
        ts.cell(gates=1)(lambda x, u: x)
    with pytest.raises(TypeError, match=r"takes \*more, which does not say how many"):
        ts.cell(gates=1)(lambda x, u, h, *more: (h, *more))
    with pytest.raises(TypeError, match="does not take what it declares"):
        ts.cell(gates=1, params={"gain": "H"})(lambda x, u, h: h)
    with pytest.raises(ValueError, match="the name is taken"):
        ts.cell(gates=1, params={"mask": "H"})(lambda x, u, h, *, mask: h)
    with pytest.raises(ValueError, match="gain has shape"):
        ts.cell(gates=1, params={"gain": "4H"})(lambda x, u, h, *, gain: h)


def test_extras_are_checked_by_name():
    given = as_keywords(leaky, random_arguments(leaky, 3, 2, 4, 5))
    for name in ("leak", "drive", "tag"):
        with pytest.raises(TypeError, match=f"{name} is missing"):
            leaky(**given | {name: None})
        with pytest.raises(ValueError, match=f"{name} has shape"):
            leaky(**given | {name: given[name][..., :4]})
    with pytest.raises(TypeError, match="no argument called 'leek'"):
        leaky(**given, leek=1)
    with pytest.raises(ValueError, match="save names 'c'"):
        leaky(**given, save=["c"])


def test_a_cell_that_ignores_its_state_or_passes_a_gate_on():
    given = random_arguments(ts.cells.elman, 30, 2, 4, 5)
    cell = ts.cell(gates=1)(lambda x, u, h: x[0])
    (y, _), pullback = cell.vjp(**as_keywords(cell, given))
    np.testing.assert_allclose(y, given["x"] @ given["w_ih"].T + given["b_ih"], atol=1e-12)
    gradients = pullback(y)
    np.testing.assert_allclose(gradients.x, y @ given["w_ih"], atol=1e-12)
    assert not gradients.w_hh.any() and not gradients.h0.any()


def test_options_make_variants_that_pickle():
    relu = ts.cells.elman.with_options(nonlinearity="relu")
    assert pickle.loads(pickle.dumps(relu)) is relu is not ts.cells.elman
    assert run(relu).y.min() == 0 > run(ts.cells.elman).y.min()


def test_a_cell_compiles_under_a_debugger():
    """A trace function makes frames keep copies of their locals, which must not pass for carried tiles."""

    def follow(frame, event, argument):
        return follow

    cell, before = ts.cell(gates=1)(lambda x, u, h: x[0] + u[0]), sys.gettrace()
    sys.settrace(follow)
    try:
        y = run(cell).y
    finally:
        sys.settrace(before)
    np.testing.assert_array_equal(y, run(cell).y)


def test_a_dropped_cell_is_let_go():
    cell = ts.cell(gates=1, params={"gain": "H"})(lambda x, u, h, *, gain: gain * x[0] + u[0])
    given = random_arguments(cell, 3, 2, 4, 5)
    result, pullback = cell.vjp(**as_keywords(cell, given))
    pullback(result.y)
    ts.Stack(cell, {f"{name}_l0": given[part] for part, name in NAMES.items()})(given["x"])
    body = weakref.ref(cell.body)
    del cell, pullback
    gc.collect()
    assert body() is None


def test_options_that_keep_changing_keep_a_bounded_number_of_variants():
    variants = [weakref.ref(ts.cells.lstm.with_options(forget_bias=i / 7)) for i in range(200)]
    gc.collect()
    assert 0 < sum(variant() is not None for variant in variants) < 50


@pytest.mark.parametrize(("name", "slopes"), [("elu", [0, 1, 1]), ("softplus", [0, 0.5, 1])])
def test_slopes_of_activations_at_zero_and_far_from_it(name, slopes):
    x, one = np.array([[[-100], [0], [100]]], np.float32), np.ones((1, 1), np.float32)
    result, pullback = ts.cells.elman.with_options(nonlinearity=name).vjp(x, one, one)
    np.testing.assert_allclose(pullback(np.ones_like(result.y), wrt="x").x.ravel(), slopes, atol=1e-7)

"""Cells whose form could mislead the schedules or the derived backward pass, against finite differences."""

import numpy as np
import pytest
from torch_loops import as_keywords, random_arguments

import tilestep as ts
from tilestep.ops.recurrent import Sizes


def assert_gradients_match_differences(cell, hidden, save=(), **options):
    arrays, rng = random_arguments(cell, 3, 14, 2, hidden), np.random.default_rng(1)
    result, pullback = cell.vjp(**as_keywords(cell, arrays), save=save, **options)
    seeds = [rng.standard_normal(value.shape) for value in (result.y, *(result.gates or ()))]
    gradients = pullback(seeds[0], gates=dict(zip(save, seeds[1:], strict=True)))

    def loss(changed):
        found = cell(**as_keywords(cell, arrays | changed), save=save, **options)
        return sum((value * seed).sum() for value, seed in zip((found.y, *(found.gates or ())), seeds, strict=True))

    for name in (*cell.params, *cell.step_inputs, *cell.sequence_inputs):
        step = 1e-7 * rng.standard_normal(arrays[name].shape)
        difference = (loss({name: arrays[name] + step}) - loss({name: arrays[name] - step})) / 2
        assert (gradients[name] * step).sum() == pytest.approx(difference, rel=1e-5), name


def test_a_body_that_uses_its_width_sees_all_of_it():
    cell = ts.cell(gates=1)(lambda x, u, h: x[0] / h.shape[1])
    given = random_arguments(cell, 2, 2, 3, 150)
    with ts.interpreted():
        y, _ = cell(**as_keywords(cell, given))
    np.testing.assert_allclose(y, (given["x"] @ given["w_ih"].T + given["b_ih"]) / 150, atol=1e-14)


def test_the_usual_cells_can_be_divided_among_units():
    for cell in (ts.cells.elman, ts.cells.gru, ts.cells.lstm, ts.cells.peephole_lstm, ts.cells.slstm):
        assert not cell.sized(Sizes(150, 150)).coupled


def test_products_of_parameters_with_each_other():
    @ts.cell(gates=1, params={"left": ("H", 2), "right": ("H", 2), "row": (1, "H"), "square": ("H", "H")})
    def low_rank(x, u, h, *, left, right, row, square):
        return ts.tanh(x[0] + u[0] + h @ (left @ right.T) + row @ square)

    with ts.interpreted():
        assert_gradients_match_differences(low_rank, 4)


@pytest.mark.parametrize("save", [(), ("head",)])
def test_a_parameter_that_only_a_saved_value_uses(save):
    @ts.cell(gates=1, params={"w": ("H", "H"), "v": ("H", "H")})
    def with_head(x, u, h, *, w, v):
        return ts.tanh(x[0] + u[0] + h @ w.T + h @ v), {"head": h @ w.T + v[0] * h}

    with ts.interpreted():
        assert_gradients_match_differences(with_head, 4, save)


@pytest.mark.parametrize("product", [False, True])
def test_a_masked_step_adds_no_nan_to_any_gradient(product):
    params = {"gain": "H"} | ({"w": ("H", "H")} if product else {})

    @ts.cell(gates=1, params=params, step_inputs={"gap": "H"}, sequence_inputs={"tag": "H"})
    def singular_at_zero(x, u, h, *, gain, gap, tag, w=None):
        drive = gain * tag * ts.log(gap * gap)
        return ts.tanh(x[0] + u[0] + (drive @ (w * gain) if product else drive))

    with ts.interpreted():
        assert_gradients_match_differences(singular_at_zero, 4, mask=np.random.default_rng(0).random((3, 14)) < 0.6)


@pytest.mark.parametrize("name", ["h0", "dy", "dh", "tape", "w_ih_reverse"])
def test_an_input_cannot_take_the_name_of_another_array(name):
    with pytest.raises(ValueError, match="the name is taken"):
        ts.cell(gates=1, step_inputs={name: "H"})(lambda x, u, h, **extras: h)


def test_a_custom_gradient_that_mixes_units_sees_all_of_them():
    centred = ts.custom_gradient(lambda g, y, x: (g - g.mean(-1, keepdims=True),))(lambda x: 2 * x)
    cell = ts.cell(gates=1, hidden_gates=0)(lambda x, u, h: centred(x[0]))
    given = as_keywords(cell, random_arguments(cell, 2, 3, 4, 150))
    with ts.interpreted():
        (y, _), pullback = cell.vjp(**given)
        np.testing.assert_allclose(pullback(y).b_ih, (y - y.mean(-1, keepdims=True)).sum((0, 1)), atol=1e-12)

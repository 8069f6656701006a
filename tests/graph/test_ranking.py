import numpy as np
import pytest
import torch
from graph_checks import check, normal, plan_for, planner_for

import tilestep.graph as g


def by_sorting(x, k, axis=-1, largest=True):
    _, order = torch.from_numpy(x.astype(np.float64)).sort(dim=axis, descending=largest, stable=True)
    positions = order.narrow(axis, 0, k).numpy()
    return np.take_along_axis(x, positions, axis), positions


@pytest.mark.parametrize(("k", "axis", "largest"), [(5, -1, True), (70, 1, False), (1, 0, True), (0, 1, True)])
def test_ties_infinities_and_nan(k, axis, largest):
    x = np.random.default_rng(0).choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, -2, -1, 3]), (2, 70))
    check(lambda x: g.top_k(x, k, axis, largest), [x], by_sorting(x, k, axis, largest))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float64])
def test_types(dtype):
    x = np.array([[-128, 127, 0, -128, 5, -128]]).astype(dtype)
    check(lambda x: g.top_k(x, 5), [x], by_sorting(x, 5))


def test_one_plan_sorts_rows_of_any_length():
    planner = planner_for(lambda x: g.top_k(x, x.shape[1]))
    for length in (300, 200, 5000, 2, 1, 0):
        x = normal(3, length)
        np.testing.assert_array_equal(plan_for(planner, x)(x), by_sorting(x, length))


def test_the_gradient_goes_to_those_chosen():
    x = normal(2, 70)
    expected = x >= np.sort(x)[:, -5:-4]
    check(lambda x: g.vjp(lambda x: [g.top_k(x, 5)[0]], x)[1]([g.full((2, 5), 1, x.dtype)]), [x], expected * 1.0)


def test_too_many_are_refused():
    with pytest.raises(ValueError, match="k is 4, but the axis has 3"):
        g.top_k(g.asarray(normal(3)), 4)

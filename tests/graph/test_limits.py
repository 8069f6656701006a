"""Graphs at the edges: empty, broadcast, very long or very large."""

import tracemalloc

import numpy as np
import pytest
import torch
from graph_checks import assert_close, check, normal, plan_for, planner_for

import tilestep.graph as g
from tilestep.runtime.program import Layout


def program_for(function, x):
    return g.build(lambda arrays: {"y": function(arrays["x"])}, {"x": Layout.of(x)})


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: g.tanh(x) + 1, (0, 128, 1)),
        (lambda x: g.take(x, [5, 0, 1], 1), (0, 3, 1)),
        (lambda x: g.softmax(x, 1), (0, 128, 1)),
        (lambda x: g.dft(x, 1), (0, 128, 2)),
        (lambda x: g.pad(x, [(0, 0), (130, 0), (0, 0)], "reflect"), (0, 258, 1)),
        (lambda x: g.einsum("bii->bi", x[:, :3] + x[:, None, :3, 0]), (0, 3)),
    ],
)
def test_an_empty_batch_launches_nothing(function, shape):
    check(function, [normal(0, 128, 1)], np.zeros(shape), launches=0)


def test_a_padding_cannot_cut_more_than_there_is():
    with pytest.raises(ValueError, match="cut more than an axis of size 2"):
        g.pad(g.asarray(normal(2)), [(3, -4)])


def test_a_number_that_its_neighbours_type_cannot_hold():
    x = np.array([0, 50, 255], np.uint8)
    check(lambda x: [x < 300, x > -1], [x], [x < 300, x > -1])


def test_products_and_sums_of_bools():
    a, b = normal(9, 5) > 0, normal(5, 20) > 1
    check(lambda a, b: [g.matmul(a, b.T), g.cumsum(a, 1)], [a, b.T.copy()], [a @ b, a.cumsum(1) > 0])


def test_a_convolution_of_a_broadcast_batch():
    x, w = normal(14, 14, 32).transpose(2, 0, 1), normal(32, 32, 3, 3)
    expected = torch.conv2d(torch.tensor(x).expand(2, -1, -1, -1), torch.tensor(w)).numpy()
    check(lambda x: g.conv(g.broadcast_to(x, (2, *x.shape)), g.asarray(w)), [x], expected, interpret=False)


def test_three_taps_at_changing_lengths():
    w = normal(64, 64, 3) / 14
    planner = planner_for(lambda x: g.conv(x, g.asarray(w), dilations=[2]), symbolic=lambda _: {"x0": 2})
    for length in (204, 16, 8, 7):  # many patches, three, one, and none
        x = normal(1, length, 64).transpose(0, 2, 1)
        plan = plan_for(planner, x)
        assert_close(plan(x), torch.conv1d(torch.tensor(x), torch.tensor(w), dilation=2).numpy())
        assert length < 204 or [launch.function.name for launch in plan.program.launches] == ["winograd"]


def test_a_length_that_happens_to_equal_another_size_needs_no_new_build():
    bias, builds = normal(16), []

    def function(x):
        builds.append(x.shape)
        return x + bias

    planner = planner_for(function, symbolic=lambda _: {"x0": 0})
    for length in (20, 16):
        x = normal(length, 16)
        assert_close(plan_for(planner, x)(x), x + bias)
    assert len(builds) == 1


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_precision_with_operands_that_are_broadcast_along_the_depth(precision):
    x, w = np.abs(normal(3, 64, 1)), np.abs(normal(64, 1, 40))

    def function(x):
        return g.einsum("mkt,ktn->mn", g.broadcast_to(x - 1, (3, 64, 4)), g.broadcast_to(w, (64, 4, 40)))

    assert_close(plan_for(planner_for(function, precision), x)(x), 4 * (x[..., 0] - 1) @ w[:, 0], 2e-2)


@pytest.mark.parametrize(("name", "axis"), [("sum", 0), ("sum", 1), ("cumsum", 0), ("cumsum", 1)])
def test_long_sums_are_as_accurate_as_pytorchs(name, axis):
    x = np.moveaxis(normal(200_000, 16) + 1, 0, axis).copy()
    (ours,) = plan_for(planner_for(lambda x: x.sum(axis) if name == "sum" else g.cumsum(x, axis)), x)(x)
    exact, theirs = getattr(np, name)(x.astype(float), axis), getattr(torch, name)(torch.from_numpy(x), axis).numpy()
    assert abs(ours - exact).max() <= 4 * abs(theirs - exact).max()


def test_concatenations_nest_to_any_depth():
    def grown(xp, x):
        y = x
        for _ in range(600):
            y = xp.concatenate([y.reshape(-1), x[0]]).reshape(-1, 2)
        return y

    x = normal(2, 2)
    np.testing.assert_array_equal(plan_for(planner_for(lambda x: grown(g, x)), x)(x)[0], grown(np, x))


def test_planning_copies_a_weight_once():
    w = normal(1000, 1000)
    program_for(lambda x: g.matmul(x, w), normal(8, 1000))  # so that its kernels are traced
    tracemalloc.start()
    program_for(lambda x: g.matmul(x, w), normal(8, 1000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * w.nbytes


def test_more_than_2_to_the_31_elements():
    x = np.zeros((2**21 + 8, 1024), np.uint8)  # its pages take no memory until they are written
    x[-1, -3] = 7
    picks = np.array([x.size - 3, 5])
    planner = planner_for(lambda x, picks: [g.take(x.reshape(-1), picks, 0), x[:: -(2**18), -3] + 1])
    assert_close(plan_for(planner, x, picks)(x, picks), [[7, 0], x[:: -(2**18), -3] + 1])

"""The graph's functions against NumPy's and PyTorch's, and the number of kernels that each becomes."""

import functools
import itertools

import numpy as np
import pytest
import torch
from graph_checks import check, normal, plan_for, planner_for
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import tilestep as ts
import tilestep.graph as g
from tilestep.recurrent import Recurrence
from tilestep.runtime.program import Layout


def in_torch(function, *arrays, **options):
    return function(*[torch.from_numpy(x).double() for x in arrays], **options).numpy()


def test_elementwise_work_is_one_kernel_whatever_views_lie_between():
    x, y = normal(33, 70), normal(70, 33)
    check(
        lambda x, y: (g.tanh(x * 3) + y.T)[1:, ::-1] * x[0], [x, y], (np.tanh(x * 3) + y.T)[1:, ::-1] * x[0], launches=1
    )


def test_a_cell_after_its_product_is_one_kernel():
    def cell(total, c, xp):
        i, f, n, o = (total[:, k * 40 : k * 40 + 40] for k in range(4))
        return xp.tanh(o) * xp.tanh(xp.tanh(f) * c + i * n)

    x, w, c = normal(3, 50), normal(50, 160) / 7, normal(3, 40)
    check(lambda x, c: cell(g.matmul(x, w) + 1, c, g), [x, c], cell(x @ w + 1, c, np), launches=2)


@pytest.mark.parametrize("shape, axis", [((5, 77), -1), ((2, 300, 24), 1), ((1, 33, 16), (1, 2)), ((3, 40000), 1)])
def test_a_normalisation_is_one_kernel(shape, axis):
    x = normal(*shape) + 3
    wide = x.astype(float)
    powers = np.exp(wide - wide.max(axis, keepdims=True))
    centred = wide - wide.mean(axis, keepdims=True)
    check(lambda x: g.softmax(x, axis), [x], powers / powers.sum(axis, keepdims=True), launches=1)
    expected = centred / np.sqrt(wide.var(axis, keepdims=True) + 1e-5) * 2
    check(lambda x: g.standardised(x, axis, 1e-5) * 2, [x], expected, launches=1)


def test_reductions():
    x = normal(6, 37, 20)

    def reductions(x):
        return [
            x.sum(),
            x.max(1),
            x.min((0, 2), keepdims=True),
            (x * x).mean(-1).max(0),
            x[:, :3].prod(1),
            x[:, :0].sum(1),
        ]

    check(reductions, [x], reductions(x.astype(float)))


def test_argmax_takes_the_first_and_counts_nan_as_greatest():
    x = np.round(normal(7, 45))
    x[2, 30] = np.nan
    check(lambda x: [g.argmax(x, 1), g.argmin(x, 0, keepdims=True)], [x], [x.argmax(1), x.argmin(0, keepdims=True)])


@pytest.mark.parametrize(
    "equation, first, second",
    [
        ("mk,kn->mn", (1, 257), (257, 300)),
        ("mk,nk->mn", (211, 70), (90, 70)),
        ("mk,nk->mn", (3, 70), (90, 70)),
        ("bhqd,bhkd->bhqk", (2, 3, 17, 20), (2, 3, 19, 20)),
        ("...k,kn", (2, 5, 3500), (3500, 7)),
        ("mk,k->m", (50, 33), (33,)),
        ("bk,bk->b", (5, 33), (5, 33)),
        ("iij,jk->ki", (4, 4, 6), (6, 18)),
        ("i,j->ij", (5,), (19,)),
    ],
)
def test_einsum(equation, first, second):
    a, b = normal(*first), normal(*second, seed=1)
    expected = np.einsum(equation, a.astype(float), b.astype(float))
    check(lambda a, b: g.einsum(equation, a, b), [a, b], expected)
    check(lambda a: g.einsum(equation, a, g.asarray(b)), [a], expected, folds=False)


@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-3), (np.float64, 1e-12), (np.int8, 0), (np.int64, 0)])
def test_products_of_other_types(dtype, tolerance):
    a, b = (normal(9, 37) * 20).astype(dtype), (normal(37, 21) * 20).astype(dtype)
    wide = float if tolerance else np.int64
    check(lambda a: g.matmul(a, b), [a], a.astype(wide) @ b.astype(wide), tolerance=tolerance)


@pytest.mark.parametrize(
    "x, w, options",
    [
        ((2, 5, 50), (24, 5, 3), dict(stride=2, padding=2, dilation=2)),
        ((1, 16, 3, 33), (16, 1, 3, 3), dict(padding=(0, 1), groups=16)),
        ((1, 16, 1, 65), (16, 8, 1, 5), dict(stride=(1, 2), padding=(0, 2), groups=2)),
        ((40, 20, 4), (32, 20, 3), dict(padding=1)),
        ((1, 64, 1), (48, 64, 3), dict(padding=1)),
        ((2, 3, 20, 21), (18, 3, 3, 3), dict(padding=1)),
    ],
)
def test_convolutions(x, w, options):
    x, w, rank = normal(*x), normal(*w), len(x) - 2
    strides, dilations, pads = (
        np.broadcast_to(options.get(k, d), rank).tolist() for k, d in (("stride", 1), ("dilation", 1), ("padding", 0))
    )
    arguments = strides, dilations, [(p, p) for p in pads], options.get("groups", 1)
    y = in_torch(getattr(functional, f"conv{rank}d"), x, w, **options)
    check(lambda x: g.maximum(g.conv(x, g.asarray(w), *arguments), 0), [x], np.maximum(y, 0))
    y = y.astype(np.float32)
    back = in_torch(getattr(functional, f"conv_transpose{rank}d"), y, w, **options)
    check(lambda y: g.conv_transpose(y, g.asarray(w), *arguments), [y], back)


@pytest.mark.parametrize(
    "x, outputs, dilation", [((2, 24, 13, 14), 83, (1, 1)), ((1, 32, 23, 9), 32, (2, 1)), ((1, 70, 135), 70, (1,))]
)
def test_filters_of_three_taps_take_fewer_products_and_are_as_accurate(x, outputs, dilation):
    rank = len(x) - 2
    x, w, shift = (
        np.moveaxis(normal(x[0], *x[2:], x[1]), -1, 1),
        normal(outputs, x[1], *[3] * rank),
        normal(outputs, *[1] * rank),
    )
    convolve = functools.partial(getattr(functional, f"conv{rank}d"), dilation=dilation, padding=dilation)
    exact = in_torch(convolve, x, w)
    plan = check(
        lambda x: g.conv(x, g.asarray(w), None, dilation, [(n, n) for n in dilation]) + shift, [x], exact + shift
    )
    assert "winograd" in [launch.function.name for launch in plan.program.launches]
    theirs = convolve(torch.from_numpy(x), torch.from_numpy(w)).numpy()
    assert abs(plan(x)[0] - shift - exact).max() <= 4 * abs(theirs - exact).max()
    x[(0, 1, *[2] * rank)], x[(0, 2, *[-2] * rank)] = np.inf, -np.inf
    np.testing.assert_allclose(np.tanh(plan(x)[0] - shift), np.tanh(in_torch(convolve, x, w)), atol=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_convolution_reads_its_windows_in_place(stride):
    x, w = normal(1, 19, 21, 40).transpose(0, 3, 1, 2), normal(40, 1, 3, 3)
    expected = in_torch(functional.conv2d, x, w, stride=stride, groups=40)
    check(lambda x: g.conv(x, g.asarray(w), [stride] * 2, groups=40), [x], expected, launches=1, interpret=False)


def test_convolution_with_filters_given_at_run_time():
    x, w = normal(2, 6, 30), normal(20, 6, 5)
    check(lambda x, w: g.conv(x, w, pads=[(2, 2)]), [x, w], in_torch(functional.conv1d, x, w, padding=2))


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_pooling_an_axis_at_a_time(random):
    rank = random.randint(1, 3)
    sizes, strides, dilations = ([random.randint(1, 3) for _ in range(rank)] for _ in range(3))
    x, pads = normal(2, *[random.randint(7, 12) for _ in sizes]), [random.choices(range(4), k=2) for _ in sizes]
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), *pads]), spans, range(1, rank + 1))
    expected = every[:, *[slice(None, None, step) for step in strides + dilations]].max(tuple(range(-rank, 0)))
    found = g.pool(g.asarray(x), g.Array.max, sizes, strides, dilations, pads, 0)
    np.testing.assert_array_equal(found.constant, expected)


def test_pooling():
    x = normal(2, 20, 9, 31)
    expected = in_torch(functional.max_pool2d, x, kernel_size=3, stride=2, padding=1)
    check(lambda x: g.pool(x, g.Array.max, (3, 3), (2, 2), (1, 1), [(1, 1)] * 2, -np.inf), [x], expected)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding(mode):
    x, widths = normal(3, 20), [(7, 1), (0, 5)]
    check(lambda x: g.pad(x, widths, mode), [x], np.pad(x, widths, mode))


@pytest.mark.parametrize("n", [12, 320, 67])
def test_fourier_transform(n):
    x = normal(3, n, 2)
    z = x[..., 0] + 1j * x[..., 1].astype(float)
    parts = [np.stack([y.real, y.imag], -1) for y in (np.fft.ifft(z), np.fft.rfft(z.real))]
    check(lambda x: [g.dft(x, 1, inverse=True), g.dft(x[..., :1], 1, bins=n // 2 + 1)], [x], parts)


def test_gathers_and_scatters():
    x, rows, picks = normal(9, 40), np.array([3, -1, 3, 0]), np.random.default_rng(0).integers(-40, 40, (9, 21))
    added = x.copy()
    np.add.at(added, rows, x[:4])

    def function(x, rows, picks):
        along = g.gather(x, g.indices_along(picks, 1))
        return [
            g.take(x, rows, 0) * 2,
            g.take(x, rows, 1),
            along,
            g.scatter(x, [rows], x[:4], "add"),
            g.cumsum(x, 0),
            g.cumsum(x, 1),
        ]

    check(
        function,
        [x, rows, picks],
        [x[rows] * 2, x[:, rows], np.take_along_axis(x, picks, 1), added, x.cumsum(0), x.cumsum(1)],
    )


@pytest.mark.parametrize(
    "function", [lambda x, i: g.take(x, i, 0), lambda x, i: g.take(x, i, 1), lambda x, i: g.scatter(x, [i], x[:2])]
)
def test_an_index_out_of_range_is_an_error(function):
    x = normal(9, 9)
    plan = plan_for(planner_for(function), x, np.array([0, 1]))
    for wrong in (9, -10, 1 << 62):
        with pytest.raises(IndexError, match="out of range"):
            plan(x, np.array([0, wrong]))
        with pytest.raises(IndexError, match="out of range"):
            function(g.asarray(x), np.array([0, wrong]))


def test_a_cache_is_copied_once_and_new_rows_are_written_in_place():
    cache, x = normal(2, 8, 6, 33), normal(8, 1, 33)

    def step(cache, x):
        window = g.concatenate([cache[0, :, 2:], g.tanh(x)], 1)
        return g.scatter(cache, [0, np.arange(8)[:, None], np.arange(2, 6)], window[:, 1:])

    expected = cache.copy()
    expected[0, :, 2:] = np.concatenate([cache[0, :, 3:], np.tanh(x)], 1)
    assert check(step, [cache, x], expected, launches=4).workspace_bytes == 0


def test_only_the_side_of_a_branch_that_is_taken_runs():
    x = normal(4, 20)

    def function(x, i):
        return g.cond(i < 4, lambda: [g.take(x, i, 0) + 1], lambda: [x.sum(0)])

    check(function, [x, np.array(2)], x[2] + 1)
    check(function, [x, np.array(7)], x.sum(0))


def test_a_loop_swaps_its_carry_stacks_and_ends_early():
    x, w = normal(10, 20), normal(20, 20) / 5

    def function(x, last):
        def body(i, carry):
            h = g.tanh(g.matmul(carry[1], w) + g.take(x * 2, i, 0))
            return i < last, [h, carry[0]], [h]

        carry, stacks, passes = g.loop(body, [x[0], x[1]], 10)
        return [*carry, *stacks, passes]

    a, b, ys = x[0], x[1], np.zeros_like(x)
    for i in range(7):
        a, b = np.tanh(b @ w + x[i] * 2), a
        ys[i] = a
    check(function, [x, np.array(6)], [a, b, ys, 7], folds=False)


def test_sizes_that_change_share_a_build():
    w, builds = normal(24, 5, 3), []

    def function(x):
        builds.append(x.shape)
        y = g.conv(x, g.asarray(w), pads=[(1, 1)])
        return g.standardised(y, 2, 1e-5).reshape(x.shape[0], -1) + g.arange(24 * x.shape[2]).astype(np.float32) * 1e-3

    planner = planner_for(function, symbolic=lambda _: {"x0": (0, 2)})
    for batch, length in [(3, 100), (2, 170), (4, 61), (5, 1000)]:
        x = normal(batch, 5, length)
        expected = in_torch(lambda x, w: functional.instance_norm(functional.conv1d(x, w, padding=1)), x, w)
        (y,) = plan_for(planner, x)(x)
        np.testing.assert_allclose(y, expected.reshape(batch, -1) + np.arange(24 * length) * 1e-3, atol=2e-5)
    assert len(builds) == 1


def test_only_the_part_of_a_result_that_is_read_is_computed():
    x, w = normal(30, 20), normal(20, 100)
    y = x @ w
    plan = check(lambda x: (z := g.matmul(x, w))[5:, :40] * z[5:, 30:70], [x], y[5:, :40] * y[5:, 30:70])
    assert plan.program.launches[0].args[0].shape == (25, 70)


@pytest.mark.parametrize("precision, error", [("int16", 5e-4), ("int8", 3e-2)])
def test_precision_applies_to_products_and_convolutions(precision, error):
    x, w, dense = normal(2, 27, 50) * np.geomspace(1e-3, 1, 50, dtype=np.float32), normal(40, 27, 3), normal(1000, 64)
    x[0, 0, 7] = np.nan

    def function(x):
        return [g.conv(x, g.asarray(w), pads=[(1, 1)]), g.matmul(x[1, :20].reshape(1, -1), dense)]

    results = plan_for(planner_for(function, precision), x)(x)
    exact = in_torch(functional.conv1d, x, w, padding=1), x[1, :20].reshape(1, -1).astype(float) @ dense
    for result, expected in zip(results, exact, strict=True):
        assert (np.isnan(result) == np.isnan(expected)).all()
        assert 1e-6 < np.nanmax(abs(result - expected) / abs(expected).max(1, keepdims=True)) < error


@pytest.mark.parametrize("steps", [1, 9])
def test_a_recurrent_layer(steps):
    torch.manual_seed(0)
    model = torch.nn.LSTM(20, 24, bidirectional=True).requires_grad_(False)
    weights = [
        dict(zip(["w_ih", "w_hh", "b_ih", "b_hh"], [p.numpy() for p in own], strict=True)) for own in model.all_weights
    ]
    x, h = normal(20, 3, steps), normal(2, 3, 24)
    y, finals = model(torch.from_numpy(x.T.copy()), (torch.from_numpy(h), torch.zeros(2, 3, 24)))
    check(
        lambda x, h: g.recurrence(ts.cells.lstm, x.T, weights, [h, None]), [x, h], [y.reshape(steps, 3, 2, 24), *finals]
    )


@pytest.mark.parametrize("cell, widths", [(ts.cells.min_gru, (4, 6, 5)), (ts.cells.elman, (4, 6, 6))])
def test_layers_are_joined_only_at_one_width_and_each_has_its_dropout_mask(cell, widths):
    def layers(x, keep):
        for inputs, hidden in itertools.pairwise(widths):
            given = {"x": x, "weight_ih_l0": weights[: cell.gates * hidden, :inputs]}
            given |= {"weight_hh_l0": weights[-hidden:], "keep": keep} if cell.hidden_gates else {}
            x, _ = g.recurrent(Recurrence(cell, "stack"), given)
        return {"y": x}

    weights, arrays = normal(12, 6) / 2, {"x": normal(5, 2, 4), "keep": normal(1, 2, 6)}
    with ts.interpreted():
        layouts = {name: Layout.of(array) for name, array in arrays.items()}
        (y,) = ts.Plan(g.build(lambda given: layers(**given), layouts, threads=2))(*arrays.values())
    np.testing.assert_allclose(y, layers(**arrays)["y"].constant, atol=1e-5)

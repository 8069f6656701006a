"""`scan` and gradients on the graph's arrays, against PyTorch's loop and autograd."""

from functools import partial

import numpy as np
import pytest
import torch
from graph_checks import assert_close, check, normal, plan_for, planner_for

import tilestep as ts
import tilestep.graph as g
from tilestep.graph.scan import segments
from tilestep.graph.scan.operator import Scan
from tilestep.runtime.program import Layout

F = torch.nn.functional


def looped(step, carry, xs, reverse=False):
    ys, order = [], -1 if reverse else 1
    for x in list(zip(*xs, strict=True))[::order]:
        carry, y = step(carry, x)
        ys.append(y)
    return [*carry, *map(torch.stack, zip(*ys[::order], strict=True))]


def scanned(step, carry, xs, reverse=False):
    carry, ys = g.scan(step, carry, xs, reverse=reverse)
    return [*carry, *ys]


def with_gradients(function, reference, arrays):
    """A function that gives results and gradients, its arguments, and what it should give."""
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    results = reference(*tensors)
    seeds = [normal(*y.shape, seed=9) for y in results]
    expected = [*results, *torch.autograd.grad(results, tensors, [torch.tensor(seed).double() for seed in seeds])]

    def both(*given):
        results, pull = g.vjp(function, *given[: len(arrays)])
        return [*results, *pull(given[len(arrays) :])]

    return both, [*arrays, *seeds], [y.detach().numpy() for y in expected]


def steps_of(function, arrays):
    graph = g.trace(
        lambda given: dict(enumerate(function(*given.values()))), {i: Layout.of(x) for i, x in enumerate(arrays)}
    )
    return [node.operator.body for node in graph.block.nodes if isinstance(node.operator, Scan)]


def elman(lib, run):
    join = g.concatenate if lib is g else torch.cat
    product = g.matmul if lib is g else torch.matmul

    def model(x, h, w, b, head):
        def step(carry, xs):
            h = lib.tanh(product(join([xs[0], carry[0]], 1), w.T) + b)
            return [h], [product(h, head)]

        return run(step, [h], [x])

    return model


def delta_rule(lib, run):
    def model(q, k, v, state, decay):
        def step(carry, xs):
            (state,), (q, k, v) = carry, xs
            error = v - lib.einsum("hk,hkv->hv", k, state)
            state = state * lib.sigmoid(decay)[:, None, None] + k[:, :, None] * error[:, None]
            return [state], [lib.einsum("hk,hkv->hv", q, state)]

        return run(step, [state], [q, k, v])

    return model


ELMAN = [normal(5, 3, 4), normal(3, 6), normal(6, 10) / 3, normal(6), normal(6, 2)]


def test_a_scan_and_its_gradient_match_the_loop():
    check(*with_gradients(elman(g, scanned), elman(torch, looped), ELMAN))


def test_only_the_hidden_product_stays_in_either_loop():
    both, arrays, _ = with_gradients(elman(g, scanned), elman(torch, looped), ELMAN)
    work = [sum(n.operator.multiply_adds(*n.inputs) for n in body.block.nodes) for body in steps_of(both, arrays)]
    assert work == [3 * 6 * 6] * 2


@pytest.mark.parametrize(("steps", "reverse"), [(3, False), (37, False), (37, True)])
def test_a_large_carry_is_recomputed(steps, reverse):
    arrays = [*[normal(steps, 2, 24, seed=seed) / 5 for seed in range(3)], normal(2, 24, 24), normal(2)]
    models = delta_rule(g, partial(scanned, reverse=reverse)), delta_rule(torch, partial(looped, reverse=reverse))
    both, arrays, expected = with_gradients(*models, arrays)
    check(both, arrays, expected, folds=False, interpret=False)
    assert all(any(isinstance(n.operator, Scan) for n in body.block.nodes) for body in steps_of(both, arrays))


@pytest.mark.parametrize(("rows", "reverse"), [(12, False), (12, True), (6, False)])
def test_a_long_scan_goes_in_segments(rows, reverse, monkeypatch):
    """Of 4 steps of 3 rows, with a remainder or none; or of one step."""
    for name, limit in {"_FEWEST_ROWS": rows, "_SEGMENT_BYTES": 0, "_BYTES_IN_CACHE": 0}.items():
        monkeypatch.setattr(segments, name, limit)
    models = elman(g, partial(scanned, reverse=reverse)), elman(torch, partial(looped, reverse=reverse))
    planner, workspaces = None, set()
    for steps in (13, 41) if reverse else (20, 40):
        both, arrays, expected = with_gradients(*models, [normal(steps, 3, 4), *ELMAN[1:]])
        planner = planner or planner_for(both)
        assert_close(plan_for(planner, *arrays)(*arrays), expected)
        forward = plan_for(planner_for(models[0]), *arrays[:5])
        workspaces.add(forward.workspace_bytes)
    assert len(workspaces) == 1
    with ts.interpreted():
        both, arrays, expected = with_gradients(*models, [normal(13, 3, 4), *ELMAN[1:]])
        assert_close(plan_for(planner_for(both), *arrays)(*arrays), expected)


@pytest.mark.parametrize("batch", [3, 24])
def test_lengths_that_change_settle_on_one_plan(batch, monkeypatch):
    """The first may suit only multiples of its segment. The second has a remainder, or goes a step at a time."""
    for name, limit in {"_FEWEST_ROWS": 4 * batch, "_SEGMENT_BYTES": 0, "_BYTES_IN_CACHE": 0}.items():
        monkeypatch.setattr(segments, name, limit)
    built = []

    def model(*arrays):
        built.append(arrays)
        return elman(g, scanned)(*arrays)

    planner = planner_for(model)
    for steps in (20, 25, 21, 33, 45, 49):
        arrays = [normal(steps, batch, 4), normal(batch, 6), *ELMAN[2:]]
        expected = elman(torch, looped)(*map(torch.tensor, arrays))
        assert_close(plan_for(planner, *arrays)(*arrays), [y.numpy() for y in expected])
    assert len(built) == 2


def test_prefetching_a_step_leaves_the_batch_free(threads):
    threads(1)
    built = []

    def model(x, h, w):
        built.append(x)
        return scanned(
            lambda carry, xs: ([g.tanh(g.matmul(carry[0], w)).sum(1, keepdims=True) * xs[0]], carry), [h], [x]
        )

    planner = planner_for(model)
    for batch in range(9, 15):
        plan_for(planner, normal(5, batch, 40), normal(batch, 40), normal(40, 40))
    assert len(built) == 2


def test_a_row_with_a_large_state_skips_its_padding():
    live = np.arange(3)[:, None] < np.array([3, 1])

    def model(lib, run, flags):
        def step(carry, xs):
            (old,), (x, live) = carry, xs
            new = lib.tanh(lib.where(live[:, None, None], old + x[:, None] * x[:, :, None], 0))
            return [lib.where(live[:, None, None], new, old)], [lib.where(live[:, None], new.sum(1), 0)]

        return lambda x, state: run(step, [state], [x, flags])

    models = model(g, scanned, live), model(torch, looped, torch.tensor(live))
    check(*with_gradients(*models, [normal(3, 2, 46), normal(2, 46, 46)]))


@pytest.mark.parametrize("batch", [1, 17])
def test_weights_that_overflow_a_cache(batch):
    """They are walked backwards at odd steps, by threads that share one sequence or that have their own."""
    arrays = [normal(5, batch, 4), normal(batch, 530), normal(530, 534) / 30, normal(530), normal(530, 2) / 30]
    expected = elman(torch, looped)(*[torch.tensor(x).double() for x in arrays])
    check(elman(g, scanned), arrays, [y.numpy() for y in expected], folds=False, interpret=False)


def test_lengths_and_batches_become_symbols():
    planner = None
    for steps, batch in [(5, 3), (7, 2), (9, 4), (1, 1)]:
        arrays = [normal(steps, batch, 4), normal(batch, 6), *ELMAN[2:]]
        both, arrays, expected = with_gradients(elman(g, scanned), elman(torch, looped), arrays)
        planner = planner or planner_for(both)
        assert_close(plan_for(planner, *arrays)(*arrays), expected)


def test_reverse_and_an_early_end():
    def sums(x):
        back = g.scan(lambda c, x: ([c[0] + x[0]], [c[0] + x[0]]), [g.zeros(())], [x], reverse=True)
        early = g.scan(lambda c, _: ([c[0] + x[1]], c), [g.zeros(())], length=100, until=lambda c: c[0] > 2.5)
        return [*back.ys, *early.carry, early.ys[0][:3], early.ys[1]]

    check(sums, [np.arange(4, dtype=np.float32)], [[6.0, 6, 5, 3], 3.0, [0.0, 1, 2], 3])


def test_a_step_may_not_change_the_carry_s_shape():
    with pytest.raises(ValueError, match="must keep the carry's types and shapes"):
        g.scan(lambda carry, _: ([carry[0][1:]], []), [g.zeros(3)], length=2)


FUNCTIONS = {
    "slices": (lambda x: [x[1:, ::2], x[:2].T, x[0] * x[3]],) * 2,
    "reversed": (lambda x: [x[::-1, 4:0:-2]], lambda x: [x.flip(0)[:, [4, 2]]]),
    "reshaped": (lambda x: [x.T.reshape(2, 12)[:, 3:], x.reshape(4, 2, 3)[:, 1]],) * 2,
    "extremes": (lambda x: [x.max(1), x.min()], lambda x: [x.amax(1), x.amin()]),
    "product": (lambda x: [(x * (x > -1)).prod(0)],) * 2,
    "softmax": (lambda x: [g.softmax(x), g.log_softmax(x, 0)], lambda x: [x.softmax(-1), x.log_softmax(0)]),
    "cumsum": (lambda x: [g.cumsum(x, 1)], lambda x: [x.cumsum(1)]),
    "gather": (lambda x: [g.take(x, [3, 0, 3, 1], 1)], lambda x: [x[:, [3, 0, 3, 1]]]),
    "stopped": (lambda x: [x * g.stop_gradient(x)], lambda x: [x * x.detach()]),
    "custom": (
        lambda x: g.custom_gradient([g.floor(x)], [x], lambda dy: [dy * x]),
        lambda x: [x.floor() + x * x / 2 - (x * x / 2).detach()],
    ),
    "pooling": (lambda x: [g.windows(x, [3], [2], [1], [(0, 0)]).max(-1)], lambda x: [F.max_pool1d(x, 3, 2)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_autograd(name):
    both, arrays, expected = with_gradients(*FUNCTIONS[name], [normal(4, 6)])
    assert_close([y.constant for y in both(*map(g.asarray, arrays))], expected)


@pytest.mark.parametrize(("stride", "dilation", "groups"), [(1, 1, 1), (1, 2, 2), (2, 1, 4)])
def test_gradients_of_convolutions(stride, dilation, groups):
    both, arrays, expected = with_gradients(
        lambda x, w: [g.conv(x, w, [stride] * 2, [dilation] * 2, [(1, 1)] * 2, groups)],
        lambda x, w: [F.conv2d(x, w, None, stride, 1, dilation, groups)],
        [normal(2, 4, 9, 10), normal(8, 4 // groups, 3, 2)],
    )
    assert_close([y.constant for y in both(*map(g.asarray, arrays))], expected)

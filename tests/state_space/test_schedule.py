"""Scans as one kernel, against the step evaluated in NumPy. The interpreter also looks for races between blocks."""

import numpy as np
import pytest
from graph_checks import assert_close, normal

import tilestep as ts
import tilestep.graph as g
from tilestep.graph.scan.schedule import cutting, fused
from tilestep.ops.dense import loops
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that states which the interpreter gets through quickly are divided as large ones are."""
    monkeypatch.setattr(fused, "_WORK_WORTH_SHARING", 0)
    monkeypatch.setattr(cutting, "_STATE_BYTES", 512)


def planner_for(function, threads):
    def named(given):
        return {f"y{place}": y for place, y in enumerate(function(*given.values()))}

    return Planner(lambda inputs: g.build(named, inputs, threads=threads, target=ts.Target.named("sse2")))


def run(planner, function, arrays):
    plan = planner.plan({f"x{place}": Layout.of(x) for place, x in enumerate(arrays)})
    assert_close(plan(*arrays), [y.constant for y in function(*map(g.asarray, arrays))])
    return plan.program.notes


def check(function, arrays, threads=2, compiled=True):
    with ts.interpreted():
        notes = run(planner_for(function, threads), function, arrays)
    if compiled:
        run(planner_for(function, threads), function, arrays)
    return notes


def scanning(step, carried, scanned):
    def function(*arrays):
        fixed = arrays[carried + scanned :]
        carry, ys = g.scan(lambda c, x: step(*c, *x, *fixed), arrays[:carried], arrays[carried : carried + scanned])
        return [*carry, *ys]

    return function


def with_gradients(function):
    def both(*arrays):
        results, pull = g.vjp(function, *arrays)
        return [*results, *[x for x in pull([g.cos(y) for y in results]) if x is not None]]

    return both


def hidden(h, x, w):
    h = g.tanh(g.standardised(g.matmul(h, w.T), [1], 1e-5) + x)
    return [h], [h]


def heads_in_a_flat_state(h, x, w):
    gates = g.einsum("bhk,hgk->bhg", h.reshape(-1, 3, 4), w)
    return [(g.sigmoid(gates[..., :4]) * g.tanh(gates[..., 4:])).reshape(-1, 12) + x], [h]


def delay_line(a, b, count, x):
    return [x - 0.5 * b, a, count + 1], [b * count]


def summed_along_channels(h, total, x):
    h = g.tanh(h + x)
    return [h, total + h.sum(1)], [(h * x).sum(), h.sum(1) * 2 - x[:, 0].sum()]


def only_summed(h, total, x):
    h = g.tanh(h + x)
    return [h, total + h.sum()], [(h * x).sum()]


def transposing(state, x):
    return [g.tanh(state.transpose(0, 2, 1) + x[:, None])], [state.max(1)]


def outer_product(h, x):
    return [h + g.tanh(h[:, None] * h[None] + x).mean(0)], []


def shifted(h, x):
    return [g.concatenate([x[:, None], h[:, :-1]], 1) * 0.9], [h[:, -1]]


def looked_up(h, x, table):
    h = g.take(table, g.argmax(h, 1), 0) + x
    return [h], [h]


def state_across_lanes(h, x, a, b):
    h = g.exp(-abs(x[:, None] * a)) * h + x[:, None] * b
    return [h], [(h * b).sum(1)]


STEPS = {
    "hidden": (hidden, [(6, 8)], [(6, 8)], [(8, 8)], "2 blocks of 3"),
    "hidden, with a remainder": (hidden, [(7, 8)], [(7, 8)], [(8, 8)], "2 blocks of 4"),
    "heads": (heads_in_a_flat_state, [(1, 12)], [(1, 12)], [(3, 8, 4)], "2 blocks of 2"),
    "delay line": (delay_line, [(64,), (64,), ()], [(64,)], [], "2 blocks of 32"),
    "sums": (summed_along_channels, [(2, 64), (2,)], [(2, 64)], [], "2 blocks of 1"),
    "only sums": (only_summed, [(3, 67), ()], [(3, 67)], [], "blocks of"),
    "transposing": (transposing, [(2, 5, 5)], [(2, 5)], [], "2 blocks of 1"),
    "outer product": (outer_product, [(8,)], [(8,)], [], "on up to 1 thread"),
    "shifted": (shifted, [(12, 3)], [(12,)], [], "2 blocks of"),
    "looked up": (looked_up, [(4, 5)], [(4, 5)], [(5, 5)], "2 blocks of 2"),
    "state across lanes": (state_across_lanes, [(48, 3)], [(48,)], [(48, 3), (3,)], "2 blocks of 24"),
}


def case(name, steps):
    step, carry, xs, fixed, _ = STEPS[name]
    shapes = [*carry, *[(steps, *shape) for shape in xs], *fixed]
    return scanning(step, len(carry), len(xs)), [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_cut_only_where_it_is_independent(name):
    (note,) = check(*case(name, 4))
    assert STEPS[name][-1] in note


@pytest.mark.parametrize("name", ["hidden", "heads", "only sums", "transposing", "state across lanes"])
def test_backward_steps(name):
    function, arrays = case(name, 4)
    check(with_gradients(function), arrays, threads=3, compiled=False)


@pytest.mark.parametrize("name", ["delay line", "only sums", "transposing"])
def test_one_step_needs_no_loop(name):
    check(*case(name, 1), compiled=False)


def test_threads_divide_the_statements_of_a_coupled_step(monkeypatch):
    monkeypatch.setattr(loops, "WORTH_SHARING", 1e-6)
    (note,) = check(scanning(hidden, 1, 1), [normal(1, 400), normal(4, 1, 400), normal(400, 400)])
    assert "each statement on up to 2 thread" in note


def test_blocks_follow_sizes_that_are_symbols():
    for name in ("hidden", "state across lanes"):
        step, carry, xs, fixed, _ = STEPS[name]
        function = scanning(step, 1, 1)
        planner = planner_for(function, 2)
        for steps, rows in [(4, 6), (5, 9), (7, 16), (6, 3), (1, 5), (4, 1), (9, 50)]:
            shapes = [(rows, *carry[0][1:]), (steps, rows, *xs[0][1:]), *fixed]
            shapes[2] = (rows, 3) if name != "hidden" else shapes[2]
            with ts.interpreted():
                run(planner, function, [normal(*shape) for shape in shapes])


def test_an_operator_with_kernels_of_its_own_runs_as_a_loop_of_launches():
    notes = check(scanning(lambda h, x: ([g.tanh(g.cumsum(h, 1) + x)], [h]), 1, 1), [normal(2, 5), normal(3, 2, 5)])
    assert not notes


def random_step(seed):
    """Each move keeps the state's shape, and may couple some of its axes."""

    def step(state, total, x, w):
        rng, values = np.random.default_rng(seed), [state, state * x]
        for _ in range(rng.integers(2, 6)):
            a, b = (values[rng.integers(len(values))] for _ in range(2))
            axis = int(rng.integers(3))
            moves = [
                lambda a, b, axis: g.tanh(a) + b,
                lambda a, b, axis: a - b.mean(axis, keepdims=True),
                lambda a, b, axis: a * g.sigmoid(b.max(axis, keepdims=True)),
                lambda a, b, axis: a + b.along(axis, slice(None, None, -1)),
                lambda a, b, axis: a * g.cos(b.along(axis, slice(1))),
                lambda a, b, axis: g.concatenate([a.along(axis, slice(1, None)), b.along(axis, slice(1))], axis),
                lambda a, b, axis: g.matmul(a, w),
                lambda a, b, axis: g.sin(a.reshape(-1, a.shape[2])).reshape(a.shape) + b,
                lambda a, b, axis: g.softmax(a.reshape(*a.shape[:2], -1, 2)).reshape(a.shape),
                lambda a, b, axis: a + g.einsum("abc,abd->abc", a, b) / 9,
            ]
            values.append(moves[rng.integers(len(moves))](a, b, axis))
        return [g.tanh(values[-1]), total - values[-2].sum(1)], [values[1].sum(int(rng.integers(3))), values[-1][0]]

    return scanning(step, 2, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_steps(seed):
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(1, 6)), int(rng.integers(2, 8)), 2 * int(rng.integers(1, 12))
    shapes = [shape, shape[::2], (3, *[size if rng.random() < 0.7 else 1 for size in shape]), (shape[2],) * 2]
    function = with_gradients(random_step(seed)) if seed % 2 else random_step(seed)
    check(function, [normal(*each) / 2 for each in shapes], threads=2 + seed % 3, compiled=seed % 6 == 0)

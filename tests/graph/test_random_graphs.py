"""Seeded graphs of every kind of node, against the same steps in NumPy. Fusion and layout must change no result."""

import contextlib
import os
import random

import numpy as np
import pytest
from graph_checks import assert_close, normal, plan_for, planner_for

import tilestep as ts
import tilestep.graph as g

SIZES = (1, 2, 3, 4, 6, 8, 16, 17, 33)
SEEDS = int(os.environ.get("TILESTEP_RANDOM_GRAPHS", 24))


class InNumPy:
    """The graph's functions where NumPy spells them otherwise."""

    def __getattr__(self, name):
        return getattr(np, name)

    @staticmethod
    def update(x, start, part):
        x = x.copy()
        x[tuple(slice(at, at + n) for at, n in zip(start, part.shape, strict=True))] = part
        return x

    @staticmethod
    def windows(x, sizes, strides, dilations, pads):
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + pads)
        spans = np.lib.stride_tricks.sliding_window_view(padded, (sizes[0] - 1) * dilations[0] + 1, -1)
        return spans[..., :: strides[0], :: dilations[0]]

    @staticmethod
    def cond(condition, then, otherwise):
        return then() if condition else otherwise()

    @staticmethod
    def loop(body, carry, count):
        rows = []
        for i in range(count):
            _, carry, ys = body(np.array(i), carry)
            rows.append(ys)
        return carry, [np.stack(each) for each in zip(*rows, strict=True)], count


def drawn(xp, r, pool, shape_of):
    """One more array. `shape_of` gives an array's sizes in the first call, so that every call draws the same graph."""
    x = pool[-1] if r.random() < 0.6 else r.choice(pool)
    shape, kind = shape_of(x), r.randrange(16)
    axis = r.randrange(len(shape)) if shape else None
    before = (slice(None),) * (axis or 0)
    alike = r.choice([y for y in pool if shape_of(y) == shape])

    def weights(*sizes):
        return xp.asarray(normal(*sizes, seed=r.randrange(9)) / np.float32(np.sqrt(np.prod(sizes[:1]))))

    if axis is None or kind == 0 or np.prod(shape) > 3000:
        return xp.tanh(x * 0.7) + alike if axis is None or np.prod(shape) <= 3000 else x.mean(axis)
    is_fixed = shape[axis] in SIZES
    if kind == 1:
        return x * xp.tanh(alike[(*before, slice(1))]) + 1
    if kind == 2:
        return x.transpose(r.sample(range(len(shape)), len(shape)))
    if kind == 3:
        start, step = r.randrange(min(shape[axis], 9)), r.choice([1, 1, 2, -1])
        return x[(*before, start if r.random() < 0.2 else slice(start, None, step))]
    if kind == 4:
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
    if kind == 5 and is_fixed:
        return x.reshape(
            *x.shape[:axis], -1, r.choice([n for n in SIZES if shape[axis] % n == 0]), *x.shape[axis + 1 :]
        )
    if kind == 6:
        return getattr(x, r.choice(["mean", "max", "min"]))(
            tuple({axis, r.randrange(len(shape))}), keepdims=r.random() < 0.5
        )
    if kind == 7:
        centred = x - x.mean(axis, keepdims=True)
        return centred / (abs(centred).max(r.choice([axis, 0]), keepdims=True) + 1)
    if kind == 8:
        return xp.concatenate([x, alike[(*before, slice(2))] * 2, alike], axis)
    if kind == 9 and shape[-1] in SIZES:
        columns = r.choice(SIZES)
        return xp.matmul(x, weights(shape[-1], columns)) + weights(columns)
    if kind == 10 and len(shape) > 1 and shape[-2] < 40:
        return xp.tanh(xp.matmul(x, xp.moveaxis(alike, -1, -2)) / shape[-1])
    if kind == 11 and len(shape) < 4:
        return xp.windows(x, [r.randint(1, 3)], [r.randint(1, 2)], [r.randint(1, 2)], [(r.randint(1, 2), 3)])
    if kind == 12:
        picks = np.array([r.randrange(min(shape[axis], 9)) for _ in range(r.choice(SIZES))])
        return xp.take(x, picks, axis)
    if kind == 13:
        return xp.update(
            x, [int(i == axis and shape[axis] > 1) for i in range(len(shape))], -alike[(*before, slice(1))]
        )
    if kind == 14:
        return xp.cond(pool[0].max() > r.choice([-9, 9]), lambda: [xp.tanh(x)], lambda: [alike])[0]
    carry, (ys,), _ = xp.loop(lambda i, c: (True, [xp.tanh(c[0] + alike), c[0]], [c[1]]), [x, alike], 2)
    return carry[1] + ys[1]


def random_function(xp, seed, shapes):
    def function(*inputs):
        r, pool = random.Random(seed), list(inputs)

        def shape_of(x):
            position = next(i for i, each in enumerate(pool) if each is x)
            return shapes.setdefault(position, x.shape)

        for _ in range(r.randint(4, 14)):
            new = drawn(xp, r, pool, shape_of)
            pool.append(np.array(new) if isinstance(xp, InNumPy) else g.Array(new.value))
        return [pool[-1], pool[-2], r.choice(pool)]

    return function


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph(seed, threads):
    r, shapes, varies = random.Random(-seed), {}, seed % 3 == 0
    sizes = [r.choice(SIZES) for _ in range(r.randint(1, 3))]
    threads(r.choice([1, 2, 5]))
    planner = planner_for(random_function(g, seed, shapes), symbolic=lambda _: {"x0": 0, "x1": 0} if varies else {})
    for leading in (41, 53) if varies else (r.choice(SIZES),):
        x, y = normal(leading, *sizes), normal(*sizes[::-1], leading).T
        try:
            expected = random_function(InNumPy(), seed, shapes)(x.astype(float), y.astype(float))
        except ValueError:  # two sizes were equal only in the first call
            assert leading == 53
            return
        with ts.interpreted() if seed % 3 == 1 else contextlib.nullcontext():
            assert_close(plan_for(planner, x, y)(x, y), expected)

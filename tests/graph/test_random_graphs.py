"""Seeded graphs of every kind of node, against the same steps in NumPy. Fusion and layout must change no result.

`TILESTEP_RANDOM_GRAPHS=24:400` runs other seeds, best with `TILESTEP_CHECKED=1`.
"""

import contextlib
import os
import random
import warnings

import numpy as np
import pytest
import torch
from graph_checks import assert_close, normal, plan_for, planner_for

import tilestep as ts
import tilestep.graph as g

SIZES = (1, 2, 3, 4, 6, 8, 16, 17, 33)
SEEDS = range(*map(int, os.environ.get("TILESTEP_RANDOM_GRAPHS", "0:12").split(":")))
TYPES = (ts.bool_, ts.int8, ts.uint8, ts.int16, ts.uint16, ts.int32, ts.uint32, ts.int64, ts.uint64)
TYPES += (ts.float16, ts.bfloat16, ts.float32, ts.float64)


def in_torch(name, x, w, strides, dilations, pads, groups):
    x, w, rank = torch.tensor(x.astype(float).copy()), torch.tensor(w.astype(float).copy()), x.ndim - 2
    function, widths = getattr(torch, f"{name}{rank}d"), [n for pair in reversed(pads) for n in pair]
    if name == "conv":
        x = torch.nn.functional.pad(x, widths)
    y = function(x, w, stride=strides, dilation=dilations, groups=groups)
    return (y if name == "conv" else torch.nn.functional.pad(y, [-n for n in widths])).numpy()


class InNumPy:
    """The graph's functions where NumPy spells them otherwise."""

    def __getattr__(self, name):
        return getattr(np, name)

    @staticmethod
    def conv(x, w, *options):
        return in_torch("conv", x, w, *options)

    @staticmethod
    def conv_transpose(x, w, *options):
        return in_torch("conv_transpose", x, w, *options)

    @staticmethod
    def update(x, start, part):
        if np.greater(np.add(start, part.shape), x.shape).any():
            raise ValueError("NumPy would cut the box short")
        x = x.copy()
        x[tuple(slice(at, at + n) for at, n in zip(start, part.shape, strict=True))] = part
        return x

    @staticmethod
    def scatter(x, indices, updates, combine):
        x = x.copy()
        getattr(np, combine).at(x, tuple(indices), updates)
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


class Step:
    """Draws one more array. It goes by the sizes in the first call, so that every call draws the same graph.

    Its methods give None where they do not apply. These ones compute on reals, which NumPy holds in float64.
    """

    KINDS = ("transposed", "sliced", "merged", "split", "joined", "windowed", "taken", "updated", "branched", "looped")
    KINDS += ("broadcast", "padded", "gathered", "scattered", "counted", "convolved", "weighted", "squared")
    KINDS += ("combined", "scaled", "reduced", "normalised", "accumulated")

    def __init__(self, xp, r, pool, shapes):
        position = len(pool) - 1 if r.random() < 0.6 else r.randrange(len(pool))
        self.xp, self.r, self.first, self.x, self.shape = xp, r, pool[0], pool[position], shapes[position]
        self.alike = self.converted(
            r.choice([y for y, shape in zip(pool, shapes, strict=False) if shape == self.shape])
        )
        self.axis = r.randrange(max(1, len(self.shape)))

    def drawn(self):
        if not self.shape:
            return self.combined()
        if np.prod(self.shape) > 4000:
            return self.x.max(self.axis)
        while (result := getattr(self, self.r.choice(self.KINDS))()) is None:
            pass
        return result

    def along(self, x, item):
        return x[(*[slice(None)] * self.axis, item)]

    def converted(self, other):
        return other

    def bounded(self, x):
        return self.xp.tanh(x * 0.7)

    def operand(self, x):
        """As a sum or a product takes it."""
        return x

    def weights(self, *sizes):
        return self.xp.asarray(normal(*sizes, seed=self.r.randrange(9)) / np.float32(np.sqrt(max(sizes))))

    def positions(self, *shape):
        """Along the axis, some of them negative, and known only at run time."""
        picks = np.random.default_rng(self.r.randrange(9)).integers(-99, 99, shape)
        size = self.x.shape[self.axis]
        return (self.xp.asarray(picks) + (self.first.max() > 0).astype(np.int64)) % (2 * size) - size

    def transposed(self):
        return self.x.transpose(self.r.sample(range(len(self.shape)), len(self.shape)))

    def sliced(self):
        start, step = self.r.randrange(min(self.shape[self.axis], 9)), self.r.choice([1, 1, 2, -1])
        return self.along(self.x, start if self.r.random() < 0.2 else slice(start, None, step))

    def merged(self):
        sizes = self.x.shape
        first, second, *_ = *sizes[self.axis :], 1
        return self.x.reshape(*sizes[: self.axis], first * second, *sizes[self.axis + 2 :])

    def split(self):
        sizes, inner = self.x.shape, self.r.choice([n for n in SIZES if self.shape[self.axis] % n == 0])
        return self.x.reshape(*sizes[: self.axis], sizes[self.axis] // inner, inner, *sizes[self.axis + 1 :])

    def broadcast(self):
        sizes = (*self.x.shape[: self.axis], self.r.choice([2, 17]), *self.x.shape[self.axis :])
        return self.xp.broadcast_to(self.along(self.x, None), sizes) if len(sizes) < 5 else None

    def joined(self):
        return self.xp.concatenate([self.x, self.bounded(self.along(self.alike, slice(2))), self.alike], self.axis)

    def padded(self):
        widths = [(self.r.randrange(3), self.r.randrange(3)) for _ in self.shape]
        return self.xp.pad(self.x, widths, self.r.choice(["constant", "reflect", "edge", "wrap"]))

    def windowed(self):
        taps, stride, gap, before = (self.r.randint(1, most) for most in (3, 2, 2, 2))
        return self.xp.windows(self.x, [taps], [stride], [gap], [(before, 3)]) if len(self.shape) < 4 else None

    def taken(self):
        picks = [self.r.randrange(min(self.shape[self.axis], 9)) for _ in range(self.r.choice(SIZES))]
        return self.xp.take(self.x, np.array(picks), self.axis)

    def gathered(self):
        return self.xp.take(self.x, self.positions(*self.r.choice([(), (1,), (17,), (2, 3)])), self.axis)

    def scattered(self):
        x, rows = (self.xp.moveaxis(each, self.axis, 0) for each in (self.x, self.alike))
        return self.xp.scatter(x, [self.positions(3)], rows[:1], self.r.choice(["minimum", "maximum"]))

    def counted(self):
        positions = self.xp.arange(self.x.shape[self.axis])[(..., *[None] * (len(self.shape) - 1 - self.axis))]
        return self.xp.where(positions[::-1] % 3 == 0, self.x, self.alike)

    def updated(self):
        start = [int(axis == self.axis and size > 1) for axis, size in enumerate(self.shape)]
        return self.xp.update(self.x, start, self.bounded(self.along(self.alike, slice(1))))

    def branched(self):
        condition = self.first.max().astype(np.float32) > self.r.choice([-9, 9])
        return self.xp.cond(condition, lambda: [self.bounded(self.x)], lambda: [self.alike])[0]

    def looped(self):
        def body(_, carry):
            return True, [self.bounded(self.operand(carry[0]) + self.operand(self.alike)), carry[0]], [carry[1]]

        carry, (ys,), _ = self.xp.loop(body, [self.x, self.alike], 2)
        return self.xp.maximum(carry[1], ys[1])

    def combined(self):
        return self.bounded(self.operand(self.x) + self.operand(self.alike))

    def scaled(self):
        return self.bounded(self.operand(self.x) * self.operand(self.along(self.alike, slice(1))))

    def reduced(self):
        axes = tuple({self.axis, self.r.randrange(len(self.shape))})
        return getattr(self.x, self.r.choice(["mean", "max", "min"]))(axes, keepdims=self.r.random() < 0.5)

    def normalised(self):
        centred = self.x - self.x.mean(self.axis, keepdims=True)
        return centred / (abs(centred).max(self.r.choice([self.axis, 0]), keepdims=True) + 1)

    def accumulated(self):
        return self.xp.cumsum(self.x, self.axis) / self.shape[self.axis]

    def weighted(self):
        if self.shape[-1] not in SIZES:
            return None
        w = self.weights(self.shape[-1], columns := self.r.choice(SIZES))
        product = self.xp.matmul(self.operand(self.x), self.operand(w))
        return self.bounded(product + self.operand(self.weights(columns)))

    def squared(self):
        if len(self.shape) < 2 or self.shape[-2] > 60:
            return None
        return self.averaged(self.xp.matmul(self.operand(self.x), self.operand(self.xp.moveaxis(self.alike, -1, -2))))

    def averaged(self, total):
        return self.bounded(total / self.shape[-1])

    def convolved(self):
        if len(self.shape) not in (3, 4) or self.shape[1] not in SIZES:
            return None
        r, channels, axes = self.r, self.shape[1], self.shape[2:]
        groups, outputs = r.choice([1, 1, channels]), r.choice([1, 2, 17])
        taps, strides, gaps = ([r.randint(1, most) for _ in axes] for most in (3, 2, 2))
        if r.random() < 0.3:
            function, w = self.xp.conv_transpose, self.weights(channels, outputs, *taps)
            pads = [(r.randrange(n), -r.randrange(2)) for n in taps]
        else:
            function, w = self.xp.conv, self.weights(groups * outputs, channels // groups, *taps)
            pads = [(r.randint(2, 3), 2) for _ in axes]
        return self.bounded(function(self.x, w, strides, gaps, pads, groups))


class ExactStep(Step):
    """On small whole numbers of any type. NumPy adds and multiplies them in int64, and then converts."""

    def converted(self, other, dtype=None):
        dtype = self.x.dtype if dtype is None else dtype
        return other if other.dtype == dtype else abs(other.astype(np.int8)).astype(dtype)

    def bounded(self, x):
        dtype = self.x.dtype
        x = (x if dtype in ts.FLOATS or isinstance(x, g.Array) else x.astype(np.int64)).astype(dtype)
        return x if dtype == ts.bool_ else self.xp.clip(x, 0 if dtype.kind == "u" else -2, 3).astype(dtype)

    def operand(self, x):
        return x if isinstance(x, g.Array) else x.astype(np.int64)

    def weights(self, *sizes):
        return self.xp.asarray(whole_numbers(sizes, self.x.dtype, self.r.randrange(9)))

    def reduced(self):
        axes, name = tuple({self.axis, self.r.randrange(len(self.shape))}), self.r.choice(["sum", "max", "min"])
        return self.bounded(getattr(self.operand(self.x), name)(axes, keepdims=self.r.random() < 0.5))

    def normalised(self):
        return self.xp.where(self.x == self.x.max(self.axis, keepdims=True), self.alike, self.x)

    def accumulated(self):
        return self.bounded(self.xp.cumsum(self.operand(self.x), self.axis))

    def averaged(self, total):
        return self.bounded(total)

    def weighted(self):
        if self.shape[-1] not in SIZES:
            return None
        w = self.weights(self.shape[-1], self.r.choice(SIZES))
        return self.bounded(self.xp.matmul(self.operand(self.x), self.operand(w)))

    def drawn(self):
        """Now and then the type changes."""
        result = super().drawn()
        return self.converted(result, self.r.choice(TYPES)) if self.r.random() < 0.1 else result


def whole_numbers(shape, dtype, seed):
    low = 0 if dtype.kind in "ub" else -1
    return np.random.default_rng([seed, *shape]).integers(low, 2 if dtype.kind == "b" else 3, shape).astype(dtype)


def random_function(xp, step, seed, shapes):
    def function(*inputs):
        r, pool = random.Random(seed), list(inputs)
        for _ in range(r.randint(4, 14)):
            shapes.extend(x.shape for x in pool[len(shapes) :])
            new = step(xp, r, pool, shapes).drawn()
            pool.append(new if xp is g else np.asarray(new))
        return [pool[-1], pool[-2], r.choice(pool)]

    return function


def laid_out(x, way):
    """The same shape, as callers give it: dense, transposed, reversed, with gaps, or broadcast."""
    if way == 4:
        return np.broadcast_to(x[:1], x.shape)
    return (x, np.asfortranarray(x), x[::-1, ..., ::-1], np.repeat(x, 2, -1)[..., 1::2])[way]


@pytest.mark.parametrize("step", [Step, ExactStep])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed, step, threads):
    r, shapes = random.Random(f"{seed}{step.__name__}"), []
    sizes = [r.choice(SIZES) for _ in range(r.randint(2, 4))]
    free, dtype, ways = r.randrange(len(sizes)), r.choice(TYPES), (r.choice([0, 0, 2, 3]), r.randrange(5))
    varies, graph = seed % 3 == 0, r.random()
    threads(r.choice([1, 2, 5, 64]))
    symbolic = {"x0": free, "x1": free} if varies else {}
    planner = planner_for(random_function(g, step, graph, shapes), symbolic=lambda _: symbolic)
    for length in (41, 53, r.choice([0, 1, 2, 3])) if varies else (sizes[free],):
        sizes[free] = length
        arrays = [normal(*sizes, seed=k) if step is Step else whole_numbers(sizes, dtype, k) for k in range(2)]
        arrays = list(map(laid_out, arrays, ways))
        try:
            wide = [x.astype(float) for x in arrays] if step is Step else arrays
            with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
                expected = random_function(InNumPy(), step, graph, shapes)(*wide)
        except (ValueError, IndexError, RuntimeError, FloatingPointError, RuntimeWarning):
            if length == 41 or not varies:
                raise
            continue  # the graph has no meaning at this length
        with ts.interpreted() if seed % 3 == 1 else contextlib.nullcontext():
            results = plan_for(planner, *arrays)(*arrays)
        if step is ExactStep:
            assert [y.dtype for y in results] == [y.dtype for y in expected]
            results, expected = ([y.astype(np.int64) for y in each] for each in (results, expected))
        assert_close(results, expected)

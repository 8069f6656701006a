"""Each operator, on both back ends, against NumPy itself."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from language.guarded import guarded_copy
from language.programs import assert_same

import tilestep as ts
from tilestep.backends.cpu.interface import run_time_numbers
from tilestep.ir import types as t
from tilestep.ir.symbols import Record

BINARY = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")},
    **{name: (getattr(operator, name),) * 2 for name in ("and_", "or_", "xor", "lshift", "rshift")},
    **{name: (getattr(operator, name),) * 2 for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "fmod": (ts.fmod, np.fmod),
    "minimum": (ts.minimum, np.minimum),
    "maximum": (ts.maximum, np.maximum),
    "where": (lambda a, b: ts.where(a, a, b), lambda a, b: np.where(a, a, b)),
}
UNARY = {
    **{name: (getattr(operator, name),) * 2 for name in ("neg", "pos", "abs", "invert")},
    **{name: (getattr(ts, name), getattr(np, name)) for name in ("floor", "ceil", "rint", "sqrt", "isnan")},
    "square": (lambda x: x**2, lambda x: x * x),
}
NUMPY_TYPES = [dtype for dtype in t.DTYPES if dtype != t.bfloat16]


def awkward(dtype):
    """The values at which arithmetic on `dtype` tends to go wrong."""
    if dtype == t.bool_:
        return np.array([False, True])
    if not t.is_float(dtype):
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        values = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, 100, high // 2 + 1, high - 1, high, low, low + 1, -1, -2, -7]
        return np.array([value for value in values if low <= value <= high], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 127.5, 255.9, 256, 65504, 65520, 2**31, 2**32, 2**63, 2**64, np.inf, np.nan]
    sizes += [float(info.max), float(info.tiny), float(info.smallest_subnormal), 1 + float(info.eps)]
    with np.errstate(over="ignore"):
        return np.array([sign * size for size in sizes for sign in (1.0, -1.0)]).astype(dtype)


def evaluate(functions, *arrays):
    """What each function gives on tiles of the arrays; None where the language refuses it."""
    types = []

    @ts.kernel
    def compute(inputs, outputs):
        types.clear()
        tiles = [x[...] for x in inputs]
        for i, function in enumerate(functions):
            try:
                result = function(*tiles)
            except ts.KernelError:
                types.append(None)
                continue
            types.append((result.shape, result.dtype))
            if outputs:
                outputs[i][...] = result

    compute.ir(arrays, None)
    outputs = [type and np.empty(*type) for type in types]
    compute(arrays, outputs)
    return outputs


def in_numpy(function, *arrays):
    try:
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays))
    except (TypeError, OverflowError):
        return None


def compare(table, *arrays):
    for name, found in zip(table, evaluate([ours for ours, _ in table.values()], *arrays), strict=True):
        expected, label = in_numpy(table[name][1], *arrays), f"{name} of {[a.dtype.name for a in arrays]}"
        if found is None and expected is not None:
            assert name == "floordiv" and t.is_float(expected.dtype), f"{label} is refused"
        elif found is not None:
            assert expected is not None, f"NumPy refuses {label}"
            assert_same(found, expected, label)


@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=str)
def test_operators_on_one_type(backend, dtype):
    compare(BINARY, awkward(dtype)[:, None], awkward(dtype))
    compare(UNARY, awkward(dtype))


@pytest.mark.parametrize("left", NUMPY_TYPES, ids=str)
def test_promotion_of_two_types(left):
    with ts.interpreted():
        for right in NUMPY_TYPES:
            compare(BINARY, awkward(left)[:, None], awkward(right))


@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=str)
def test_python_numbers_are_weak(dtype):
    table = {name: pair for name, pair in BINARY.items() if name != "where"}
    for number, swap in itertools.product([True, 3, -1, 300, 2**40, 2**63, 0.1, np.float32(0.1), np.int16(3)], (1, -1)):
        with ts.interpreted():
            bound = {name: [lambda x, f=f: f(*(x, number)[::swap]) for f in pair] for name, pair in table.items()}  # noqa: B023
            compare(bound, awkward(dtype))


def test_bfloat16_computes_in_float32_and_rounds(backend):
    a, b = awkward(t.bfloat16)[:, None], awkward(t.bfloat16)
    names = ["add", "sub", "mul", "truediv", "minimum", "maximum", "lt", "eq"]
    compare({name: BINARY[name] for name in names}, a, b)
    mixed = [operator.add]
    assert evaluate(mixed, b, b.astype(np.float16))[0].dtype == t.float32
    assert evaluate(mixed, b, np.ones(1, np.int8))[0].dtype == t.bfloat16
    assert evaluate([lambda x: x * 0.5], b)[0].dtype == t.bfloat16


@pytest.mark.parametrize("source", t.DTYPES, ids=str)
def test_conversions(backend, source):
    x = awkward(source)
    if source in t.HALVES:
        x = np.concatenate([x, np.arange(0, 1 << 16, 7, dtype=np.uint16).view(source)])
    elif source != t.bool_:
        ties = 2.0 ** np.array([[-24], [-14], [0], [11], [30], [60]]) * (1 + 2.0 ** -np.array([1, 8, 11, 24]))
        near = (ties[..., None] * [1, 1 + 2**-40, 1 - 2**-40]).ravel()
        x = np.concatenate([x, near[near < ml_dtypes.iinfo(source).max if source.kind != "f" else ...].astype(source)])
    for dtype, found in zip(t.DTYPES, evaluate([operator.methodcaller("astype", d) for d in t.DTYPES], x), strict=True):
        expected = in_numpy(operator.methodcaller("astype", dtype), x)
        if dtype == t.bfloat16:
            expected = in_numpy(lambda x: x.astype(np.float32).astype(t.bfloat16), x)
        if t.is_float(source) and dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            expected = np.array([0 if v != v else int(min(max(v, low), high)) for v in map(float, x)], dtype)
        assert_same(found, expected, f"{source} to {dtype}")


def test_views_keep_every_bit(backend):
    for integer, real in ((t.int16, t.float16), (t.uint16, t.bfloat16), (t.int32, t.float32), (t.uint64, t.float64)):
        x = awkward(integer)
        there, back = evaluate([lambda x: x.view(real), lambda x: x.view(real).view(integer)], x)  # noqa: B023
        assert there.dtype == real
        assert there.tobytes() == back.tobytes() == x.tobytes()


METHODS = [
    lambda x: x.sum(),
    lambda x: x.sum(1),
    lambda x: x.sum((0, 2), keepdims=True),
    lambda x: x.max(-1, keepdims=True),
    lambda x: x.min(0),
    lambda x: x[..., :5].prod(-1),
    lambda x: x[..., 0].prod(keepdims=True),
    lambda x: x.argmax(),
    lambda x: x.argmax(1),
    lambda x: x.argmin(-1, keepdims=True),
    lambda x: x.any(1),
    lambda x: x.all(2),
    lambda x: x.mean(1),
    lambda x: x.cumsum(0),
    lambda x: x.cumsum(2),
    lambda x: x.T,
    lambda x: x.transpose((1, 0, -1)),
    lambda x: x.reshape(-1, 2),
    lambda x: x[1:, None, -1, 3:-2],
    lambda x: x[..., 0],
]


@pytest.mark.parametrize("dtype", [t.bool_, t.int8, t.uint16, t.int64, t.float16, t.float32, t.float64], ids=str)
def test_methods(backend, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (3, 4, 21)).astype(dtype)
    compare({i: (method, method) for i, method in enumerate(METHODS)}, x)


def test_extremes_pass_nan_on_from_any_lane(backend):
    x = np.where(np.eye(70, dtype=bool), np.float32(np.nan), np.float32(1))
    for found in evaluate([lambda x: x.max(0), lambda x: x.min(0), lambda x: x.max(1), lambda x: x.min(1)], x):
        assert np.isnan(found).all()


@ts.kernel
def ragged(x, w, sums, highest, means, scan, product, padded):
    tile = x[ts.span(0, 24), ts.span(0, 40)] + 1
    sums[ts.span(0, 24)] = tile.sum(1)
    highest[ts.span(0, 40)] = (-tile).max(0)
    means[()] = tile.mean()
    scan[ts.span(0, 24), ts.span(0, 40)] = tile.cumsum(1)
    product[ts.span(0, 24), ts.span(0, 24)] = tile @ (w[ts.span(0, 24), ts.span(0, 40)] + 1).T
    padded[...] = tile.filled(7)


@pytest.mark.parametrize("shape", [(24, 40), (1, 1), (23, 17), (5, 39), (0, 3), (3, 0)])
def test_lanes_outside_the_valid_region_count_for_nothing(backend, shape):
    (rows, columns), x = shape, np.random.default_rng(0).integers(0, 9, shape).astype(np.float64)
    outputs = [np.empty(each) for each in (rows, columns, (), shape, (rows, rows), (24, 40))]
    ragged(x, x, *outputs)
    y = x + 1
    expected = [y.sum(1), (-y).max(0, initial=-np.inf), y.mean() if y.size else np.nan, y.cumsum(1), y @ y.T]
    expected.append(np.pad(y, ((0, 24 - rows), (0, 40 - columns)), constant_values=7))
    for found, wanted in zip(outputs, expected, strict=True):
        assert_same(found, np.asarray(wanted))


def test_long_sums_keep_their_accuracy():
    @ts.kernel
    def add_up(a, b, product, total):
        right = b[ts.span(0, 20_000), :]
        product[...], total[...] = a[:, ts.span(0, 20_000)] @ right, right.sum(0)

    rng = np.random.default_rng(0)
    a, b = rng.random((12, 19_001), np.float32), rng.random((19_001, 32), np.float32)
    product, total = np.empty((12, 32), np.float32), np.empty(32, np.float32)
    add_up(a, b, product, total)
    np.testing.assert_allclose(product, a @ b.astype(float), 1e-6)  # one running sum is off by 5e-6
    np.testing.assert_allclose(total, b.sum(0, float), 1e-6)


def test_a_prefetch_touches_nothing(backend):
    @ts.kernel
    def square(a, out):
        a.prefetch((ts.span(-(1 << 30), 64, 64), slice(None)))
        out.prefetch((ts.span(0, 1000, 1000), slice(None)))
        out[:, :] = a[:, :].T @ a[:, :]

    a, out = np.arange(48 * 64, dtype=np.float32).reshape(48, 64) % 7, np.empty((64, 64), np.float32)
    square(a, out)
    assert_same(out, a.T @ a)


def test_small_scratch_is_read_from_any_place():
    @ts.kernel
    def windows(x, out):
        kept = ts.scratch((2, 48), x.dtype)
        kept[:, :] = x[:, :]
        for row, (start, size) in enumerate(places):
            out[row, :size] = kept[row % 2, start : start + size]

    places = [(0, 48), (1, 47), (20, 20), (45, 3), (15, 2), (7, 33)]
    for dtype in (np.float32, np.int8):
        x, out = np.arange(96, dtype=dtype).reshape(2, 48), np.zeros((6, 48), dtype)
        windows(x, out)
        for row, (start, size) in enumerate(places):
            assert_same(out[row], np.pad(x[row % 2, start : start + size], (0, 48 - size)))


def test_static_kernels_take_only_symbols_at_run_time():
    @ts.kernel(static=True)
    def double(x, out):
        for row in ts.range(x.shape[0]):
            out[row, :] = 2 * x[row, :]

    def function(rows):
        program = ts.Program()
        program.launch(double, 1, program.input("x", (rows, 5), "f4"), program.output("y", (rows, 5), "f4"))
        return program.launches[0].function

    free = function(Record([3]).roots[0])
    assert function(Record([9]).roots[0]) is free is not function(3)
    assert run_time_numbers(free.body.args[0].type, (3, 5), (5, 1)) == [3]
    x, out = np.arange(60.0).reshape(6, 10)[::-2, ::2], np.empty((3, 5))
    double(x, out)
    assert_same(out, 2 * x)


@pytest.mark.parametrize("dtype", [t.bool_, t.float32], ids=str)
def test_small_static_strides_touch_only_their_own_span(dtype):
    @ts.kernel(static=True)
    def copy(pairs, count):
        for source, target in pairs:
            target[:] = source[:]
            target[ts.span(0, 80, count)] = source[ts.span(0, 80, count)]

    for size, steps in ((69, [(2, 3), (-1, -2), (4, -1)]), (3, [(3, -1), (-2, 2)]), (2, [(2, 4)])):
        sources = [guarded_copy((np.arange(size * abs(a) - abs(a) + 1) % 5).astype(dtype), True)[::a] for a, _ in steps]
        targets = [guarded_copy(np.ones(size * abs(b) - abs(b) + 1, dtype), True) for _, b in steps]
        copy([(source, target[::b]) for source, target, (_, b) in zip(sources, targets, steps, strict=True)], size - 1)
        for source, target, (_, step) in zip(sources, targets, steps, strict=True):
            expected = np.ones_like(target)
            expected[::step] = source
            assert_same(target, expected)


def test_joins_and_batched_products(backend):
    @ts.kernel
    def combine(x, w, joined, products, rows, best):
        a, b = x[ts.span(0, 4), :, ts.span(0, 24)], w[ts.span(0, 4), ts.span(0, 24), ts.span(0, 8)]
        joined[0:4, :, 0:27] = ts.concatenate([x[0:4, :, :][..., :3], a + 1], -1)
        products[0], products[1] = (a @ b)[:3, :, :7], (a @ w[0, 0:24, :])[:3]
        rows[...] = (x[0, 0, 0:24] @ b)[:3, :7]
        best[()] = a.argmax()

    rng = np.random.default_rng(0)
    x, w = rng.integers(-9, 99, (3, 5, 19)).astype(np.float32), rng.integers(-9, 9, (3, 19, 7)).astype(np.float32)
    expected = [np.concatenate([x[..., :3], x + 1], -1), np.stack([x @ w, x @ w[0]]), x[0, 0] @ w, np.array(x.argmax())]
    found = [np.empty_like(each) for each in expected]
    combine(x, w, *found)
    for each, wanted in zip(found, expected, strict=True):
        assert_same(each, wanted)


def test_powers_and_rounded_quotients_of_integers(backend):
    for dtype in (t.uint8, t.int8):
        a, b = awkward(dtype)[:, None], awkward(dtype)
        quotients, powers = evaluate([ts.cdiv, lambda a, b: a ** (b & 127)], a, b)
        exact = [[-(-int(x) // int(y)) if y else 0 for y in b] for x in a[:, 0]]
        assert_same(quotients, np.array(exact).astype(dtype))
        assert_same(powers, a ** (b & 127))
    assert [ts.cdiv(np.uint8(250), 8), ts.cdiv(7, -2), ts.cdiv(-7, -2), ts.cdiv(-7, 2)] == [32, -3, 4, -3]


@ts.kernel
def collatz(start, out):
    n, steps = ts.var(start), ts.var(0)
    done = ts.var(n == 1)
    for i in ts.range(1 << 62, until=done):
        n.set(ts.where(n % 2 == 0, n // 2, 3 * n + 1))
        steps.set(i + 1)
        done.set(n == 1)
    out[()] = steps


def test_a_loop_ends_when_told(backend):
    out = np.zeros((), int)
    for start, steps in ((27, 111), (1, 0), (2, 1)):
        collatz(start, out)
        assert out == steps


def test_index_tiles_follow_numpy(backend):
    @ts.kernel
    def move(x, i, j, rows, points, scattered, counts):
        rows[...] = x[:, i[:], 1:4]
        points[...] = x[2, i[:][:, None], j[:]]
        scattered[i[:], :] = rows[0, :, :]
        counts.add_at((i[:][:, None], j[:]), 1)

    x, i, j = np.arange(3 * 6 * 5).reshape(3, 6, 5), np.array([5, 0, 0, 3], np.uint8), np.array([4, 4, 1], np.int32)
    rows, points, scattered, counts = (np.zeros(shape, int) for shape in ((3, 4, 3), (4, 3), (6, 3), (6, 5)))
    move(x, i, j, rows, points, scattered, counts)
    assert_same(rows, x[:, i, 1:4])
    assert_same(points, x[2, i[:, None], j])
    assert_same(scattered, np.isin(np.arange(6), i)[:, None] * x[0, :, 1:4])
    assert_same(counts, np.outer(np.bincount(i), np.bincount(j)))

"""The accuracy of the compiled exp, log, sin and their kin, against a wider type."""

import math

import numpy as np
import pytest

import tilestep as ts

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
EXACT |= {name: getattr(np, name) for name in ("expm1", "log1p", "sin", "cos", "arctan")}
EXACT |= {"erf": np.vectorize(math.erf), "softplus": lambda x: np.logaddexp(x, 0)}
ULPS = {"exp": 2, "log": 2} | dict.fromkeys(["expm1", "log1p", "sin", "cos", "arctan", "erf", "softplus"], 4)
types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@ts.kernel
def mapped(x, out, *, name):
    part = ts.span(ts.worker() * 4096, 4096)
    out[part] = getattr(ts, name)(x[part])


def computed(name, x):
    out = np.empty_like(x)
    mapped[ts.cdiv(len(x), 4096)](x, out, name=name)
    return out


def samples(dtype):
    """Of every size, subnormals too, and closely spaced where the functions bend, underflow and overflow."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anything = np.frombuffer(rng.bytes(200_000 * info.bits // 8), dtype)
    reach = -np.log(float(info.smallest_subnormal)) + 3
    ranges = [(-1, 1), (0.5, 2), (-20, 20), (-reach, reach), (0, float(info.tiny))]
    return np.concatenate([anything[np.isfinite(anything)], *(rng.uniform(*r, 100_000).astype(dtype) for r in ranges)])


def errors(name, dtype):
    """Absolute, and in units of the last place."""
    x = samples(dtype)
    with np.errstate(all="ignore"):
        found, exact = computed(name, x), EXACT[name](x.astype(np.longdouble if dtype == np.float64 else np.float64))
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    absolute = abs(found[finite] - exact[finite])
    return absolute, absolute / np.spacing(abs(rounded[finite]))


@types
@pytest.mark.parametrize("name", ULPS)
def test_accuracy(name, dtype):
    assert errors(name, dtype)[1].max() < ULPS[name]


@types
@pytest.mark.parametrize("name", ["power", "arctan2"])
def test_functions_of_two_numbers(backend, name, dtype):
    @ts.kernel
    def pairs(a, b, out):
        out[:, :] = getattr(ts, name)(a[:][:, None], b[:])

    special = np.array([0, 0.5, 1, 2, 3, 2**24, 1e30, np.inf, np.nan])
    x = np.concatenate([special, -special, np.random.default_rng(0).uniform(-9, 30, 300)]).astype(dtype)
    found = np.empty((len(x), len(x)), dtype)
    pairs(x, x, found)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x[:, None].astype(np.longdouble), x).astype(dtype)
    tolerance = 2e-13 if (name, dtype) == ("power", np.float64) else 3 * np.finfo(dtype).eps
    np.testing.assert_allclose(found, expected, tolerance, np.finfo(dtype).smallest_subnormal)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@types
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_activations_are_within_the_contract(name, dtype):
    absolute, ulps = errors(name, dtype)
    assert absolute.max() < (5e-7 if dtype == np.float32 else 1e-15)
    assert name == "sigmoid" or ulps.max() < 5


@types
def test_special_values(backend, dtype):
    huge, inf, nan = np.finfo(dtype).max, np.inf, np.nan
    x = np.array([-inf, -huge, -1000, 0, 1000, huge, inf, nan], dtype)
    np.testing.assert_array_equal(computed("sigmoid", x), [0, 0, 0, 0.5, 1, 1, 1, nan])
    np.testing.assert_array_equal(computed("tanh", x), [-1, -1, -1, 0, 1, 1, 1, nan])
    np.testing.assert_array_equal(computed("exp", x), [0, 0, 0, 1, inf, inf, inf, nan])
    for name in ("expm1", "log1p", "erf", "sin", "cos", "arctan", "softplus"):
        with np.errstate(all="ignore"):
            edges = np.array([*x, -1, np.pi, np.pi / 2], dtype)
            np.testing.assert_allclose(computed(name, edges), EXACT[name](edges), 4 * np.finfo(dtype).eps, err_msg=name)
    x = np.array([-inf, -1, -0.0, 0, 1, inf, nan], dtype)
    np.testing.assert_array_equal(computed("log", x), [nan, nan, -inf, -inf, 0, inf, nan])


@types
def test_activations_saturate_and_never_overshoot(dtype):
    x = samples(dtype)
    tanh, sigmoid = computed("tanh", x), computed("sigmoid", x)
    assert abs(tanh).max() == sigmoid.max() == 1
    assert sigmoid.min() == 0
    assert (tanh[abs(x) > 20] == np.sign(x[abs(x) > 20])).all()
    assert (sigmoid[x > 40] == 1).all()


@types
def test_exp_has_the_same_bits_where_subnormals_are_flushed(dtype):
    limits = np.finfo(dtype)
    ends = np.log([limits.tiny, limits.max], dtype=float) * 1.02
    x = np.array([*np.linspace(*ends, 50_000), -np.inf, np.inf, np.nan, limits.min, limits.max], dtype)
    expected, found = computed("exp", x), np.empty_like(x)
    ts.kernel(flush_subnormals=True)(mapped.__wrapped__)[ts.cdiv(len(x), 4096)](x, found, name="exp")
    is_flushed = (expected < 2 * limits.tiny) & (found == 0)
    np.testing.assert_array_equal(found[~is_flushed], expected[~is_flushed])

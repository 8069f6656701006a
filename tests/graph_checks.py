"""Runs a function of arrays in the three ways that must agree: folded, interpreted and compiled."""

import numpy as np

import tilestep as ts
import tilestep.graph as g
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout


def planner_for(function, precision=None, **options):
    def named(arrays):
        results = function(*arrays.values())
        return dict(enumerate(results)) if isinstance(results, list | tuple) else {0: results}

    return Planner(
        lambda inputs: g.build(lambda a: {f"y{k}": y for k, y in named(a).items()}, inputs, precision), **options
    )


def plan_for(planner, *arrays):
    return planner.plan({f"x{i}": Layout.of(x) for i, x in enumerate(arrays)})


def assert_close(results, expected, tolerance=2e-5):
    expected = expected if isinstance(expected, list | tuple) else [expected]
    assert len(results) == len(expected)
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert result.shape == wanted.shape
        if wanted.dtype.kind == "f":
            scale = max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(result.astype(float), wanted, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(result, wanted)


def check(function, arrays, expected, launches=None, folds=True, interpret=True, tolerance=2e-5):
    if folds:
        folded = function(*map(g.asarray, arrays))
        assert_close(
            [y.constant for y in (folded if isinstance(folded, list | tuple) else [folded])], expected, tolerance
        )
    if interpret:
        with ts.interpreted():
            assert_close(plan_for(planner_for(function), *arrays)(*arrays), expected, tolerance)
    plan = plan_for(planner_for(function), *arrays)
    assert_close(plan(*arrays), expected, tolerance)
    if launches is not None:
        assert len(plan.program.launches) == launches
    return plan


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)

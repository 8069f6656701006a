import numpy as np
import pytest
import torch

import tilestep as ts
from tilestep.ops.repeat_interleave import reference

CASES = [
    ((7,), [3, 0, 1, 300, 2, 0, 5], 0),
    ((3, 4), 2, None),
    ((3, 4, 5), [2], -2),
    ((2, 3, 70), [0, 4, 1], 1),
    ((1, 9001), 3, 0),
    ((3, 2), 0, 1),
    ((0, 2), [1, 2], 1),
    ((0, 2), 4, 0),
    ((), 3, None),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(("shape", "repeats", "axis"), CASES)
def test_matches_pytorch(backend, dtype, shape, repeats, axis):
    x = torch.zeros(shape, dtype=dtype, requires_grad=True)
    y = x.repeat_interleave(repeats if isinstance(repeats, int) else torch.tensor(repeats), axis)
    grad = torch.randint(-99, 99, y.shape, generator=torch.Generator().manual_seed(0)).to(dtype)  # sums are exact
    grad = grad * (1 + 2j) if dtype.is_complex else grad
    y.backward(grad)
    found = ts.repeat_interleave_gradient(grad, repeats, shape, axis)
    np.testing.assert_array_equal(found, x.grad.numpy(), strict=True)
    np.testing.assert_array_equal(reference.repeat_interleave_gradient(grad.numpy(), repeats, shape, axis), found)


@pytest.mark.parametrize("dtype", [ts.float16, ts.bfloat16])
@pytest.mark.parametrize("width", [1, 5])
def test_half_types_add_up_in_float32(dtype, width):
    found = ts.repeat_interleave_gradient(np.ones((8192, width), dtype), 4096, (2, width), 0)
    assert found.dtype == dtype and (found == 4096).all()


def test_a_long_run_stays_accurate():
    grad = np.full(1 << 20, 0.1, np.float32)
    np.testing.assert_allclose(ts.repeat_interleave_gradient(grad, len(grad), 1), grad.sum(dtype=float), rtol=1e-4)


@pytest.mark.parametrize("count", [1, 3])
def test_random_calls_match_the_reference(threads, count):
    threads(count)
    rng = np.random.default_rng(count)
    for _ in range(60):
        shape, axis = tuple(int(2 ** rng.uniform(0, 6)) for _ in range(3)), int(rng.integers(3))
        repeats = rng.integers(5, size=rng.choice([1, shape[axis]]))
        grad = np.asfortranarray(rng.standard_normal(np.empty(shape).repeat(repeats, axis).shape))
        out = np.full(shape, np.nan)
        ts.repeat_interleave_gradient(grad, repeats, shape, axis, out=out)
        np.testing.assert_allclose(out, reference.repeat_interleave_gradient(grad, repeats, shape, axis), atol=1e-12)


def test_bad_arguments():
    for error, message, args in [
        (TypeError, "grad has type int64", (np.ones(4, np.int64), 2, (2,))),
        (ValueError, r"grad has shape \(5,\); expected \(4,\)", (np.ones(5), 2, (2,))),
        (ValueError, r"repeats\[1\] is -1", (np.ones(4), [5, -1], (2,))),
        (ValueError, "no array can have", (np.ones(4), 2, (-2,))),
    ]:
        with pytest.raises(error, match=message):
            ts.repeat_interleave_gradient(*args)

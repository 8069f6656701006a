"""Tutorial 4: a fused layer norm.

Motive. Fusion is what a kernel of your own buys: the mean, the variance, the scale and the shift all happen while the
row is in cache. Helpers are plain Python functions, and Python's `if` picks a variant when the kernel is compiled.
"""

import timeit

import numpy as np

import tilestep as ts

# The kernel. An argument may be None, and 16-bit floats are widened so that the statistics are float32.


def normalised(x, eps):
    centred = x - x.mean(1, keepdims=True)
    return centred * (1 / ts.sqrt((centred * centred).mean(1, keepdims=True) + eps))


@ts.kernel
def layer_norm_rows(x, weight, bias, out, *, rows, eps):
    mine = ts.span(ts.worker() * rows, rows)
    y = normalised(x[mine, :].astype(ts.float32), eps) * weight[:]
    out[mine, :] = y if bias is None else y + bias[:]


def layer_norm(x, weight, bias, out, eps=1e-5):
    rows = 16 if x.shape[1] <= 256 else 1
    layer_norm_rows[ts.cdiv(len(x), rows)](x, weight, bias, out, rows=rows, eps=eps)


def check():
    rng = np.random.default_rng(0)
    for dtype, shape, tolerance in ((np.float32, (7, 771), 1e-5), (np.float16, (37, 50), 1e-2)):
        x, (weight, bias) = (rng.standard_normal(each).astype(dtype) for each in (shape, (2, shape[1])))
        exact, out = x.astype(np.float64), np.empty_like(x)
        exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5) * weight
        layer_norm(x, weight, bias, out)
        np.testing.assert_allclose(out, exact + bias, atol=tolerance)
        layer_norm(x, weight, None, out)
        np.testing.assert_allclose(out, exact, atol=tolerance)


def benchmark():
    import torch

    for shape in ((1, 128), (8, 768), (4096, 64), (256, 1024), (4096, 4096)):
        x, (weight, bias) = (np.random.default_rng(0).standard_normal(s, np.float32) for s in (shape, (2, shape[1])))
        tensor, scale, shift = map(torch.from_numpy, (x, weight, bias))
        number = max(1, 200_000 // x.size)
        calls = {  # both allocate their result
            "tilestep": lambda: layer_norm(x, weight, bias, np.empty_like(x)),  # noqa: B023
            "PyTorch": lambda: torch.layer_norm(tensor, scale.shape, scale, shift),  # noqa: B023
        }
        for name, call in calls.items():
            print(f"{shape!s:13} {name:8} {min(timeit.repeat(call, number=number, repeat=50)) / number * 1e6:9.1f} us")


if __name__ == "__main__":
    check()
    benchmark()

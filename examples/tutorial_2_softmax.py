"""Tutorial 2: softmax.

Motive. NumPy takes five passes over memory for a softmax, one for each operation. A kernel loads a row once, keeps it
in cache, and stores it once. Tile operations mean what NumPy's do, so the kernel is the formula.
"""

import timeit

import numpy as np

import tilestep as ts

# The kernel. A bare `:` takes the whole axis, so the kernel is compiled once for each row length.


@ts.kernel
def softmax_rows(x, out, *, rows):
    mine = ts.span(ts.worker() * rows, rows)
    block = x[mine, :]
    e = ts.exp(block - block.max(1, keepdims=True))
    out[mine, :] = e * (1 / e.sum(1, keepdims=True))


def softmax(x, out):
    rows = 16 if x.shape[1] <= 256 else 1  # short rows are taken several at a time
    softmax_rows[ts.cdiv(len(x), rows)](x, out, rows=rows)


def check():
    for shape in ((37, 10), (5, 1000)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32) * 10 + 500
        out = np.empty_like(x)
        softmax(x, out)
        e = np.exp(x.astype(np.float64) - x.max(1, keepdims=True))
        np.testing.assert_allclose(out, e / e.sum(1, keepdims=True), rtol=1e-6, atol=1e-30)


def benchmark():
    import torch

    for shape in ((1, 128), (8, 1000), (4096, 64), (256, 1024), (4096, 4096)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        out, number = np.empty_like(x), max(1, 200_000 // x.size)
        tensor, result = torch.from_numpy(x), torch.from_numpy(out)
        calls = {"tilestep": lambda: softmax(x, out), "PyTorch": lambda: torch.softmax(tensor, 1, out=result)}  # noqa: B023
        for name, call in calls.items():
            print(f"{shape!s:13} {name:8} {min(timeit.repeat(call, number=number, repeat=50)) / number * 1e6:9.1f} us")


if __name__ == "__main__":
    check()
    benchmark()

"""Tutorial 3: a matrix product.

Motive. A product is fast when each number that is loaded is used many times. The kernel chooses blocks that stay in
cache, and the compiler chooses the registers. The loop along the shared axis runs at run time, so what it carries from
pass to pass is a `ts.var`.
"""

import timeit

import numpy as np

import tilestep as ts

# The kernel. Products ignore what lies beyond an array's edge, so ragged sizes need no masks.


@ts.kernel
def matmul_blocks(a, b, out, *, m, n, k):
    rows, columns = ts.span(ts.worker(0) * m, m), ts.span(ts.worker(1) * n, n)
    total = ts.var(ts.zeros((m, n)))
    for start in ts.range(0, a.shape[1], k):
        depth = ts.span(start, k)
        total += a[rows, depth] @ b[depth, columns]
    out[rows, columns] = total


def matmul(a, b, out):
    m, n = (128, 256) if len(a) < 512 else (256, 256)
    matmul_blocks[ts.cdiv(len(a), m), ts.cdiv(b.shape[1], n)](a, b, out, m=m, n=n, k=256)


def check():
    rng = np.random.default_rng(0)
    for dtype in (ts.float32, ts.bfloat16):  # either way the sums are float32
        a, b = rng.standard_normal((200, 300)).astype(dtype), rng.standard_normal((300, 270)).astype(dtype)
        out = np.empty((200, 270), np.float32)
        matmul(a, b, out)
        np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


def benchmark():
    sizes = [np.random.default_rng(0).standard_normal((3, n, n), np.float32) for n in (256, 512, 1024, 2048)]
    for name, product in (("tilestep", matmul), ("NumPy", np.matmul)):  # in turn: BLAS threads spin after a call
        for a, b, out in sizes:
            seconds = min(timeit.repeat(lambda: product(a, b, out), number=1, repeat=2**25 // a.size + 2))  # noqa: B023
            print(f"{len(a):5} {name:8} {2 * len(a) ** 3 / seconds / 1e9:6.0f} GFLOP/s")


if __name__ == "__main__":
    check()
    benchmark()

"""Tutorial 1: a first kernel.

Motive. A kernel is a Python function that each worker of a grid runs once. A worker loads tiles, computes and stores.
Here each takes one tile of two arrays and ORs them. Tiles stop at the arrays' edges, so any size works.
"""

import timeit

import numpy as np

import tilestep as ts

# The kernel. Arguments given by position are arrays; those given by keyword are compile-time constants.


@ts.kernel
def or_tiles(a, b, out, *, rows, columns):
    tile = ts.span(ts.worker(0) * rows, rows), ts.span(ts.worker(1) * columns, columns)
    out[tile] = a[tile] | b[tile]


def bitwise_or(a, b, out, rows=64, columns=64):
    or_tiles[ts.cdiv(a.shape[0], rows), ts.cdiv(a.shape[1], columns)](a, b, out, rows=rows, columns=columns)


def check():
    rng = np.random.default_rng(0)
    cases = [(np.int16, (64, 64), (64, 64)), (np.int32, (16, 256), (16, 256)), (np.int16, (70, 131), (64, 64))]
    for dtype, shape, tile in cases:
        a, b, out = rng.integers(0, 1 << 15, (3, *shape), dtype)
        bitwise_or(a, b, out, *tile)
        np.testing.assert_array_equal(out, a | b)


def benchmark():
    for size in (64, 2048):
        a, b, out = np.ones((3, size, size), np.int16)
        calls = {"tilestep": lambda: bitwise_or(a, b, out, 8, size), "NumPy": lambda: np.bitwise_or(a, b, out)}  # noqa: B023
        for name, call in calls.items():
            print(f"{size} x {size}  {name:8} {min(timeit.repeat(call, number=20, repeat=10)) / 20 * 1e6:9.1f} us")


if __name__ == "__main__":
    with ts.interpreted():  # slow, but it reports stray accesses and races at the line that makes them
        check()
    check()
    benchmark()

"""The machine's measured limits, each as the shortest time in which a row's work could be done."""

from functools import cache, partial

import numpy as np

from tilestep.bench.peers import blas_threads
from tilestep.bench.problem import Problem
from tilestep.bench.race import samples, settle


@cache
def flop_rate(threads: int) -> float:
    """Float32 operations per second: the best that NumPy's product of large matrices reaches."""
    size = 1536
    a, out = np.ones((size, size), np.float32), np.empty((size, size), np.float32)
    with blas_threads(threads):
        settle()
        return 2 * size**3 / min(samples(partial(np.matmul, a, a.copy(), out=out), 0.5))


def recurrent_time(problem: Problem, threads: int) -> float:
    """The limit for a forward pass."""
    return problem.flops / flop_rate(threads)


def fill_time(size: int) -> float:
    """The limit for writing `size` bytes: one thread filling memory that is already mapped."""
    settle()
    return min(samples(partial(np.zeros(size, np.uint8).fill, 1), 0.05))

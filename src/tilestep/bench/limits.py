"""The machine's measured limits, each as the shortest time in which a row's work could be done."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

import tilestep as ts
from tilestep.backends.cpu.target import host
from tilestep.bench.problem import Problem
from tilestep.bench.race import samples, settle
from tilestep.bench.workloads import GATES
from tilestep.runtime.arrays import aligned_empty

_PASSES = 200_000
_BLOCK_ROWS, _BLOCK_WIDTH = 32, 64


@ts.kernel
def _multiply_add(out: ts.Tensor, passes: ts.Tile) -> None:
    """Twelve independent chains, all in registers."""
    factor = out[ts.worker(), 0]
    chains = [ts.var(out[ts.worker(), i]) for i in range(12)]
    for _ in ts.range(passes):
        for chain in chains * 2:
            chain.set(ts.fma(factor, factor, chain))
    for i, chain in enumerate(chains):
        out[ts.worker(), i] = chain


@ts.kernel(checked=False)
def _read(data: ts.Tensor, out: ts.Tensor, passes: ts.Tile) -> None:
    """To and fro, which finds the most still in the caches."""
    blocks, total = data.shape[1], ts.var(ts.zeros(_BLOCK_WIDTH, ts.int32))
    for turn in ts.range(passes):
        for i in ts.range(blocks):
            total += data[ts.worker(), ts.where(turn % 2 == 0, i, blocks - 1 - i)].max(0)
    out[ts.worker()] = total


def _best(call: Callable[[], object], threads: int) -> float:
    before = ts.get_num_threads()
    ts.set_num_threads(threads)
    try:
        call()
        settle()
        return min(samples(call, 0.05))
    finally:
        ts.set_num_threads(before)


@cache
def flop_rate(threads: int) -> float:
    """Float32 operations per second."""
    out = np.zeros((threads, 12, host().lanes), np.float32)
    return 4 * out.size * _PASSES / _best(partial(_multiply_add[threads], out, _PASSES), threads)


@cache
def read_time(size: int, threads: int) -> float:
    """For the threads to read `size` bytes between them, over and over."""
    blocks = max(1, size // (threads * _BLOCK_ROWS * _BLOCK_WIDTH * 4))
    data = aligned_empty((threads, blocks, _BLOCK_ROWS, _BLOCK_WIDTH), ts.int32)
    data[...] = 1
    passes, out = max(4, (1 << 26) // data.nbytes), np.empty((threads, _BLOCK_WIDTH), np.int32)
    return _best(partial(_read[threads], data, out, passes), threads) / passes * size / data.nbytes


def recurrent_time(problem: Problem, threads: int) -> float:
    """The limit for a forward pass: a step can go no faster than its arithmetic, or than its weights can be read."""
    shape, arithmetic = problem.shape, problem.flops / flop_rate(threads)
    if shape.steps == 1:
        return max(arithmetic, read_time(shape.matrix_elements * problem.x.itemsize, threads))
    hidden = GATES[shape.cell] * shape.hidden**2
    recurrences = shape.layers * shape.directions
    share = hidden * recurrences / shape.matrix_elements
    reading = shape.steps * recurrences * read_time(hidden * problem.x.itemsize, threads)
    return arithmetic * (1 - share) + max(arithmetic * share, reading)


def fill_time(size: int) -> float:
    """The limit for writing `size` bytes: one thread filling memory that is already mapped."""
    settle()
    return min(samples(partial(np.zeros(size, np.uint8).fill, 1), 0.05))

"""Mistakes found while a kernel runs."""

import linecache
from contextlib import contextmanager

import numpy as np
import pytest
from language.guarded import guarded_copy

import tilestep as ts


@contextmanager
def reported(words):
    with pytest.raises(ts.KernelError, match=words) as caught:
        yield
    assert linecache.getline(*caught.value.where).strip().endswith("# here")


@ts.kernel
def touch(x, at, out, *, way):
    key = {"scalar": at[0], "span": ts.span(at[0], 20, 1 + at[0] % 2), "tile": at[0] + ts.zeros(20, ts.int64)}[way[0]]
    if way[1] == "read":
        out[0] = x[key].sum()  # here
    elif way[1] == "write":
        x[key] = 1  # here
    else:
        x.add_at(key, 1)  # here


@pytest.mark.parametrize("how", ["read", "write", "add"])
@pytest.mark.parametrize("index", ["scalar", "span", "tile"])
def test_out_of_bounds(backend, index, how):
    x = guarded_copy(np.zeros(8, np.int32))
    for at in (8, -1, 1 << 40, (1 << 63) - 1, -(1 << 63), *[7] * (index == "span")):
        with reported("`x`.* out of bounds"):
            touch(x, np.array([at]), np.zeros(1, int), way=(index, how))
    assert not x.any()


def test_a_span_past_the_edge_is_empty(backend):
    @ts.kernel
    def clear(x, at):
        x[ts.span(at, 16)] = 0

    x = guarded_copy(np.ones(8))
    for at in (8, 9, 1 << 40, (1 << 63) - 1):
        clear(x, at)
    assert x.all()


def test_a_failed_check_raises_the_chosen_error(backend):
    @ts.kernel
    def positive(x):
        ts.check(x[ts.span(0, 8)] > 0, 'x must be "positive"\n', ValueError)
        ts.check(x[0] < 9, "too large")  # here
        x[0] = 5

    x = np.array([1, 1, 0])
    with pytest.raises(ValueError, match='x must be "positive"'):
        positive(x)
    assert x[0] == 1
    positive(x[:2])
    with reported("too large"):
        positive(x + 9)


def test_reading_unwritten_scratch():
    @ts.kernel
    def half_written(x):
        spare = ts.scratch(4, x.dtype)
        spare[0:2] = 1
        x[:] = spare[:]  # here

    with ts.interpreted(), reported("nothing has written"):
        half_written(np.zeros(4))


def test_reading_an_unwritten_temporary():
    @ts.kernel
    def copy(source, out):
        out[:] = source[:]  # here

    program = ts.Program()
    program.launch(copy, 1, program.temporary([4], ts.int8), program.output("out", [4], ts.int8))
    with ts.interpreted(), reported("nothing has written"):
        ts.Plan(program)()


def two_writers(x):
    x[0] = ts.worker()


def reader_and_writer(x):
    x[ts.worker()] = 1
    x[4 + ts.worker()] = x[1]


def adder_and_writer(x):
    with ts.when(ts.worker() == 0):
        x[0] = 0
    x.add_at(0, 1)


def second_barrier_missing(x):
    for i in ts.range(2):
        x[ts.worker()] = i
        ts.barrier()
        x[4 + ts.worker()] = x[ts.span(0, 2)].sum() + 0 * i


def barrier_of_another_gang(x):
    me = ts.worker(0) + 2 * ts.worker(1)
    x[me] = 1
    ts.barrier(axis=0)
    with ts.when(me == 0):
        x[4] = x[2]


@pytest.mark.parametrize(
    "body", [two_writers, reader_and_writer, adder_and_writer, second_barrier_missing, barrier_of_another_gang]
)
def test_races(body):
    with ts.interpreted(), pytest.raises(ts.KernelError, match="races with worker") as caught:
        ts.kernel(body)[2, 1 + (body is barrier_of_another_gang)](np.zeros(8, int))
    assert caught.value.where.line > body.__code__.co_firstlineno


def test_a_race_through_overlapping_arguments():
    @ts.kernel
    def shift(x, out):
        out[ts.worker()] = x[ts.worker()]  # here

    x = np.zeros(5)
    with ts.interpreted():
        shift[4](x[:4], x[:4])
        with reported("races"):
            shift[4](x[1:], x[:4])


def test_a_skipped_barrier_is_a_deadlock_but_hangs_nothing():
    @ts.kernel
    def uneven(x):
        with ts.when(ts.worker() > 0):
            ts.barrier()  # here
        x[ts.worker()] = 1

    x = np.zeros(3)
    uneven[3](x)
    assert x.all()
    with ts.interpreted(), reported(r"deadlock: worker \(0, 0, 0\)"):
        uneven[3](x)

"""Mistakes found while tracing. Each is refused at the line marked `here`, and ordinary code is not refused."""

import linecache
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import tilestep as ts

MISTAKES, ORDINARY = [], []


def refused(words):
    return lambda body: MISTAKES.append(pytest.param(body, words, id=body.__name__))


def gives(value):
    return lambda body: ORDINARY.append(pytest.param(body, value, id=body.__name__))


@refused("previous pass")
def carried_by_assignment(x):
    h = x[0]
    for _ in ts.range(4):
        h = ts.tanh(h)  # here
    x[0] = h


@refused("previous pass")
def carried_and_never_read_again(x):
    h = x[0]
    for i in ts.range(4):
        h = h + 1  # here
        x[i] = h


@refused("previous pass")
def carried_from_a_python_number(x):
    total = 0
    for i in ts.range(4):
        total += x[i]  # here


@refused("previous pass")
def variable_rebound(x):
    h = ts.var(x[0])
    for _ in ts.range(4):
        h = h * 2  # here


@refused("previous pass")
def carried_in_an_attribute(x):
    state = SimpleNamespace(h=x[0])
    for _ in ts.range(4):
        state.h = state.h + 1  # here


@refused("previous pass")
def carried_by_a_closure(x):
    h = x[0]

    def step():
        nonlocal h
        h = h + 1  # here

    for _ in ts.range(4):
        step()


@refused("previous pass")
def carried_across_an_inner_loop(x):
    state = {"h": x[0]}
    for i in ts.range(4):
        for j in ts.range(2):
            x[j] = state["h"]  # here
        state["h"] = x[i]


@refused("previous pass")
def delay_line(x):
    state = SimpleNamespace(line=deque([x[0]] * 3))
    for i in ts.range(4):
        state.line.append(x[i])
        x[i] = state.line.popleft()  # here


@refused("keeps tiles")
def long_delay_line(x):
    line = [0.0] * 100
    for i in ts.range(4):  # here
        line.append(x[i])
        x[i] = line.pop(0)


@refused("keeps tiles")
def list_of_results(x):
    results = []
    for i in ts.range(4):  # here
        results.append(x[i])


@refused("previous pass")
def python_sum(x):
    x[0] = sum(x[i] for i in ts.range(4))  # here


@refused("Python changes")
def counter_used_inside(x):
    for count, i in enumerate(ts.range(4)):
        x[i] = count  # here


@refused("`count` is assigned")
def counter_used_afterwards(x):
    count = 0
    for _ in ts.range(4):  # here
        count += 1
    x[0] = count


@refused("'count' of `state`")
def counter_in_an_attribute(x):
    state = SimpleNamespace(count=0)
    for _ in ts.range(4):  # here
        state.count += 1
    x[0] = state.count


@refused("Python changes")
def buffers_swapped(x):
    front, back = x, ts.scratch(4, x.dtype)
    for i in ts.range(4):
        back[i] = front[i]  # here
        front, back = back, front


@refused("`scale` is assigned")
def number_assigned_in_a_branch(x):
    scale = 1

    def scaled():
        return x[0] * scale

    with ts.when(x[0] > 0):  # here
        scale = 2
    x[0] = scaled()


@refused("of `pair`")
def item_assigned_in_a_branch(x):
    pair = [x[0], x[1]]
    with ts.when(x[0] > 0):  # here
        pair[0] = pair[1]
    x[0] = pair[0]


@refused("has ended")
def tile_made_in_a_branch(x):
    y = x[0]
    with ts.when(y > 0):
        y = -y
    x[0] = y  # here


@refused("ts.when")
def python_if(x):
    if x[0] > 0:  # here
        x[0] = 1


@refused("ts.maximum")
def python_max(x):
    x[0] = max(x[0], 0)  # here


@refused("ts.range")
def python_range(x):
    for i in range(x.shape[0]):  # here
        x[i] = 0


@refused("cannot leave a ts.range")
def break_from_a_loop(x):
    for i in ts.range(4):  # here
        x[i] = 0
        break


@refused("cannot leave a run-time branch")
def continue_from_a_branch(x):
    for i in ts.range(4):
        with ts.when(i == 2):
            x[i] = 1
            continue  # here
        x[i] = 0


@refused("cannot leave a run-time branch")
def return_from_a_branch(x):
    with ts.when(
        x[0] > 0,
    ):
        x[0] = 1
        return  # here
    x[0] = 2


@refused("directly follow")
def stray_otherwise(x):
    with ts.when(x[0] > 0):
        x[0] = 1
    ts.barrier()
    with ts.otherwise():  # here
        x[0] = 2


@refused("takes a scalar")
def branch_on_a_tile(x):
    with ts.when(x[:] > 0):  # here
        x[0] = 1


@refused("do not broadcast")
def shapes_differ(x):
    x[0:2] + x[0:3]  # here


@refused(r"\(M, K\) and \(K, N\)")
def product_of_unequal_vectors(x):
    x[:] @ x[1:]  # here


@refused("lose information")
def float_into_integer_variable(x):
    total = ts.var(0)
    total += x[0]  # here


@refused("2 indices")
def too_many_indices(x):
    x[0, 0]  # here


@refused("ts.scratch")
def run_time_index_into_a_tile(x):
    x[:][ts.worker()]  # here


@refused("load a tile")
def arithmetic_on_a_tensor(x):
    ts.exp(x)  # here


@refused("ts function")
def numpy_function(x):
    np.asarray(x[:])  # here


@refused("Python number is needed")
def run_time_tile_size(x):
    ts.zeros(x.shape[0])  # here


@refused("must be an integer")
def float_index(x):
    x[x[0]]  # here


@refused("not a str")
def text_in_a_slice(x):
    x["a"]  # here


@refused("valid region")
def reshape_of_a_ragged_tile(x):
    x[ts.span(0, 6)].reshape(2, 3)  # here


@refused("same workers")
def two_kinds_of_barrier(x):
    ts.barrier()
    ts.barrier(axis=0)  # here


@refused("16,777,216 elements")
def tile_too_large(x):
    ts.zeros((1 << 13, 1 << 12))  # here


@refused("bytes at most")
def scratch_too_large(x):
    ts.scratch((1 << 20, 1 << 20))  # here


@refused("50,000 operations")
def unrolled_too_far(x):
    y = x[0]
    while True:
        y = y * y  # here


@refused("32 deep")
def nested_too_deep(x):
    def deeper():
        with ts.when(x[0] > 0):  # here
            deeper()

    deeper()


@gives(10)
def variable_carries_state(x):
    total = ts.var(0.0)
    for i in ts.range(x.shape[0]):
        total += x[i]
    x[0] = total


@gives(400)
def total_is_wider_than_its_terms(x):
    total = ts.var(0)
    for _ in ts.range(4):
        total += ts.full((), 100, ts.int8)
    x[0] = total


@gives(4)
def numpy_integers_and_empty_slices(x):
    x[0] = x[np.int64(-1)] + x[3:3].sum()


@gives(4)
def loops_at_the_ends_of_int64(x):
    passes, far = ts.var(0), (2**63 - 5) + x.shape[0]
    for start, stop, step in ((far - 9, far, 7), (9 - far, -far, -7)):
        for _ in ts.range(start, stop, step):
            passes += 1
            ts.check(passes < 9, "the index has wrapped")
    x[0] = passes


@gives(1 + 3 * 4 + 2)
def python_names_are_reused(x):
    for k in range(5):
        size, y = k, x[0]
    for i in ts.range(3):
        size = 2
        for k in range(size):
            y = sum([x[0] * 0 + size for _ in range(k + 1)][:1])
            x[0] += y
        with ts.when(i == 1):
            for k in range(2):
                x[0] += k + 0.5
    for i in range(2):
        x[i + 1] = 0


@gives(7)
def constants_made_in_a_loop(x):
    for _ in ts.range(2):
        ones, ramp = ts.full(4, 1), ts.arange(4)
        x[0] += (ones * ramp).max()


@gives(2)
def python_jumps_inside_a_branch(x):
    with ts.when(x[0] > 0):
        for k in range(9):
            if k:
                break
            x[0] += 1

        def helper():
            return x[0]

        x[0] = helper()


@gives(5)
def branch_left_empty_by_a_constant(x, wanted=False):
    with ts.when(x[0] > 0):
        if wanted:
            x[0] = 0
    x[0] = 5


@gives(3)
def span_keeps_the_value_a_variable_had(x):
    at = ts.var(0)
    first = ts.span(at, 2)
    at += 2
    x[0] = x[first].sum()


@gives(4)
def loop_in_a_generator(x):
    def elements():
        for i in ts.range(4):
            yield x[i]

    highest = ts.var(x[0])
    for element in elements():
        highest.set(ts.maximum(highest, element))
    x[0] = highest


@gives(61)
def many_branches_beside_an_idle_variable(x):
    idle, busy = ts.var(x[0]), ts.var(0.0)
    for _ in range(60):
        with ts.when(x[1] > 0):
            busy += 1
    x[0] = idle + busy


@gives(1)
def branch_that_folds_away_late(x):
    flag = ts.var(0)
    for _ in ts.range(x.shape[0]):
        one = ts.var(1)
        for _ in ts.range(x.shape[0]):
            one *= 1
        flag *= one
    with ts.when(flag > 0):
        x[0] = 9


@pytest.mark.parametrize(("body", "words"), MISTAKES)
def test_refused_at_the_authors_line(body, words):
    with pytest.raises(ts.KernelError, match=words) as caught:
        ts.kernel(body)(np.ones(4))
    line = linecache.getline(*caught.value.where).strip()
    assert line.endswith("# here")
    assert line in str(caught.value)


@pytest.mark.parametrize(("body", "value"), ORDINARY)
def test_ordinary_code_runs(backend, body, value):
    x = np.arange(1.0, 5)
    ts.kernel(body)(x)
    assert x[0] == value


def test_a_returned_value_is_refused_at_the_kernel():
    with pytest.raises(ts.KernelError, match="returned a value") as caught:
        ts.kernel(lambda x: x[0])(np.ones(4))
    assert caught.value.where.file == __file__


def test_a_tile_cannot_outlive_its_kernel():
    kept = []
    ts.kernel(lambda x: kept.append(x[0]))(np.ones(4))
    with pytest.raises(ts.KernelError, match="only inside"):
        kept[0] + 1
    with pytest.raises(ts.KernelError, match="another kernel"):
        ts.kernel(lambda x: x.add_at(0, kept[0]))(np.ones(4))


def test_a_long_expression_needs_no_deep_recursion(backend):
    @ts.kernel
    def chain(x):
        y, n = x[ts.span(0, 4)], x.shape[0]
        for k in range(1200):
            y, n = y + 1, ts.minimum(n, x.shape[0] + k)
        x[ts.span(0, 4, n)] = y

    x = np.zeros(4, np.int32)
    chain(x)
    assert (x == 1200).all()

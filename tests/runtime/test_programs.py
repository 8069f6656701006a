"""Branches, loops, the placing of temporaries, and timings."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilestep as ts
from tilestep.ir.symbols import Record
from tilestep.runtime.placement import place
from tilestep.runtime.threads import RUNTIME


@ts.kernel
def affine(x, out, scale, shift):
    out[0] = x[0] * scale + shift


@ts.kernel
def remainder_differs(x, flag, divisor, remainder):
    flag[0] = x[0] % divisor != remainder


@ts.kernel
def halve(x):
    x[0] = x[0] // 2


def collatz():
    program = ts.Program()
    x, steps = program.input("x", [1], ts.int64), program.output("steps", [1], ts.int64)
    n, going = program.temporary([1], ts.int64), program.temporary([1], ts.bool_)
    program.launch(affine, 1, x, n, 1, 0)
    program.launch(affine, 1, x, steps, 0, 0)
    program.launch(remainder_differs, 1, n, going, 1 << 62, 1)
    with program.repeat_while(going):
        odd, copy = program.temporary([1], ts.bool_), program.temporary([1], ts.int64)
        program.launch(remainder_differs, 1, n, odd, 2, 0)
        with program.when(odd):
            program.launch(affine, 1, n, copy, 3, 1)
            program.launch(affine, 1, copy, n, 1, 0)
        with program.otherwise():
            program.launch(halve, 1, n, label="the even case")
        program.launch(remainder_differs, 1, n, going, 1 << 62, 1)
        late = program.temporary([1], ts.int64)  # it must not take the place of n, which the next pass reads
        program.launch(affine, 1, steps, late, 1, 1)
        program.launch(affine, 1, late, steps, 1, 0)
    return program


def test_branches_and_loops(backend):
    plan = ts.Plan(collatz())
    assert [plan(np.array([n]))[0].item() for n in (1, 2, 6, 27)] == [0, 1, 8, 111]


def test_misplaced_branches_are_refused():
    program = ts.Program()
    flag, x = program.input("flag", [], ts.bool_), program.input("x", [1], ts.int64)
    with pytest.raises(TypeError, match=r"the flag is int64\[1\]"), program.when(x):
        pass
    with program.when(flag):
        pass
    program.launch(halve, 1, x)
    with pytest.raises(ValueError, match="directly follow"), program.otherwise():
        pass


def test_ctrl_c_ends_an_endless_loop(python):
    script = """
program = ts.Program()
with program.repeat_while(program.input("flag", [], ts.bool_)):
    pass
plan = ts.Plan(program)
threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
try:
    plan(np.array(True))
except KeyboardInterrupt:
    print("stopped")
"""
    assert python(script) == "stopped"


def test_ctrl_c_ends_a_row_of_launches_that_are_each_too_short_to_look_for_it(python):
    script = """
@ts.kernel
def busy(done, x, passes):
    for _ in ts.range(passes):
        x[0] = ts.sqrt(x[0] + 1)
    done[0] += 1

def interrupt():
    while not done[0]:
        time.sleep(0.001)
    signal.raise_signal(signal.SIGINT)

program, done = ts.Program(), np.zeros(1)
for _ in range(250):
    program.launch(busy, 1, *program.inputs or [program.input(name, [1], ts.float64) for name in "ab"], 1 << 20)
plan = ts.Plan(program)
threading.Thread(target=interrupt).start()
try:
    plan(done, np.zeros(1))
except KeyboardInterrupt:
    print(done[0] < 250)
"""
    assert python(script) == "True"


def test_each_launch_is_timed():
    timings = ts.Plan(collatz()).profile(np.array([64]), seconds=0.002)
    assert [timing.label for timing in timings if timing.kernel == "halve"] == ["the even case"]
    assert [i for i, timing in enumerate(timings) if not timing.seconds] == [4, 5]  # the odd case


uses = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11), st.booleans()), max_size=25)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=12, max_size=12), uses, st.integers(0, 99))
def test_temporaries_in_use_together_never_overlap_at_any_size(sizes, uses, later):
    record, program = Record([7]), ts.Program()
    buffers = [program.temporary([a * record.roots[0] + b], ts.int64) for a, b in sizes]
    times, now = {}, 0
    for a, b, alongside in uses:
        program.launch(affine, 1, buffers[a], buffers[b], 1, 0, alongside=alongside)
        now += not alongside
        for i in (a, b):
            times[i] = times.get(i, (now,))[0], now
    guards = len([step for step in record.replay.steps if step.is_guard])
    placement = place(program)
    assert guards == len([step for step in record.replay.steps if step.is_guard])
    slots = record.replay([later])

    def value(number):
        return number if type(number) is int else slots[number.slot]

    spans = {}
    for i in times:
        start = value(placement.starts[buffers[i].allocation])
        spans[i] = start, start + 8 * (sizes[i][0] * later + sizes[i][1])
        assert spans[i][1] <= value(placement.nbytes)
    for i, j in itertools.combinations(times, 2):
        if times[i][0] <= times[j][1] and times[j][0] <= times[i][1]:
            assert min(spans[i][1], spans[j][1]) <= max(spans[i][0], spans[j][0])


def test_a_long_chain_needs_two_temporaries():
    program = ts.Program()
    x = program.input("x", [1], ts.int64)
    for _ in range(3000):
        program.launch(affine, 1, x, x := program.temporary([128], ts.int64), 1, 1)
    program.launch(affine, 1, x, program.output("y", [1], ts.int64), 1, 0)
    plan = ts.Plan(program)
    assert plan(np.array([5]))[0].item() == 3005
    assert plan.workspace_bytes == 2 * 1024 + 128


def test_a_hosted_plan_needs_its_framework(monkeypatch):
    monkeypatch.setattr(RUNTIME, "host", [0] * len(RUNTIME.host))
    with pytest.raises(ValueError, match=r"import tilestep\.torch"):
        ts.Plan(ts.Program(), hosted=True)

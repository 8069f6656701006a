"""A plan that is replayed for a new length has the table that building it afresh would give."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilestep as ts
from tilestep.ir.symbols import Record
from tilestep.ir.types import dense_strides
from tilestep.ops.recurrent import Form, Operation, cells, new_program, step_axes
from tilestep.runtime.lengths import Described, plan_for_length
from tilestep.runtime.memo import PlanCache

BATCH, HIDDEN = 5, 8


def test_a_record_holds_only_while_its_guards_do():
    record = Record([10, 3])
    a, b = record.roots
    result = max(a, 2 * b) // b - a % 4
    assert record.replay([21, 5])[result.slot] == 3
    assert record.replay([9, 5]) is None
    assert list(range(b)) == [0, 1, 2] and f"{a:3} {(a,)}" == " 10 (10,)"
    assert record.replay([21, 5]) is None
    assert record.replay([21, 3])[result.slot] == 6
    with pytest.raises(TypeError, match="unhashable"):
        hash(a)


bounds = st.none() | st.integers(-9, 9)


@given(st.integers(0, 7), st.integers(0, 7), bounds, bounds, st.sampled_from([None, 1, 2, 3, -1, -2]))
def test_a_view_is_numpys_at_any_size_that_its_record_admits(first, later, start, stop, step):
    record, key = Record([first]), slice(start, stop, step)
    view = ts.Program().input("x", record.roots, np.uint8).view(key)
    for size in (first, later):
        if slots := record.replay([size]):
            offset, count = (n if type(n) is int else slots[n.slot] for n in (view.offset, *view.shape))
            assert [offset + i * view.strides[0] for i in range(count)] == list(range(size))[key]
    assert record.replay([first])


@pytest.mark.parametrize("phase", ["inference", "forward", "backward"])
@pytest.mark.parametrize("kind", ["whole", "batch_first", "lengths", "packed", "recompute"])
def test_replayed_tables(phase, kind):
    form = Form(cells.gru, batch_first=kind == "batch_first", recompute=kind == "recompute")
    packed, families, built, rng = BATCH if kind == "packed" else None, PlanCache(), [], np.random.default_rng(0)

    def described(shape, dtype=ts.float32):
        return Described(dtype, shape, dense_strides(shape))

    def build(inputs):
        program = new_program(inputs)
        getattr(Operation(program, form, packed), f"add_{phase}")(*[("x", "w_ih", "w_hh")] * (phase == "backward"))
        return program

    def counted(inputs):
        built.append(inputs)
        return build(inputs)

    for steps in [*rng.integers(130, 250, 40).tolist(), 0, 1, 2, 3, 9, 5000, 7000]:
        leading = (BATCH, steps) if form.batch_first else (steps, BATCH)
        leading = (int(steps * rng.uniform(2, BATCH)),) if packed else leading
        inputs = {"x": described((*leading, 3)), "w_ih": described((3 * HIDDEN, 3))}
        inputs["w_hh"] = described((3 * HIDDEN, HIDDEN))
        if kind in ("packed", "lengths"):
            inputs["batch_sizes" if packed else "lengths"] = described((steps if packed else BATCH,), ts.int64)
        if phase == "backward":
            tape = Operation(new_program(inputs), form, packed).training().tape_size
            inputs |= {"dy": described((*leading, HIDDEN)), "tape": described((tape,))}
        plan = plan_for_length(families, None, inputs, step_axes(form.cell, inputs, form.batch_first), counted)
        fresh = ts.Plan(build(inputs))
        np.testing.assert_array_equal(plan._table, fresh._table)
        np.testing.assert_array_equal(ts.Plan(plan.program)._table, fresh._table)
        assert str(plan) == str(fresh)
    assert len(built) <= 24 or form.recompute  # whose many short stretches each have a schedule for their length


def test_a_step_of_zero_is_refused():
    with pytest.raises(ValueError, match="step cannot be zero"):
        ts.Program().input("x", [4], np.uint8).view(slice(0, 4, 0))


def test_a_replayed_plan_keeps_its_schedule_and_not_its_stack(threads):
    threads(2)
    names = [f"weight_{kind}_l{layer}" for kind in ("ih", "hh") for layer in range(3)]
    stack = ts.GRU.from_weights(dict.fromkeys(names, np.zeros((192, 64), np.float32)))
    _, plan = (stack.plan(np.zeros((steps, 1, 64), np.float32)) for steps in (200, 201))
    gone = weakref.ref(stack)
    del stack
    assert gone() is None
    threads(1)
    assert "pipeline" in str(plan)

"""Placement and synchronisation, and the simulator's power to find fault with them."""

import json

import numpy as np
import pytest
from ascend.cases import CASES

import tilestep as ts
from tilestep.backends.ascend import code
from tilestep.backends.ascend.chips import ALIGNMENTS, CHIPS, Pipe
from tilestep.backends.ascend.hazards import Hazard
from tilestep.export.ascend import to_ascend


def lowered(name, chip="910B", cores=1):
    case = CASES[name](cores)
    return case, to_ascend(case.program, chip, cores=cores)


def flags(kernel):
    return [statement for statement in code.walk(kernel.body) if isinstance(statement, code.Flag)]


def remove(kernel, unwanted):
    for block in [kernel.body, *(block for each in code.walk(kernel.body) for block in code.blocks_of(each))]:
        block[:] = [statement for statement in block if not unwanted(statement)]


def between(source, target):
    return lambda s: isinstance(s, code.Flag) and (s.source, s.target) == (source, target)


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("bitwise_or-int32_split", Pipe.V, Pipe.MTE2),
        ("bitwise_or-int32_split", Pipe.MTE3, Pipe.V),
        ("matmul-float16", Pipe.MTE1, Pipe.CUBE_MTE2),
        ("matmul-float16", Pipe.M, Pipe.MTE1),
        ("matmul-float16", Pipe.M, Pipe.FIX),
        ("gru-float32", Pipe.MTE3, Pipe.CUBE_MTE2),
        ("gru-float32", Pipe.FIX, Pipe.MTE2),
    ],
)
def test_missing_flags_are_caught_across_passes_and_between_cores(name, source, target):
    case, plan = lowered(name)
    remove(plan.kernels[-1], between(source, target))
    with pytest.raises(Hazard, match="missing flag"):
        plan.simulate(*case.inputs)


def test_without_its_flag_a_pipeline_really_overtakes():
    case, plan = lowered("bitwise_or-int32_split")
    remove(plan.kernels[0], between(Pipe.MTE2, Pipe.V))
    with pytest.raises(Hazard, match=r"tutorial_1_or.py:\d+: missing flag from MTE2 to V: TOR"):
        plan.simulate(*case.inputs)
    plan.simulate(*case.inputs, checks=False)
    assert (case.inputs[2] != case.expected[0]).any()


def test_removing_any_one_flag_is_caught():
    for victim in range(len(flags(lowered("bitwise_or-int32_split")[1].kernels[0]))):
        case, plan = lowered("bitwise_or-int32_split")
        flag = flags(plan.kernels[0])[victim]
        remove(plan.kernels[0], lambda statement, flag=flag: statement is flag)
        with pytest.raises(Hazard, match="flag"):
            plan.simulate(*case.inputs)


def test_a_removed_fence_is_caught():
    case, plan = lowered("softmax-short")
    remove(plan.kernels[0], lambda statement: isinstance(statement, code.Fence))
    with pytest.raises(Hazard, match="missing flag from V to V"):
        plan.simulate(*case.inputs)


@pytest.mark.parametrize(
    ("shift", "complaint"), [(-32, "overlap in UB"), (8, "misaligned"), (180 << 10, "overflow of UB")]
)
def test_a_shifted_address_is_caught(shift, complaint):
    case, plan = lowered("bitwise_or-int16")
    plan.kernels[0].tiles()[2].address += shift
    with pytest.raises(Hazard, match=complaint):
        plan.simulate(*case.inputs)


@pytest.mark.parametrize("name", ["matmul-float16", "lstm-float16_mask", "gru-float32_lengths_reverse"])
def test_a_short_supply_of_events_costs_only_overlap(name):
    case, plan = lowered(name, CHIPS["910B"]._replace(events=2, core_events=3))
    assert any(flag.event == 0 for flag in flags(plan.kernels[-1]))
    case.check(case.inputs, plan.simulate(*case.inputs))


def test_addresses_are_aligned_and_reused():
    tiles = lowered("lstm-float16_mask")[1].kernels[-1].tiles()
    assert all(tile.address % ALIGNMENTS[tile.memory] == 0 for tile in tiles)
    vectors = [tile for tile in tiles if tile.memory == "UB"]
    assert max(tile.address + tile.footprint for tile in vectors) < 0.6 * sum(tile.footprint for tile in vectors)


@ts.kernel
def add_rows(a, b, out):
    first = a[ts.worker()]
    second = b[ts.worker()]
    out[ts.worker()] = first + second


def test_overflow_names_the_buffer_and_the_live_tiles():
    a, b, out = np.ones((3, 4, 16384), np.float32)
    program = add_rows.program(4, a, b, out)
    with pytest.raises(ts.KernelError, match="UB overflows: the Ascend 910B has 188,416 bytes") as caught:
        to_ascend(program, "910B")
    line = add_rows.definition.body.__code__.co_firstlineno
    for offset in (2, 3, 4):
        assert f"65,536 bytes  float32[1, 16384]  from {__file__}:{line + offset}" in str(caught.value)
    plan = to_ascend(program, "950", cores=1)  # has room for them, and for a second copy of one
    assert sum(bool(tile.parity) for tile in plan.kernels[0].tiles()) == 1
    plan.simulate(a, b, out)
    assert (out == 2).all()


@pytest.mark.parametrize(
    ("name", "load", "compute"),
    [
        ("bitwise_or-int32_split", "MTE2", "V"),
        ("matmul-float16", "CUBE_MTE2", "M"),
        ("gru-float32_wide", "CUBE_MTE2", "M"),
        ("gru-float32_wide", "MTE2", "V"),
    ],
)
def test_the_timeline_shows_loads_overlapping_compute(name, load, compute, tmp_path):
    case, plan = lowered(name)
    plan.simulate(*case.inputs, timeline=tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    threads = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    assert all(event["args"]["cost"] == "an estimate" for event in spans)
    loads, work = (
        [(e["ts"], e["ts"] + e["dur"]) for e in spans if e["tid"] == threads[pipe]] for pipe in (load, compute)
    )
    overlap = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in loads for b in work)
    assert overlap > 0.25 * min(sum(end - start for start, end in part) for part in (loads, work))

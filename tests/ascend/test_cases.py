"""The tutorials and the operators in our simulator, held to NumPy."""

import pytest
from ascend.cases import CASES

import tilestep as ts
from tilestep.export.ascend import AscendPlan, to_ascend


@pytest.mark.parametrize(("chip", "cores"), [("910B", 1), ("910_93", 3), ("950", 4)])
@pytest.mark.parametrize("name", CASES)
def test_in_the_simulator(name, chip, cores, monkeypatch):
    if cores == 1:  # not even the cluster's second vector core
        monkeypatch.setattr(AscendPlan, "per_cluster", lambda plan, kernel: 1)
    case = CASES[name](cores)
    case.check(case.inputs, to_ascend(case.program, chip, cores=cores).simulate(*case.inputs, seed=cores))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("gru", "lstm", "repeat"))])
def test_schedules_in_the_interpreter(name):
    """It finds races between workers, and reads of unwritten memory."""
    case = CASES[name](4)
    with ts.interpreted():
        case.check(case.inputs, ts.Plan(case.program)(*case.inputs))

import sys
from types import SimpleNamespace

import numpy as np

import tilestep as ts
from tilestep.bench.problem import numpy_operator
from tilestep.cli import main


def test_the_demo_reports_a_wrong_operator(stand_in, monkeypatch, capsys):
    def plain(*arrays):
        return numpy_operator(*(array.astype(np.float64) for array in arrays))

    package = SimpleNamespace(reference=SimpleNamespace(lstm=plain, gru=plain))
    monkeypatch.setitem(sys.modules, "tilestep.ops.recurrent", package)
    monkeypatch.setattr(ts, "gru", lambda x, *weights: numpy_operator(x * 1.001, *weights))
    assert main(["demo"]) == 1
    checks = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:4]}
    assert checks == {"ts.lstm": "ok", "ts.gru": "WRONG", "ts.repeat_interleave": "ok"}

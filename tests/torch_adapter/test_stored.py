"""What version 0.1.0 stored, in `stored/`, with the answers that it gave."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

import tilestep as ts
import tilestep.torch as tt

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def stored():
    with ts.interpreted():
        yield torch.load(STORED / "modules.pt", weights_only=False)


def test_pickled_modules_run_on_tilestep(stored, launches):
    for name, module in stored["modules"].items():
        launches.clear()
        torch.testing.assert_close(module(stored["x"])[0], stored["expected"][name])
        assert launches
    assert type(stored["modules"]["drop_in"]) is nn.LSTM


def test_an_exported_program_runs_and_trains(stored):
    x = stored["x"].requires_grad_()
    y = torch.export.load(STORED / "program.pt2").module()(x)
    torch.testing.assert_close(y, stored["expected"]["program"])
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), x)[0], stored["expected"]["program gradient"], rtol=1e-4, atol=1e-8
    )


def test_new_pickles_name_public_paths_only(stored):
    modules = [*stored["modules"].values(), tt.LSTMCell(2, 3)]
    named = [name for code, name, _ in pickletools.genops(pickle.dumps(modules, 2)) if code.name == "GLOBAL"]
    assert {name.split()[0] for name in named if name.startswith("tilestep")} <= {
        "tilestep",
        "tilestep.torch",
        "tilestep.cells",
    }

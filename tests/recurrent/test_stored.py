"""What the first release stored opens whole, and what is stored now names only public paths."""

import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
import torch
from stored_models import FOLDER, leaky

import tilestep as ts
import tilestep.torch as tt
from tilestep.migration import renamed_cell


def stacks():
    return pickle.loads((FOLDER / "stacks.pickle").read_bytes())


def test_stacks_give_what_they_gave():
    x, stored, results = stacks()
    with ts.interpreted():
        for name, stack in stored.items():
            np.testing.assert_allclose(stack(x)[0], results[name], atol=1e-6, err_msg=name)
    assert stored["projected"].precision == "int16" and type(stored["keras_gru"]) is ts.GRU


def test_a_pickle_opens_before_tilestep_is_imported():
    stored = b"ctilestep.ops.recurrent.api\n_find\n(Vtilestep.weights.activations\nVkeras_gru\n(dtR."
    script = f"import pickle; cell = pickle.loads({stored!r}); import tilestep; assert cell is tilestep.cells.gru"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_new_pickles_name_public_paths():
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(stacks()[1])) if isinstance(text, str)}
    assert {text.partition(":")[0] for text in texts if "tilestep" in text} == {"tilestep"}
    again = pickle.loads(pickle.dumps(stacks()[1]))
    assert all(again[name].cell is stack.cell for name, stack in stacks()[1].items())


def test_modules_and_exported_programs_give_what_they_gave():
    inputs, modules, results = torch.load(FOLDER / "modules.pt", weights_only=False)
    tt.Recurrent(leaky, 3, 4)
    programs = [(path.stem, torch.export.load(path).module()) for path in FOLDER.glob("*.pt2")]
    assert len(programs) == 4
    gradients = {}
    with ts.interpreted():
        for name, module in [*modules.items(), *programs]:
            found = module(inputs[name])[0]
            torch.testing.assert_close(found, results[name])
            own = torch.autograd.grad(found.sum(), list(module.parameters()))
            torch.testing.assert_close(own, gradients.setdefault(name, own))


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("lstm", ts.cells.lstm),
        ("elman(nonlinearity='relu')", ts.cells.elman.with_options(nonlinearity="relu")),
        ("tilestep.weights.activations.keras_gru(activation='relu')", ts.cells.gru.with_options(activation="relu")),
        ("models.lstm", None),
        ("lstm(forget_bias=print())", None),
        ("models.<lambda>", None),
    ],
)
def test_names_in_exported_programs(text, cell):
    assert renamed_cell(text) is cell

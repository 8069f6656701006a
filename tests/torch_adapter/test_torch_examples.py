import runpy
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_loss_curves_agree(capsys):
    assert runpy.run_path(EXAMPLES / "train_with_pytorch.py")["main"](["--steps", "20"]) == 0
    assert "tilestep: " in capsys.readouterr().out


def test_the_new_cell_learns():
    losses = runpy.run_path(EXAMPLES / "write_a_cell.py")["main"]()
    assert losses[-1] < losses[0] / 20


def test_recurrent_ppo_learns_the_same_weights(launches):
    example = runpy.run_path(EXAMPLES / "recurrent_ppo.py")
    small = {"n_steps": 24, "batch_size": 192, "n_epochs": 2, "policy_kwargs": {"lstm_hidden_size": 8}}
    theirs, ours = (example["train"](example[name], 1, **small)[0] for name in ("MlpLstmPolicy", "FusedLstmPolicy"))
    assert "backward" in launches
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)  # an update moves a weight by 3e-4

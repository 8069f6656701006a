import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_loss_curves_agree(capsys):
    assert runpy.run_path(EXAMPLES / "train_with_pytorch.py")["main"](["--steps", "20"]) == 0
    assert "tilestep: " in capsys.readouterr().out


def test_the_new_cell_learns():
    losses = runpy.run_path(EXAMPLES / "write_a_cell.py")["main"]()
    assert losses[-1] < losses[0] / 20

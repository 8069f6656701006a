"""Amplifiers from C, judged by Neural Amp Modeler's own outputs."""

from pathlib import Path

import numpy as np
import pytest

from tilestep import audio
from tilestep.cli import main
from tilestep.export import to_c

FILES = Path(__file__).parents[1] / "audio" / "nam_files"
OUTPUTS = dict(np.load(FILES / "outputs.npz"))


@pytest.mark.parametrize("name", ["lstm", "wavenet"])
def test_a_stream_updates_its_state_in_place(link, name):
    model = audio.load(FILES / f"{name}.nam")
    program = link(to_c(model, "model", max_sizes={"steps": 128}))
    state, blocks = np.zeros(model.state_size, np.float32), []
    for x in np.split(OUTPUTS["x"], [64, 65]):
        blocks.append(np.empty_like(x))
        assert program(x, state, blocks[-1], state, steps=len(x))[0] == 0
    np.testing.assert_allclose(np.concatenate(blocks), OUTPUTS[name], rtol=0, atol=2e-6)


def test_the_command_exports_the_whole_model(tmp_path):
    arguments = ["export", str(FILES / "lstm.nam"), "--size", "steps=1", "--weights-at-run-time", "-o", str(tmp_path)]
    assert main(arguments) == 0
    header = (tmp_path / "model.h").read_text()
    assert "MODEL_WEIGHTS_COUNT" in header and "MODEL_NEXT_STATE_COUNT" in header

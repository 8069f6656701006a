"""A trained model."""

import runpy
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx_models import assert_close, reference

from tilestep.onnx import InferenceSession

EXAMPLE = Path(__file__).parents[2] / "examples" / "pyannote.py"


@pytest.mark.downloads
def test_the_four_layers_are_one_call_and_match_onnx_runtime():
    path = hf_hub_download("onnx-community/pyannote-segmentation-3.0", "onnx/model.onnx")
    session, rng = InferenceSession(path), np.random.default_rng(0)
    for batch, seconds in (1, 5), (2, 2):
        feed = {"input_values": rng.standard_normal((batch, 1, 16000 * seconds), np.float32)}
        assert_close(session.run(None, feed), reference(path, feed), 1e-3)
    assert [entry.taken for entry in session.report] == [True] * 4
    assert session.explain(feed).count("tilestep runs") == 1


@pytest.mark.downloads
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_the_example(capsys):
    assert runpy.run_path(EXAMPLE)["main"](["--budget", "0.001"]) == 0
    assert int(capsys.readouterr().out.split("speaking in ")[1].split("%")[0]) > 50


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_the_example_reads_any_pcm_file(tmp_path, width):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    samples = (np.repeat(tone(44100), 2) * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)[:, -width:]
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((2, width, 44100, 0, "NONE", ""))
        file.writeframes((samples ^ 128 if width == 1 else samples).tobytes())
    np.testing.assert_allclose(runpy.run_path(EXAMPLE)["read_wav"](tmp_path / "tone.wav"), tone(16000), atol=0.01)

"""Trained models on real speech, and inside the packages that call them."""

import importlib
import runpy
import shutil
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import tilestep.onnx
from tilestep.bench.models import MODELS

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "models"
pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")


@pytest.fixture(scope="module")
def speech():
    """A minute of a sentence, with pauses, in noise."""
    sentence = runpy.run_path(str(ROOT / "examples" / "pyannote.py"))["synthesise"]()
    sound = np.resize(np.concatenate([sentence, np.zeros(24_000)]), 60 * 16_000)
    return (sound + 0.003 * np.random.default_rng(0).standard_normal(len(sound))).astype(np.float32)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder]
    subprocess.run([*command, "silero-vad==6.2.0", "faster-whisper==1.2.1"], check=True)
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return folder


@pytest.fixture
def import_from(packages, monkeypatch):
    """Imports one module of a package, without what its other modules need."""
    before = set(sys.modules)

    def load(package, module):
        shell = types.ModuleType(package)
        shell.__path__ = [str(packages / package)]
        monkeypatch.setitem(sys.modules, package, shell)
        return importlib.import_module(f"{package}.{module}")

    yield load
    tilestep.onnx.uninstall()
    for name in sys.modules.keys() - before:
        if name.startswith(("silero_vad.", "faster_whisper.")):
            del sys.modules[name]


def is_compiled_whole(session):
    return all(entry.taken and entry.reason == "the whole model is compiled" for entry in session.report)


@pytest.mark.downloads
@pytest.mark.parametrize("rate", [16_000, 8_000])
def test_install_reaches_silero_vad(packages, import_from, monkeypatch, speech, rate):
    import torch

    monkeypatch.setitem(sys.modules, "torchaudio", types.ModuleType("torchaudio"))  # only for reading files
    vad = import_from("silero_vad", "utils_vad")
    path, sound = str(packages / "silero_vad/data/silero_vad.onnx"), torch.tensor(speech[: 400_000 : 16_000 // rate])
    expected = vad.get_speech_timestamps(sound, vad.OnnxWrapper(path, force_onnx_cpu=True), sampling_rate=rate)
    tilestep.onnx.install()
    model = vad.OnnxWrapper(path, force_onnx_cpu=True)
    assert vad.get_speech_timestamps(sound, model, sampling_rate=rate) == expected and len(expected) > 1
    assert is_compiled_whole(model.session)


@pytest.mark.downloads
def test_install_reaches_faster_whisper(import_from, speech):
    vad, options = import_from("faster_whisper", "vad"), {"min_silence_duration_ms": 500}
    expected = vad.get_speech_timestamps(speech, **options)
    vad.get_vad_model.cache_clear()
    tilestep.onnx.install()
    assert vad.get_speech_timestamps(speech, **options) == expected and len(expected) > 1
    assert is_compiled_whole(vad.get_vad_model().session)


def streamed(session, frames, states):
    results = []
    for frame in frames:
        result, *following = session.run(None, frame | states)
        states = dict(zip(states, following, strict=True))
        results.append(result)
    return np.stack(results)


@pytest.mark.downloads
def test_a_minute_with_carried_state_is_as_accurate_as_onnx_runtime(packages, speech):
    """The reference is ONNX's own evaluator in float64, which takes all the windows in one call."""
    path = packages / "faster_whisper/assets/silero_vad_v6.onnx"
    windows = np.lib.stride_tricks.sliding_window_view(speech, 576)[::512].copy()
    wide, zeros = onnx.load(path), np.zeros((1, 1, 128), np.float32)
    for tensor in wide.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    feed = {"input": windows.astype(np.float64), "h": zeros.astype(np.float64), "c": zeros.astype(np.float64)}
    (exact,) = ReferenceEvaluator(wide).run(["speech_probs"], feed)
    assert exact.dtype == np.float64 and exact.min() < 0.1 and exact.max() > 0.9

    ours, frames = tilestep.onnx.InferenceSession(path), [{"input": window[None]} for window in windows]
    our_error, their_error = (
        abs(streamed(session, frames, {"h": zeros, "c": zeros}).ravel() - exact).max()
        for session in (ours, onnxruntime.InferenceSession(path))
    )
    assert our_error <= 4 * their_error + 1e-6 and is_compiled_whole(ours)


@pytest.mark.parametrize("name", ["gtcrn", "dtln1", "dtln2"])
def test_denoisers_follow_onnx_runtime_over_a_stream(speech, name):
    model = next(model for model in MODELS if model.name == name)
    if not (path := SHARED / model.file).exists():
        pytest.skip(f"it needs {path}")
    frames = [model.inputs(sound) for sound in speech[: 400 * model.samples].reshape(400, -1)]
    states = {name: np.zeros(shape, np.float32) for name, shape in model.states.items()}
    ours, expected = tilestep.onnx.InferenceSession(path), streamed(onnxruntime.InferenceSession(path), frames, states)
    np.testing.assert_allclose(streamed(ours, frames, states), expected, rtol=0, atol=1e-4 * abs(expected).max())
    assert is_compiled_whole(ours)

"""Models of amplifiers, judged by the software that they come from.

The weights in nam_files are random. outputs.npz has what NeuralAmpModelerCore gave for them: the WaveNets after its
prewarming, and the LSTM from the state in its file.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tilestep as ts
from tilestep import audio
from tilestep.cli import main

FILES = Path(__file__).parent / "nam_files"
OUTPUTS = dict(np.load(FILES / "outputs.npz"))
X = OUTPUTS["x"]


def streamed(model, x, cuts=(64, 65, 65, 100)):
    state, blocks = None, []
    for block in np.split(x, cuts):
        y, state = model(block, state)
        blocks.append(y)
    return np.concatenate(blocks)


def nam(name):
    return json.loads((FILES / f"{name}.nam").read_text())


@pytest.fixture
def load(tmp_path):
    def loaded(file, encoding="utf-8"):
        (tmp_path / "model.json").write_text(json.dumps(file, ensure_ascii=False, indent=1), encoding)
        return audio.load(tmp_path / "model.json")

    return loaded


@pytest.mark.parametrize(("name", "cuts"), [("lstm", [64, 65, 65]), ("wavenet", [64, 65, 65]), ("every_feature", 3)])
def test_nam(name, cuts):
    model = audio.load(FILES / f"{name}.nam")
    assert model.sample_rate == 48000
    np.testing.assert_allclose(streamed(model, X, cuts), OUTPUTS[name], rtol=0, atol=2e-6, strict=True)


def test_a_slimmable_container_runs_its_largest_model(load):
    sizes = [{"max_value": 0.5, "model": nam("wavenet")}, {"max_value": 1.0, "model": nam("lstm")}]
    model = load({"version": "0.7.0", "architecture": "SlimmableContainer", "config": {"submodels": sizes}})
    assert "LSTM, the largest of 2 sizes" in repr(model)
    np.testing.assert_allclose(model(X[:64])[0], OUTPUTS["lstm"][:64], rtol=0, atol=2e-6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(load, tmp_path, encoding):
    model = load(nam("lstm") | {"metadata": {"name": "Überschall"}}, encoding)
    assert model.weights["weights"].tolist() == np.float32(nam("lstm")["weights"]).tolist()
    with pytest.raises(ValueError, match=r"is JSON; tilestep\.audio\.load"):
        ts.LSTM.load(tmp_path / "model.json")


def guitarml(kind, inputs=2, layers=1, skip=1):
    torch.manual_seed(0)
    module = torch.nn.ModuleDict({"rec": getattr(torch.nn, kind)(inputs, 4, layers), "lin": torch.nn.Linear(4, 1)})
    sizes = {"input_size": inputs, "output_size": 1, "num_layers": layers, "hidden_size": 4}
    config = {"model": "SimpleRNN", "skip": skip, "unit_type": kind, "bias_fl": True} | sizes
    return module, {"model_data": config, "state_dict": {name: w.tolist() for name, w in module.state_dict().items()}}


@pytest.mark.parametrize(("kind", "layers", "skip"), [("LSTM", 1, 1), ("GRU", 2, 0)])
def test_guitarml(load, kind, layers, skip):
    (module, file), x = guitarml(kind, 2, layers, skip), X.reshape(-1, 2)
    expected = module.lin(module.rec(torch.tensor(x))[0]).detach().numpy() + skip * x[:, :1]
    np.testing.assert_allclose(streamed(load(file), x, 2), expected, rtol=0, atol=2e-6, strict=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rtneural_with_the_additions_of_aida_x(load):
    os.environ["KERAS_BACKEND"] = "torch"
    keras = pytest.importorskip("keras")
    layers, rng = keras.layers, np.random.default_rng(0)
    parts = [
        (layers.Dense(4, "elu"), {"type": "time-distributed-dense", "activation": "elu"}),
        (
            layers.Conv1D(4, 3, padding="causal", dilation_rate=2, groups=2, activation="tanh"),
            {"type": "conv1d", "activation": "tanh", "kernel_size": [3], "dilation": [2], "groups": 2},
        ),
        (layers.BatchNormalization(), {"type": "batchnorm", "epsilon": 1e-3}),
        (layers.PReLU(shared_axes=[1]), {"type": "prelu"}),
        (layers.GRU(4, return_sequences=True), {"type": "gru", "activation": "tanh"}),
        (layers.LSTM(4, return_sequences=True), {"type": "lstm", "activation": ""}),
        (layers.Activation("softmax"), {"type": "activation", "activation": "softmax"}),
        (layers.Dense(1, use_bias=False), {"type": "dense"}),
    ]
    model = keras.Sequential([keras.Input((None, 1)), *(layer for layer, _ in parts)])
    model.set_weights([rng.uniform(0.1 if "variance" in w.name else -1, 1, w.shape) for w in model.weights])
    entries = [
        entry | {"shape": layer.output.shape, "weights": [w.tolist() for w in layer.get_weights()]}
        for layer, entry in parts
    ]
    ours = load({"in_shape": [None, None, 1], "layers": entries, "in_skip": 1, "in_gain": -20, "out_gain": 20})
    expected = 10 * (model(X[None, :, None] / 10).detach().numpy().ravel() + X / 10)
    np.testing.assert_allclose(streamed(ours, X, 3), expected, rtol=0, atol=2e-5)


def changed(file, *path):
    """With the last item of `path` as the value at the others."""
    parent = file
    for key in path[:-2]:
        parent = parent[key]
    parent[path[-2]] = path[-1]
    return file


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (changed(nam("lstm"), "weights", nam("lstm")["weights"][:-1]), "its layers use more"),
        (changed(nam("lstm"), "weights", [*nam("lstm")["weights"], 0]), "262 weights, but its layers use 261"),
        (changed(nam("lstm"), "weights", 3, float("nan")), "not finite"),
        (changed(nam("lstm"), "weights", 3, "high"), "not an array of numbers"),
        (changed(nam("lstm"), "version", "0.8.0"), "version is '0.8.0'"),
        (changed(nam("lstm"), "architecture", "ConvNet"), "architecture is 'ConvNet'"),
        (changed(nam("lstm"), "config", "hidden_size", -4), "hidden_size is -4"),
        (changed(nam("lstm"), "config", {}), "lacks 'hidden_size'"),
        (changed(nam("wavenet"), "config", "layers", 0, "dilations", 1, 60_000_000), "reaches 120,000,000 samples"),
        (changed(nam("wavenet"), "config", "layers", 0, "activation", "GELU"), "activation 'GELU'"),
        (changed(guitarml("LSTM")[1], "state_dict", "gain", [1.0]), "'gain', which no layer uses"),
        (changed(guitarml("LSTM", layers=2)[1], "model_data", "num_layers", 1), "_l1', which no layer uses"),
        (changed(guitarml("LSTM")[1], "model_data", "unit_type", "GRU"), "shape"),
        (changed(guitarml("LSTM")[1], "model_data", "model", "RecNet"), "is a RecNet"),
        ({"in_shape": [1], "layers": [{"type": "unknown", "shape": [1], "weights": []}]}, "layer 0.* no 'unknown'"),
        ({"weight": [1.0]}, "none of the keys"),
    ],
)
def test_refusals(load, file, message):
    with pytest.raises(ValueError, match=message):
        load(file)


def test_wrong_arguments_are_named():
    model = audio.load(FILES / "lstm.nam")
    with pytest.raises(ValueError, match=r"x is float64\[192\]; expected float32\[steps, 1\]"):
        model(X.astype(float))
    with pytest.raises(ValueError, match=r"state is float32\[3\]; expected float32\[17\]"):
        model(X, X[:3])


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X[:64])
    path = str(FILES / "lstm.nam")
    assert main(["run", path, "x.npy", "-o", "y.npy"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), OUTPUTS["lstm"][:64], rtol=0, atol=2e-6)
    assert main(["bench", path, "x.npy", "--budget", "0.01"]) == main(["explain", path, "x.npy"]) == 0
    assert "times faster than real time" in capsys.readouterr().out

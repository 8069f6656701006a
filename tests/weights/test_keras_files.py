"""Stacks from files that Keras wrote, judged by Keras."""

import json
import os
import pickle

import h5py
import numpy as np
import pytest

import tilestep as ts

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
SEQUENCES = {"return_sequences": True}


def randomised(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(-0.7, 0.7, w.shape) for w in model.weights])
    return model


def sequential(*parts):
    return randomised(keras.Sequential([keras.Input((None, 3)), *parts]))


def saved(model, folder, suffix):
    path = str(folder / f"model.{suffix}")
    (model.save_weights if suffix == "weights.h5" else model.save)(path)
    return path


def assert_agrees(stack, model):
    np.testing.assert_allclose(stack(X)[0], model(X).detach(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("suffix", ["keras", "h5", "weights.h5"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(4, **SEQUENCES),
        lambda: layers.GRU(4, name="forward_gru", **SEQUENCES),
        lambda: layers.SimpleRNN(4, use_bias=False, **SEQUENCES),
        lambda: layers.RNN(layers.LSTMCell(4, name="inner"), **SEQUENCES),
        lambda: layers.Bidirectional(layers.GRU(4, reset_after=False, **SEQUENCES)),
    ],
)
def test_layers(tmp_path, suffix, make):
    model = sequential(make())
    assert_agrees(ts.weights.load(saved(model, tmp_path, suffix)), model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(4, activation="relu", recurrent_activation="hard_sigmoid", **SEQUENCES),
        lambda: layers.GRU(4, activation=None, **SEQUENCES),
        lambda: layers.GRU(4, reset_after=False, use_bias=False, recurrent_activation="hard_sigmoid", **SEQUENCES),
        lambda: layers.SimpleRNN(4, activation="sigmoid", **SEQUENCES),
    ],
)
def test_activations(tmp_path, make):
    model = sequential(make())
    for suffix in ("keras", "h5"):
        assert_agrees(pickle.loads(pickle.dumps(ts.weights.load(saved(model, tmp_path, suffix)))), model)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("merge_mode", ["concat", "sum", "ave"])
def test_consecutive_layers_make_one_stack(tmp_path, suffix, merge_mode):
    first = layers.Bidirectional(layers.LSTM(4, **SEQUENCES), merge_mode=merge_mode, name="z")
    second = layers.Bidirectional(layers.LSTM(4, **SEQUENCES), name="a")
    x = keras.Input((None, 3))
    functional = randomised(keras.Model(x, second(layers.Dropout(0.5)(first(x)))))
    for model in (functional, sequential(first, second), sequential(functional)):
        assert_agrees(ts.LSTM.load(saved(model, tmp_path, suffix)), model)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_other_layers_come_between(tmp_path, suffix):
    model = sequential(layers.GRU(4, name="z", **SEQUENCES), layers.Dense(4), layers.GRU(4, name="a"))
    with pytest.raises(ValueError, match=r"several.*'z' \(GRU\), 'a' \(GRU\)"):
        ts.GRU.load(saved(model, tmp_path, suffix))
    assert_agrees(ts.GRU.load(saved(model, tmp_path, suffix), "z"), model.layers[0])


def test_a_file_of_weights_alone_takes_its_settings_as_options(tmp_path):
    model = sequential(*(layers.GRU(4, "relu", use_bias=False, **SEQUENCES) for _ in range(2)))
    path = saved(model, tmp_path, "weights.h5")
    with pytest.raises(ValueError, match="pass reset_after"):
        ts.GRU.load(path, "gru")
    assert_agrees(ts.GRU.load(path, ["gru", "gru_1"], reset_after=True, activation="relu"), model)


class Doubled(layers.LSTM):
    def call(self, x):
        return 2 * super().call(x)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(4, go_backwards=True), "go_backwards"),
        (lambda: layers.LSTM(4, activation="gelu"), "activation is 'gelu'"),
        (lambda: layers.Bidirectional(layers.LSTM(4), backward_layer=layers.LSTM(4, "relu", go_backwards=True)), "two"),
        (lambda: Doubled(4), "Doubled"),
    ],
)
def test_refusals(tmp_path, suffix, make, message):
    with pytest.raises(ValueError, match=message):
        ts.LSTM.load(saved(sequential(make()), tmp_path, suffix))


def test_keras_2_names_and_hard_sigmoid(tmp_path):
    def older(x):
        return keras.ops.clip(0.2 * x + 0.5, 0, 1)

    model = sequential(layers.LSTM(4, recurrent_activation=older, **SEQUENCES))
    entry = {"class_name": "LSTM", "config": {"name": "lstm_1", "recurrent_activation": "hard_sigmoid"}}
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["keras_version"] = np.bytes_("2.2.4")
        file.attrs["model_config"] = np.bytes_(json.dumps({"class_name": "Sequential", "config": [entry]}))
        for name, array in zip(("kernel", "recurrent_kernel", "bias"), model.get_weights(), strict=True):
            file[f"model_weights/lstm_1/lstm_1/{name}:0"] = array
            file[f"optimizer_weights/Adam/lstm_1/{name}/m:0"] = array
    assert_agrees(ts.LSTM.load(tmp_path / "old.h5"), model)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_truncated_files(tmp_path, suffix):
    path = saved(sequential(layers.LSTM(4)), tmp_path, suffix)
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(ValueError, match="truncated"):
        ts.LSTM.load(path)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_model_with_dropout_and_an_optimiser(tmp_path, suffix):
    model = sequential(layers.LSTM(4, dropout=0.1, recurrent_dropout=0.1, **SEQUENCES))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    assert_agrees(ts.LSTM.load(saved(model, tmp_path, suffix)), model)


def test_bfloat16(tmp_path):
    model = sequential(layers.SimpleRNN(4, dtype="bfloat16", recurrent_initializer="zeros"))
    stack = ts.RNN.load(saved(model, tmp_path, "keras"), dtype=np.float32)
    np.testing.assert_array_equal(stack.weights()["weight_ih_l0"].T, model.weights[0].value.detach().float())

"""Stacks from files that Keras wrote, judged by Keras."""

import os
import pickle

import h5py
import numpy as np
import pytest

import tilestep as ts

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*does not support masking")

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


def assert_agrees(stack, model, x=X):
    np.testing.assert_allclose(stack(x)[0], model(x).detach(), rtol=0, atol=2e-6)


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


def test_a_subclassed_model(tmp_path):
    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.memory = layers.LSTM(4, **SEQUENCES)

        def call(self, x):
            return self.memory(x)

    (model := Encoder())(X)
    assert_agrees(ts.LSTM.load(saved(model, tmp_path, "weights.h5")), model)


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


@pytest.mark.parametrize("suffix", ["keras", "h5", "weights.h5"])
@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.Bidirectional])
def test_stacked_cells(tmp_path, suffix, wrap):
    model = sequential(wrap(layers.RNN([layers.LSTMCell(4, name=name) for name in "za"], **SEQUENCES)))
    assert_agrees(ts.LSTM.load(saved(model, tmp_path, suffix)), model)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_stacked_cells_among_other_layers(tmp_path, suffix):
    def stacked(*cells, **options):
        return layers.RNN(list(cells), **SEQUENCES, **options)

    model = sequential(stacked(layers.LSTMCell(4), layers.LSTMCell(4)), layers.LSTM(4, **SEQUENCES))
    assert_agrees(ts.LSTM.load(saved(model, tmp_path, suffix)), model)
    for cells, message in [
        ((layers.LSTMCell(4), layers.LSTMCell(5)), "several.*'r/0' .*'r/1'"),
        ((layers.LSTMCell(4), layers.LSTMCell(4, activation="relu")), "several.*'r/0' .*'r/1'"),
        ((layers.LSTMCell(4), layers.GRUCell(4), layers.LSTMCell(4)), "several kinds"),
    ]:
        with pytest.raises(ValueError, match=message):
            ts.LSTM.load(saved(sequential(stacked(*cells, name="r")), tmp_path, suffix))


PADDED = np.where(np.array([[0, 0, 1, 1, 0], [1, 0, 0, 1, 1]], bool)[..., None], X, np.float32(-1))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: [layers.Dropout(0.5), layers.LSTM(4, **SEQUENCES)],
        lambda: [layers.LSTM(4, zero_output_for_mask=True, **SEQUENCES)],
        lambda: [layers.Bidirectional(layers.LSTM(4, **SEQUENCES))],
        lambda: [keras.Sequential([keras.Input((None, 3)), layers.LSTM(4, **SEQUENCES)])],
    ],
)
def test_masking(tmp_path, suffix, make):
    model = sequential(layers.Masking(-1.0), *make())
    stack = ts.LSTM.load(saved(model, tmp_path, suffix))
    assert stack.left_out == ()
    assert_agrees(pickle.loads(pickle.dumps(stack)), model, PADDED)
    np.testing.assert_allclose(stack(PADDED[1])[0], stack(PADDED)[0][1], rtol=0, atol=1e-6)


def test_layers_are_stacked_only_if_keras_masks_them_all(tmp_path):
    model = sequential(layers.Masking(-1.0), layers.LSTM(4, **SEQUENCES), layers.LSTM(4, **SEQUENCES))
    path = saved(model, tmp_path, "keras")
    if model.layers[1].supports_masking:
        assert_agrees(ts.LSTM.load(path), model, PADDED)
    else:
        with pytest.raises(ValueError, match="several"):
            ts.LSTM.load(path)
        first, second = (ts.LSTM.load(path, layer.name) for layer in model.layers[1:])
        assert_agrees(lambda x: second(first(x)[0]), model, PADDED)


def test_a_file_of_weights_alone_does_not_hide_its_masking(tmp_path):
    model = sequential(layers.Masking(-1.0), layers.LSTM(4, **SEQUENCES))
    with pytest.raises(ValueError, match=r"Masking.*pass mask_value"):
        ts.LSTM.load(saved(model, tmp_path, "weights.h5"))
    assert_agrees(ts.LSTM.load(saved(model, tmp_path, "weights.h5"), mask_value=-1), model, PADDED)


@pytest.mark.parametrize("suffix", ["keras", "h5", "weights.h5"])
def test_the_layers_left_out_are_named(tmp_path, suffix):
    model = sequential(
        layers.Dense(3, name="dense"), layers.LSTM(4), layers.Dropout(0.5), layers.Dense(2, name="dense_1")
    )
    assert ts.LSTM.load(saved(model, tmp_path, suffix)).left_out == ("dense", "dense_1")


class NormalisedCell(layers.LSTMCell):
    def build(self, shape):
        super().build(shape)
        self.norm = layers.LayerNormalization()
        self.norm.build((None, self.units))


def test_a_cell_with_more_weights_is_refused_without_a_configuration(tmp_path):
    with pytest.raises(ValueError, match="weights are not those of Keras's"):
        ts.LSTM.load(saved(sequential(layers.RNN(NormalisedCell(4))), tmp_path, "weights.h5"))


def test_a_weight_that_was_never_written(tmp_path):
    path = saved(sequential(layers.LSTM(4)), tmp_path, "weights.h5")
    with h5py.File(path, "r+") as file:
        del file["layers/lstm/cell/vars/1"]
        file.create_dataset("layers/lstm/cell/vars/1", (70_000, 280_000), "f4")
    with pytest.raises(ValueError, match="never written"):
        ts.LSTM.load(path)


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

"""Stacks from files that older releases of Keras wrote, judged by those releases: see keras_files/make.py."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import tilestep as ts

RELEASES = ("keras224", "tf114", "tf213")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    for release in RELEASES:
        with zipfile.ZipFile(Path(__file__).parent / "keras_files" / f"{release}.zip") as archive:
            archive.extractall(folder / release)
    return folder


def assert_agrees(folder, model, suffix, prefix=None, **options):
    y, _ = ts.weights.load(folder / f"{model}{suffix}", prefix, **options)(np.load(folder / "x.npy"))
    np.testing.assert_allclose(y, np.load(folder / f"{model}.npy"), rtol=0, atol=2e-6)


@pytest.mark.parametrize("model", ["lstm", "gru", "cells", "both_ways", "masked", "masked_both_ways"])
@pytest.mark.parametrize(("release", "suffix"), [*((release, ".h5") for release in RELEASES), ("tf213", ".keras")])
def test_whole_models(files, release, suffix, model):
    assert_agrees(files / release, model, suffix)


@pytest.mark.parametrize("model", ["lstm", "gru", "cells", "masked_both_ways"])
@pytest.mark.parametrize(
    ("release", "suffix"), [*((release, "-weights.h5") for release in RELEASES), ("tf213", ".weights.h5")]
)
def test_weights_alone_get_the_defaults_of_their_release(files, release, suffix, model):
    options = {"mask_value": 0} if "masked" in model else {}
    if release == "tf114":  # TensorFlow 2.0 calls itself the same, and has other defaults
        with pytest.raises(ValueError, match="pass recurrent_activation"):
            assert_agrees(files / release, model, suffix, **options)
        options["recurrent_activation"] = "keras2_hard_sigmoid"
    assert_agrees(files / release, model, suffix, **options)


@pytest.mark.parametrize("model", ["cudnn_lstm", "cudnn_gru"])
@pytest.mark.parametrize("suffix", [".h5", "-weights.h5"])
@pytest.mark.parametrize("release", ["keras224", "tf114"])
def test_cudnn_layers(files, release, suffix, model):
    assert_agrees(files / release, model, suffix)


@pytest.mark.parametrize("path", ["tf213/saved_model.pb", "tf213"])
def test_a_saved_model_is_called_one(files, path):
    with pytest.raises(ValueError, match="is a TensorFlow SavedModel"):
        ts.LSTM.load(files / path)

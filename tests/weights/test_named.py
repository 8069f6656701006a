"""Weights under PyTorch's names, in mappings and files."""

import argparse
import collections
import os
import pickle
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.serialization import config as serialization_config

import tilestep as ts

SAVE = {
    "safetensors": safetensors.torch.save_file,
    "npz": lambda weights, path: np.savez(path, **weights),
    "pt": torch.save,
    "ckpt": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
}


def weights_of(kind, *args, prefix="", **options):
    return dict(getattr(torch.nn, kind)(*args, **options).state_dict(prefix=prefix))


def assert_holds(stack, weights, prefix=""):
    held = {prefix + name: array for name, array in stack.weights().items()}
    assert held.keys() == weights.keys()
    for name, array in held.items():
        np.testing.assert_array_equal(array.astype(np.float32), weights[name].float())


@pytest.mark.parametrize("suffix", SAVE)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_formats(tmp_path, suffix, kind):
    weights = weights_of(kind, 3, 4, 2, bidirectional=True, prefix="module.encoder.rnn.")
    SAVE[suffix](weights | weights_of("Linear", 8, 2, prefix="module.head."), tmp_path / f"model.{suffix}")
    path = (tmp_path / f"model.{suffix}").rename(tmp_path / "misnamed.safetensors")
    for stack in (getattr(ts, kind).load(path), ts.weights.load(str(path))):
        assert type(stack) is getattr(ts, kind) and not stack.batch_first
        assert_holds(stack, weights, "module.encoder.rnn.")
        assert sorted(stack.left_out) == ["module.head.bias", "module.head.weight"]


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_bfloat16(tmp_path, suffix):
    weights = weights_of("GRU", 3, 4, dtype=torch.bfloat16)
    SAVE[suffix](weights, tmp_path / "model")
    for dtype in (None, np.float32):
        stack = ts.GRU.load(tmp_path / "model", dtype=dtype)
        assert stack.dtype == (dtype or ml_dtypes.bfloat16)
        assert_holds(stack, weights)


def test_nested_dictionaries_and_lists():
    weights = weights_of("LSTM", 3, 4, proj_size=2)
    checkpoint = {"step": 3, 0: None, "note": "text", "models": [{"net": {"rnn": weights}}], "weight_decay": 0.1}
    checkpoint["itself"] = checkpoint
    assert_holds(ts.LSTM.from_weights(checkpoint), weights)


def test_dictionaries_that_share_a_child(tmp_path):
    weights, shared = weights_of("GRU", 3, 4), {"rate": 0.1}
    for _ in range(40):
        shared = {"left": shared, "right": shared}
    torch.save({"settings": shared, "model": weights, "best": weights}, tmp_path / "model.pt")
    assert_holds(ts.GRU.load(tmp_path / "model.pt", "best"), weights)


@pytest.mark.parametrize("hidden", [8_000, 70_000])
@pytest.mark.parametrize("options", [{}, {"dtype": np.float64}, {"reset_after": False}])
def test_a_small_file_that_declares_huge_weights_is_refused_at_once(tmp_path, options, hidden):
    shapes = {"weight_ih_l0": (3 * hidden, 100), "weight_hh_l0": (3 * hidden, hidden)}
    torch.save({name: torch.zeros(1).expand(shape) for name, shape in shapes.items()}, tmp_path / "model.pt")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="only 4 bytes of it are stored"):
            ts.GRU.load(tmp_path / "model.pt", **options)
        assert tracemalloc.get_traced_memory()[1] < 3 * hidden * 100 * 4  # a copy of even the smaller weight
    finally:
        tracemalloc.stop()


def test_a_file_that_is_nested_too_deeply_is_not_called_damaged(tmp_path):
    weights = weights_of("GRU", 3, 4)
    for _ in range(70):
        weights = {"inner": weights}
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"^the weights are nested more than 64 deep"):
        ts.GRU.load(tmp_path / "model.pt")


@pytest.mark.parametrize("name", ["batch_first", "reset_after"])
def test_a_word_is_not_taken_for_true(name):
    with pytest.raises(TypeError, match=f"{name} is 'no'; expected True or False"):
        ts.GRU.from_weights(weights_of("GRU", 3, 4), **{name: "no"})


def test_choice_among_candidates():
    encoder, decoder = (weights_of("GRU", 3, 4, prefix=f"net.{name}.rnn.") for name in ("encoder", "decoder"))
    weights = encoder | decoder | weights_of("LSTM", 3, 4, prefix="net.encoder2.")
    assert ts.LSTM.from_weights(weights).hidden_size == 4
    for prefix in ("net.encoder.rnn.", "net.encoder.rnn", "encoder", "net/encoder"):
        assert_holds(ts.weights.Stack.from_weights(weights, prefix), encoder, "net.encoder.rnn.")
    for stack, prefix, message in [
        (ts.GRU, None, r"several.*'net.encoder.rnn.' \(GRU\), 'net.decoder.rnn.' \(GRU\)$"),
        (ts.GRU, "coder", "nothing under 'coder'; it has 'net.encoder.rnn.'"),
        (ts.RNN, None, "holds no RNN; it has"),
        (ts.LSTM, "decoder", r"no LSTM under 'decoder'; it has 'net.decoder.rnn.' \(GRU\)"),
        (ts.Stack, ["encoder", "encoder2"], "different cells"),
    ]:
        with pytest.raises(ValueError, match=message):
            stack.from_weights(weights, prefix)


def test_the_empty_prefix_can_be_chosen():
    top = weights_of("GRU", 3, 4)
    assert_holds(ts.GRU.from_weights(top | weights_of("GRU", 3, 4, prefix="ema_"), ""), top)


def test_cells_and_separate_layers_stack():
    first, second = torch.nn.GRUCell(3, 4), torch.nn.GRU(4, 4, 2)
    short = dict(zip(("enc_w_ih", "enc_w_hh", "enc_b_ih", "enc_b_hh"), first.parameters(), strict=True))
    x = torch.randn(1, 2, 3)
    for weights in (first.state_dict(prefix="enc."), short | {"enc_emb": x}):
        y, _ = ts.GRU.from_weights({"a": weights, "top": second.state_dict()}, ["enc", "top"])(x)
        np.testing.assert_allclose(y, second(first(x[0])[None])[0].detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("stranger", ["bias_hh_l0_orig", "weight_hh_l0_raw", "gain_l0"])
def test_weights_that_would_be_dropped_are_refused(stranger):
    with pytest.raises(ValueError, match=stranger):
        ts.GRU.from_weights(weights_of("GRU", 3, 4, prefix="rnn.") | {f"rnn.{stranger}": torch.ones(12)})


def test_any_cell(tmp_path):
    weights = {"rnn.weight_ih_l0": torch.randn(8, 3), "rnn.bias_ih_l0": torch.randn(8)}
    torch.save(weights, tmp_path / "model.pt")
    stack = ts.Stack.load(tmp_path / "model.pt", cell=ts.cells.min_gru, batch_first=True)
    assert stack.cell is ts.cells.min_gru and stack.batch_first
    assert_holds(pickle.loads(pickle.dumps(stack)), weights, "rnn.")
    with pytest.raises(ValueError, match="pass its cell"):
        ts.Stack.load(tmp_path / "model.pt")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("suffix", ["pt", "ckpt", "npz"])
def test_pickled_code_never_runs(tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    SAVE[suffix](weights_of("GRU", 3, 4) | {"bias_hh_l0": MakesFolder(tmp_path / "ran")}, path)
    with pytest.raises(ValueError, match=r"mkdir|allow_pickle"):
        ts.GRU.load(path)
    assert not (tmp_path / "ran").exists()


class AttributeDict(dict):
    pass


class Touches(MakesFolder):
    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("suffix", ["pt", "ckpt"])
def test_objects_beside_the_weights_are_skipped_and_never_run(tmp_path, suffix):
    weights, allowed = weights_of("GRU", 3, 4), set(torch.serialization.get_safe_globals())
    settings = AttributeDict(args=argparse.Namespace(rate=0.1), folder=tmp_path)
    if suffix == "pt":  # in the older format, PyTorch's reader cannot pass a module
        settings.update(kind=torch.nn.ReLU, act=torch.nn.ELU())
    extras = {"best": np.float64(0.5), "rng": np.random.get_state(), "seen": collections.defaultdict(list, a=[1])}
    extras |= {"hyper_parameters": settings, "callback": Touches(tmp_path / "ran")}
    SAVE[suffix](extras | {"state_dict": weights}, tmp_path / "model.ckpt")
    assert_holds(ts.GRU.load(tmp_path / "model.ckpt"), weights, "")
    assert not (tmp_path / "ran").exists() and set(torch.serialization.get_safe_globals()) == allowed


def test_weights_inside_objects_are_refused(tmp_path):
    torch.save(torch.nn.GRU(3, 4), tmp_path / "whole.pt")
    torch.save(weights_of("GRU", 3, 4) | {"bias_hh_l0": np.ones(12, np.float32)}, tmp_path / "array.pt")
    for name, cause in {"whole.pt": r"rnn\.GRU", "array.pt": r"numpy\.ndarray"}.items():
        with pytest.raises(ValueError, match=f"{cause}.*state_dict"):
            ts.GRU.load(tmp_path / name)


def test_a_flipped_bit_in_a_checkpoint(tmp_path):
    weights, path = weights_of("GRU", 3, 4), tmp_path / "model.pt"
    torch.save(weights, path)
    contents = bytearray(path.read_bytes())
    contents[contents.index(weights["weight_hh_l0"].numpy().tobytes())] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        ts.GRU.load(path)
    with serialization_config.patch({"save.compute_crc32": False}):
        torch.save(weights, path)
    assert_holds(ts.GRU.load(path), weights, "")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize(
    ("module", "names"),
    [
        (lambda: torch.nn.GRU(3, 4), ["bias_hh_l0"]),
        (lambda: torch.nn.GRU(3, 4), ["weight_ih_l0", "weight_hh_l0"]),
        (lambda: torch.nn.GRU(3, 4, 2, bias=False), ["weight_ih_l1", "weight_hh_l1"]),
        (lambda: torch.nn.GRUCell(3, 4), ["bias_ih"]),
    ],
)
def test_parametrised_weights_are_refused_and_not_dropped(normalise, module, names):
    model = torch.nn.ModuleDict({"rnn": module(), "plain": torch.nn.GRU(3, 5)})
    for name in names:
        normalise(model.rnn, name)
    with pytest.raises(ValueError, match="remove_parametrizations"):
        ts.GRU.from_weights(model.state_dict(), "rnn")
    assert ts.GRU.from_weights(model.state_dict(), "plain").hidden_size == 5


@pytest.mark.parametrize("suffix", SAVE)
def test_truncated_files(tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    SAVE[suffix](weights_of("GRU", 3, 4), path)
    whole = path.read_bytes()
    for size in range(12, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\..*truncated"):
            ts.GRU.load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x93NUMPY\x01\x00", "one array"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"hello", "is not a safetensors"),
    ],
)
def test_wrong_files(tmp_path, contents, message):
    (tmp_path / "model.pt").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        ts.LSTM.load(tmp_path / "model.pt")


def test_archives_without_recurrent_weights(tmp_path):
    np.savez(tmp_path / "linear.npz", weight=np.ones(3))
    for name, member in (("other", "README"), ("script", "model/constants.pkl")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
    for name, message in (("linear.npz", "no recurrent weights"), ("other", "zip archive"), ("script", "TorchScript")):
        with pytest.raises(ValueError, match=message):
            ts.LSTM.load(tmp_path / name)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    SAVE["safetensors"](weights_of("GRU", 3, 4), tmp_path / "model")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ModuleNotFoundError, match="'weights' extra"):
        ts.GRU.load(tmp_path / "model")

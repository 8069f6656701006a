"""Tells a file's format from its contents, and reads it with that format's own library."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilestep.weights import checkpoint, named
from tilestep.weights.candidates import Contents, Refused

_ZIP, _HDF5, _PICKLE = b"PK", b"\x89HDF", b"\x80"
_SAVED_MODEL = "is a TensorFlow SavedModel; save the model as a .keras or .h5 file, or convert it with tf2onnx"
_MISTAKES = {  # by an offset, and the bytes there
    (0, b"version https://git-lfs"): "is a Git LFS pointer; `git lfs pull` fetches the file itself",
    (0, b"\x93NUMPY"): "is a .npy file, which holds one array without a name; expected a .npz file",
    (0, b"<"): "is a web page or other markup, perhaps from a failed download",
    (0, b"\x1f\x8b"): "is compressed with gzip; unpack it first",
    (0, b"\x08\x01\x12"): _SAVED_MODEL,  # ONNX begins alike, but its version is 3 or more
    (4, b"TFL3"): "is a TensorFlow Lite model; convert it with tf2onnx",
    (4, b"ORTM"): "is in ONNX Runtime's own format; expected the .onnx file that it was made from",
}


class Format(NamedTuple):
    description: str
    extra: str | None  # of tilestep's, which installs its library
    read: Callable[[Path], Contents]


def read(path: Path) -> Contents:
    description, extra, reader = format_of(path)
    try:
        return reader(path)
    except ModuleNotFoundError as error:
        message = f"{path} is {description}, which takes {error.name} to read: install tilestep's {extra!r} extra"
        raise ModuleNotFoundError(message, name=error.name) from error
    except (MemoryError, Refused):
        raise
    except Exception as error:  # the libraries raise all sorts on a damaged file
        cause = str(error) or type(error).__name__
        raise ValueError(
            f"{path} looks like {description}, but is truncated, damaged or incomplete: {cause}"
        ) from error


def format_of(path: Path) -> Format:
    if (path / "saved_model.pb").is_file():
        raise ValueError(f"{path} {_SAVED_MODEL}")
    with path.open("rb") as file:
        head = file.read(1024)
    if head[4:9] == b"\0\0\0\0{":  # first, because the header's length may begin like anything else
        return SAFETENSORS
    for (offset, signature), mistake in _MISTAKES.items():
        if head.startswith(signature, offset):
            raise ValueError(f"{path} {mistake}")
    if head.startswith(_ZIP):
        return _archive_format(path)
    for signature, known in {_HDF5: KERAS, _PICKLE: CHECKPOINT, b"\x08": ONNX}.items():  # 8 tags ONNX's first field
        if head.startswith(signature):
            return known
    if head.decode(json.detect_encoding(head), errors="ignore").lstrip().startswith("{"):
        return JSON
    unknown = "is not a safetensors, .npz, PyTorch, ONNX, Keras or JSON file"
    raise ValueError(f"{path} {unknown if head else 'is empty'}")


def _archive_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile:
        raise ValueError(f"{path} begins like a zip archive, but is truncated or damaged: it has no index") from None
    if any(name.endswith("/constants.pkl") for name in members):
        raise ValueError(f"{path} is a TorchScript program, which is never run; save its state_dict() instead")
    if any(name.endswith("/data.pkl") for name in members):
        return CHECKPOINT
    if "model.weights.h5" in members:
        return KERAS
    if all(name.endswith(".npy") for name in members):
        return NPZ
    raise ValueError(f"{path} is a zip archive, but not a .npz file, a PyTorch checkpoint or a .keras file")


def _safetensors(path: Path) -> Contents:
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        return named.among(file.keys(), file.get_tensor)


def _npz(path: Path) -> Contents:
    with np.load(path, allow_pickle=False) as file:
        return named.among(file, file.__getitem__)


def _keras(path: Path) -> Contents:
    from tilestep.weights import keras

    return keras.read(path)


def _onnx(path: Path) -> Contents:
    from tilestep.weights import onnx_file

    return onnx_file.read(path)


def _json(path: Path) -> Contents:
    raise Refused(f"{path} is JSON; tilestep.audio.load opens the models of NAM, RTNeural and GuitarML, whole")


JSON = Format("JSON", None, _json)
SAFETENSORS = Format("a safetensors file", "weights", _safetensors)
NPZ = Format("a .npz file", None, _npz)
CHECKPOINT = Format("a PyTorch checkpoint", "torch", checkpoint.read)
KERAS = Format("a Keras file", "weights", _keras)
ONNX = Format("an ONNX file", "onnx", _onnx)

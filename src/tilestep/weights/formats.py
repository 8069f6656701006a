"""Tells a file's format from its contents, and reads it with that format's own library."""

from __future__ import annotations

import importlib
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.weights import checkpoint, keras, named
from tilestep.weights.found import Found

_EXTRAS = {"safetensors": "weights", "h5py": "weights", "torch": "torch", "onnx": "onnx"}
_ZIP, _HDF5, _PICKLE = b"PK", b"\x89HDF", b"\x80"
_MISTAKES = {
    b"version https://git-lfs": "is a Git LFS pointer; `git lfs pull` fetches the file itself",
    b"\x93NUMPY": "is a .npy file, which holds one array without a name; expected a .npz file",
    b"<": "is a web page or other markup, perhaps from a failed download",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
}


def read(path: Path) -> list[Found]:
    description, module, reader = _format(path)
    try:
        library = importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"{path} is {description}, which takes {module} to read: install tilestep's {_EXTRAS[module]!r} extra"
        raise ModuleNotFoundError(message, name=module) from error
    try:
        return reader(library, path)
    except (MemoryError, checkpoint.Refused):
        raise
    except Exception as error:  # the libraries raise all sorts on a damaged file
        cause = str(error) or type(error).__name__
        raise ValueError(
            f"{path} looks like {description}, but is truncated, damaged or incomplete: {cause}"
        ) from error


def is_onnx(path: Path) -> bool:
    return _format(path)[1] == "onnx"


def _format(path: Path) -> tuple[str, str, Callable[[Any, Path], list[Found]]]:
    with path.open("rb") as file:
        head = file.read(32)
    if head[4:9] == b"\0\0\0\0{":  # first, because the header's length may begin like anything else
        return "a safetensors file", "safetensors", _safetensors
    if head.startswith(_HDF5):
        return "a Keras file", "h5py", _hdf5
    if head.startswith(_PICKLE):
        return "a PyTorch checkpoint", "torch", checkpoint.read
    if head.startswith(_ZIP):
        members = _members(path)
        if any(name.endswith("/constants.pkl") for name in members):
            raise ValueError(f"{path} is a TorchScript program, which is never run; save its state_dict() instead")
        if any(name.endswith("/data.pkl") for name in members):
            return "a PyTorch checkpoint", "torch", checkpoint.read
        if "model.weights.h5" in members:
            return "a Keras file", "h5py", _keras_archive
        if all(name.endswith(".npy") for name in members):
            return "a .npz file", "numpy", _npz
        raise ValueError(f"{path} is a zip archive, but not a .npz file, a PyTorch checkpoint or a .keras file")
    if head.startswith(b"\x08"):  # the tag of ir_version, a model's first field
        return "an ONNX file", "onnx", _onnx
    mistake = next((text for start, text in _MISTAKES.items() if head.startswith(start)), None)
    unknown = "is not a safetensors, .npz, PyTorch, ONNX or Keras file" if head else "is empty"
    raise ValueError(f"{path} {mistake or unknown}")


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        raise ValueError(f"{path} begins like a zip archive, but is truncated or damaged: it has no index") from None


def _safetensors(safetensors: Any, path: Path) -> list[Found]:
    with safetensors.safe_open(path, "numpy") as file:
        return named.among(file.keys(), file.get_tensor)


def _npz(_: Any, path: Path) -> list[Found]:
    with np.load(path, allow_pickle=False) as file:
        return named.among(file, file.__getitem__)


def _hdf5(h5py: Any, path: Path) -> list[Found]:
    with h5py.File(path, "r") as file:
        config = file.attrs.get("model_config")
        return keras.read(file, None if config is None else json.loads(config), file.attrs.get("keras_version"))


def _keras_archive(h5py: Any, path: Path) -> list[Found]:
    with zipfile.ZipFile(path) as archive, h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
        config, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
        return keras.read(file, config, metadata["keras_version"])


def _onnx(_: Any, path: Path) -> list[Found]:
    from tilestep.weights import onnx_file

    return onnx_file.read(path)

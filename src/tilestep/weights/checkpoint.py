"""PyTorch checkpoints, read by `torch.load(weights_only=True)` with blanks in place of the objects that it refuses."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import threading
import zipfile
from collections import OrderedDict, deque
from pathlib import Path
from typing import Any

from numpy.lib.array_utils import byte_bounds

from tilestep.weights import named
from tilestep.weights.candidates import Contents, Refused

_MOST_UNSTORED = 1 << 20  # bytes. An expanded tensor is saved as such, so a small file can declare any size
_LOCK = threading.Lock()  # PyTorch has one list of allowed names for the whole process


class PickledObject:
    """Takes the place of a class or function, and of what it would have made. It keeps nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dictionary:
    """For the likes of `defaultdict`, as PyTorch puts items only into plain dictionaries."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read(path: Path) -> Contents:
    import torch

    try:
        with _LOCK, path.open("rb") as file:  # given a path, torch.load goes by its suffix
            is_archive = file.peek(2).startswith(b"PK")
            if is_archive:
                _check_sums(path)
            skipped = sorted(
                torch.serialization.get_unsafe_globals_in_checkpoint(path if is_archive else _zipped(path))
            )
            blanks: list[Any] = [
                (_Dictionary if name.lower().endswith("dict") else PickledObject, name) for name in skipped
            ]
            with torch.serialization.safe_globals(blanks):
                saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it asks to run {wanted[1]}" if wanted else "it holds more than tensors and plain data"
        if not wanted or not is_archive:
            cause += ", or has a pickle_protocol other than 2, or is truncated or damaged"
        raise _refusal(path, cause) from None
    try:
        contents = named.in_mapping(saved)
    except TypeError:
        if not skipped:
            raise
        contents = Contents([], [])
    if skipped and not contents.candidates:
        listed = ", ".join(skipped[:5]) + " and more" * (len(skipped) > 5)
        raise _refusal(path, f"it has no recurrent weights that can be read without running {listed}")
    for candidate in contents.candidates:
        for name, weight in candidate.weights.items():
            low, high = byte_bounds(weight)
            if weight.nbytes > high - low + _MOST_UNSTORED:
                candidate.refusal = f"{name} has shape {weight.shape}, but only {high - low:,} bytes of it are stored"
    return contents


def _refusal(path: Path, cause: str) -> Refused:
    return Refused(
        f"{path} was not loaded: {cause}. Pickled code is never run; save the model's state_dict() by itself"
    )


def _zipped(path: Path) -> io.BytesIO:
    """The pickle of a checkpoint from before PyTorch 1.6, in an archive: PyTorch lists the names in no other."""
    with path.open("rb") as file:
        for _ in range(4):  # a magic number, a protocol and the writer's type sizes come first
            start = file.tell()
            deque(pickletools.genops(file), maxlen=0)
        size = file.tell() - start
        file.seek(start)
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
            members.writestr("archive/data.pkl", file.read(size))
            members.writestr("archive/version", "3")
    archive.seek(0)
    return archive


def _check_sums(path: Path) -> None:
    """PyTorch writes them, unless told to leave zeros, but does not read them."""
    with zipfile.ZipFile(path) as archive:
        if all(member.CRC or not member.file_size for member in archive.infolist()) and (name := archive.testzip()):
            raise ValueError(f"{name} does not match its checksum")

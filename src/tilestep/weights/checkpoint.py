"""PyTorch checkpoints, read by `torch.load(weights_only=True)` with blanks in place of the objects that it refuses."""

from __future__ import annotations

import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from tilestep.weights import named
from tilestep.weights.found import Found

_LOCK = threading.Lock()  # PyTorch has one list of allowed names for the whole process


class Refused(ValueError):
    """Says why a file that may be whole was not loaded."""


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


def read(torch: Any, path: Path) -> list[Found]:
    skipped: list[str] = []
    try:
        with _LOCK, path.open("rb") as file:  # given a path, torch.load goes by its suffix
            if zipfile.is_zipfile(path):
                _check_sums(path)
                skipped = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            blanks = [(_Dictionary if name.lower().endswith("dict") else PickledObject, name) for name in skipped]
            with torch.serialization.safe_globals(blanks):
                contents = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it asks to run {wanted[1]}" if wanted else "it holds more than tensors and plain data"
        if not wanted or not zipfile.is_zipfile(path):
            cause += ", or has a pickle_protocol other than 2, or is truncated or damaged"
        raise _refusal(path, cause) from None
    try:
        found = named.in_mapping(contents)
    except TypeError:
        if not skipped:
            raise
        found = []
    if skipped and not found:
        listed = ", ".join(skipped[:5]) + " and more" * (len(skipped) > 5)
        raise _refusal(path, f"it has no recurrent weights that can be read without running {listed}")
    return found


def _refusal(path: Path, cause: str) -> Refused:
    return Refused(
        f"{path} was not loaded: {cause}. Pickled code is never run; save the model's state_dict() by itself"
    )


def _check_sums(path: Path) -> None:
    """PyTorch writes them, unless told to leave zeros, but does not read them."""
    with zipfile.ZipFile(path) as archive:
        if all(member.CRC or not member.file_size for member in archive.infolist()) and (name := archive.testzip()):
            raise ValueError(f"{name} does not match its checksum")

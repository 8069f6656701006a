"""Source locations, and the error that points at one."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_COMPILER = tuple(os.path.join(_PACKAGE, layer, "") for layer in ("ir", "language", "backends", "runtime"))


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def author_frame() -> FrameType:
    """The innermost frame that is not the compiler's own."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_COMPILER):
        frame = frame.f_back
    return frame


def here() -> Location:
    frame = author_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


class KernelError(Exception):
    """A mistake in a kernel, found while tracing or running it."""

    def __init__(self, message: str, where: Location | None = None) -> None:
        self.message = message
        self.where = where or here()
        super().__init__(message, self.where)

    def __str__(self) -> str:
        text = linecache.getline(*self.where).strip()
        return f"{self.where}: {self.message}" + (f"\n    {text}" if text else "")

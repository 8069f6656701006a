"""Makes the sessions that other packages open ours."""

from __future__ import annotations

import sys
from types import ModuleType

from tilestep.onnx import session
from tilestep.onnx.original import OriginalSession


class InferenceSession(session.InferenceSession):
    """What `install` puts in place. It is a class of its own, so that `uninstall` leaves other imports of ours."""


def install() -> None:
    """From now on `onnxruntime.InferenceSession` is tilestep's, also in modules that have already imported it by name.

    Sessions that are open, and subclasses that are already defined, stay as they are.
    """
    _replace(OriginalSession, InferenceSession)


def uninstall() -> None:
    """Undoes `install`. Sessions that were opened meanwhile stay tilestep's."""
    _replace(InferenceSession, OriginalSession)


def _replace(old: type, new: type) -> None:
    for name, module in list(sys.modules.items()):
        # Not by getattr, which would wake lazy modules
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if namespace.get("InferenceSession") is old and name != old.__module__:
            namespace["InferenceSession"] = new

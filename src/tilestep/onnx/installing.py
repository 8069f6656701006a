"""Makes the sessions that other packages open ours."""

from __future__ import annotations

import sys
from abc import ABCMeta
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from tilestep.onnx import session
from tilestep.onnx.original import OriginalSession


def _for_any_session(name: str) -> Callable[..., Any]:
    """A subclass from before `install` may call its base by name, which now means ours."""
    ours, theirs = getattr(session.InferenceSession, name), getattr(OriginalSession, name)

    @wraps(ours)
    def method(self: OriginalSession, *arguments: Any, **keywords: Any) -> Any:
        return (ours if isinstance(self, session.InferenceSession) else theirs)(self, *arguments, **keywords)

    return method


class InferenceSession(session.InferenceSession, metaclass=ABCMeta):
    """What `install` puts in place. It is a class of its own, so that `uninstall` leaves other imports of ours."""

    __init__, run, set_providers = map(_for_any_session, ("__init__", "run", "set_providers"))

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        """Every session is still an `onnxruntime.InferenceSession`."""
        return issubclass(other, OriginalSession) if cls is InferenceSession else NotImplemented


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

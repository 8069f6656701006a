"""Writes api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import pkgutil
from pathlib import Path

import numpy as np

import tilestep as ts

MODULES = {  # and the page that introduces each
    "tilestep": "language.md",
    "tilestep:cells": "cells.md",
    "tilestep.weights": "weights.md",
    "tilestep.audio": "audio.md",
    "tilestep.onnx": "onnx.md",
    "tilestep.torch": "pytorch.md",
    "tilestep.export": "export.md",
    "tilestep.export.ascend": "ascend.md",
}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tilestep")


def is_documented(function):
    return inspect.isfunction(getattr(function, "__func__", function)) and is_ours(function) and function.__doc__


def signature(function):
    """Without types, which the source has, and with defaults that read the same on every machine."""
    parts, has_star = [], False
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            parts.append("*")
        has_star |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        text = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + name
        if default is not parameter.empty:
            is_plain = isinstance(default, bool | int | float | str | tuple | None)
            text += f"={repr(default) if is_plain else default if isinstance(default, np.dtype) else '...'}"
        if name not in ("self", "cls") and not name.startswith("_"):
            parts.append(text)
    return f"({', '.join(parts)})"


def entry(heading, value):
    text = inspect.cleandoc(value.__doc__ or "")
    is_generated = inspect.isclass(value) and text.startswith(f"{value.__name__}(")  # a dataclass's or a tuple's
    return f"**`{heading}`**" + (f"\\\n{text}" if text and not is_generated else "")


def members(cls, described):
    """Its documented methods and properties, but for those already described on a base."""
    for base in filter(is_ours, cls.__mro__):
        for name, member in vars(base).items() if base not in described else ():
            function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(cls, name)
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and inspect.getattr_static(cls, name) is member and is_documented(function):
                is_method = callable(getattr(cls, name))
                yield entry(f"{cls.__name__}.{name}{signature(function) if is_method else ''}", function)
        described.add(base)


def entries(module, described):
    own = [name for name, value in inspect.getmembers(module) if not name.startswith("_") and is_own(module, value)]
    for name in sorted(getattr(module, "__all__", own), key=lambda name: (name != "Stack", name.lower())):
        value = getattr(module, name)
        value = value.body if isinstance(value, ts.Cell) else value
        if inspect.isclass(value) and value not in described:
            yield entry(f"class {name}{'' if issubclass(value, Exception) else signature(value)}", value)
            yield from members(value, described)
        elif callable(value) and not inspect.isclass(value) and is_ours(value):
            yield entry(name + signature(value), value)


def is_own(module, value):
    """For a module without `__all__`: it is not just imported for the module's own use."""
    return isinstance(value, ts.Cell) or module is ts or getattr(value, "__module__", None) == module.__name__


def reference():
    parts, described = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."], set()
    for path, page in MODULES.items():
        parts += [f"## {path.replace(':', '.')}", f"See [the guide]({page})."]
        parts += entries(pkgutil.resolve_name(path), described)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")

"""The IR as text. It says everything that code generation depends on, so it also keys the compile cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tilestep.ir.nodes import Block, Function, Options, Value
from tilestep.ir.types import NAMES, is_float


def show(function: Function) -> str:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(v, f'%{v.name or len(names)}')}: {v.type}" for v in values)

    def use(values: Iterable[Value]) -> str:
        return ", ".join([names[value] for value in values])

    def lines(block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            if op.name == "const":
                names[op.result] = _literal(op.attrs["value"])
                continue
            results = f"{define(op.results)} = " if op.results else ""
            attrs = "".join([f" {key}={_attribute(value)}" for key, value in op.attrs.items()])
            yield f"{indent}{results}{op.name}({use(op.operands)}){attrs}"
            for label, inner in zip(("do",) if op.name == "for" else ("then", "else"), op.blocks, strict=False):
                if inner.ops or inner.yields:
                    yield f"{indent}{label}" + (f" ({define(inner.args)}):" if inner.args else ":")
                    yield from lines(inner, indent + "  ")
        if block.yields:
            yield f"{indent}yield {use(block.yields)}"

    changed = {key: value for key, value in function.options._asdict().items() if value != getattr(Options(), key)}
    options = "".join(f" {key}={value}" for key, value in changed.items())
    return "\n".join([f"kernel {function.name}({define(function.body.args)}){options}:", *lines(function.body, "  ")])


def _literal(value: Any) -> str:
    name = NAMES[value.dtype]
    text = repr(float(value) if is_float(value.dtype) else value.item())
    if text == "nan":
        text = f"nan:{value.tobytes().hex()}"
    return text if name in ("int64", "bool") else f"{name}({text})"


def _attribute(value: Any) -> str:
    if isinstance(value, np.dtype):
        return NAMES[value]
    return value.__name__ if isinstance(value, type) else repr(value)

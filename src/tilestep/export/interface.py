"""What the caller of an export sees, whatever language it is called from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilestep.export.variants import Source, Variant
from tilestep.ir.symbols import Symbol
from tilestep.ir.types import DType, Shape
from tilestep.runtime.program import Buffer

Size: TypeAlias = "int | float | str | tuple[str, Size, Size]"
"""A number, the name of a free size, or one of `symbols.OPERATIONS` with its operands."""


class Argument(NamedTuple):
    """An array of the caller's."""

    name: str  # an identifier
    dtype: DType
    shape: tuple[Size, ...]
    strides: Shape | None  # in elements; None if dense
    is_written: bool
    is_optional: bool  # NULL stands for zeros
    shares_with: tuple[str, ...]  # outputs that may be the same array as this input


class Interface(NamedTuple):
    """`run` takes the sizes, the packed weights if there are `weights`, the arrays, the workspace and its size."""

    sizes: dict[str, range]
    arrays: list[Argument]
    weights: list[Argument]  # that `pack` takes


def describe(source: Source, variants: Sequence[Variant]) -> Interface:
    program, (values, steps) = variants[0].program, variants[0].record.replay
    buffers, sizes = program.inputs + program.outputs, identifiers(source.sizes)
    made_by = {step.result: step for step in steps}

    def formula(slot: int) -> Size:
        if not (step := made_by.get(slot)):
            return sizes[slot] if slot < len(sizes) else values[slot]
        a, b = formula(step.a), formula(step.b)
        return ("sub", a, -b) if step.operation == "add" and isinstance(b, int) and b < 0 else (step.operation, a, b)

    def shape(buffer: Buffer) -> tuple[Size, ...]:
        return tuple([formula(size.slot) if type(size) is Symbol else size for size in buffer.shape])

    def argument(name: str, buffer: Buffer) -> Argument:
        allocation = buffer.allocation
        is_input = allocation.kind == "input"
        strides = None if source.sizes or buffer.is_dense else buffer.strides
        is_optional = is_input and allocation.name in source.optional
        return Argument(name, buffer.dtype, shape(buffer), strides, allocation.written, is_optional, ())

    names = identifiers(buffer.allocation.name for buffer in buffers)
    arguments = [*map(argument, names, buffers)]
    outputs = list(zip(buffers, arguments, strict=True))[len(program.inputs) :]
    points = np.vstack([variant.points for variant in variants])

    def is_alike(a: Buffer, b: Buffer) -> bool:
        """By value: a state's size may have a name of its own, which the model ties to another."""
        pairs = zip(a.shape, b.shape, strict=False)
        same = (np.array_equal(variants[0].at(points, m), variants[0].at(points, n)) for m, n in pairs)
        return a.dtype == b.dtype and len(a.shape) == len(b.shape) and all(same)

    arrays, weights = list[Argument](), list[Argument]()
    for buffer, each in zip(buffers, arguments, strict=True):
        if not each.is_written and not buffer.allocation.steady and (each.is_optional or source.in_place):
            each = each._replace(shares_with=tuple([out.name for output, out in outputs if is_alike(buffer, output)]))
        (weights if buffer.allocation.steady else arrays).append(each)
    served = [range(min(v.least[i] for v in variants), max(v.most[i] for v in variants) + 1) for i in range(len(sizes))]
    return Interface(dict(zip(sizes, served, strict=True)), arrays, weights)


def identifiers(names: Iterable[str]) -> list[str]:
    """They differ in capitals too."""
    found: list[str] = []
    taken: set[str] = set()
    for name in names:
        identifier = "_".join(re.findall("[A-Za-z0-9]+", str(name))) or "array"
        while identifier.upper() in taken:
            identifier += f"_{len(found)}"
        found.append(identifier)
        taken.add(identifier.upper())
    return found


def spelt(size: Size, forms: Mapping[str, str]) -> str:
    """As source text. `forms` has a format for each operation, and one under "name" for a free size."""
    if isinstance(size, tuple):
        return forms[size[0]].format(spelt(size[1], forms), spelt(size[2], forms))
    return forms["name"].format(size) if isinstance(size, str) else repr(size)


def names_in(size: Size) -> set[str]:
    if isinstance(size, tuple):
        return names_in(size[1]) | names_in(size[2])
    return {size} if isinstance(size, str) else set()

"""Python's and NumPy's objects, as generated code sees them."""

from __future__ import annotations

from typing import NamedTuple

from tilestep.backends.cpu.emit import Code, Reg
from tilestep.runtime.native.fields import Fields

WRITEABLE, C_CONTIGUOUS = 0x400, 0x1


class ArrayFields(NamedTuple):
    """The type pointer ends CPython's object header. The fields of NumPy's array follow, as its ABI fixes them."""

    type: int
    data: int
    rank: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


def symbol(code: Code, name: str) -> Reg:
    """The address of one of Python's objects."""
    code.module.declarations[name] = f'declare void @"{name}"()'
    return Fields(code.address_of(name)).word


def new_reference(item: Reg) -> Reg:
    item.code.call("Py_IncRef", "void", item)
    return item

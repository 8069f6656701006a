"""What each PTO instruction does, on NumPy arrays of its operands' valid regions, and roughly what it costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tilestep.backends.ascend.chips import FRACTAL, Pipe

Array = np.ndarray[Any, Any]
_COMPARISONS = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal}
_BINARY = {
    "TADD": np.add,
    "TSUB": np.subtract,
    "TMUL": np.multiply,
    "TDIV": np.divide,
    "TMIN": np.minimum,
    "TMAX": np.maximum,
    "TAND": np.bitwise_and,
    "TOR": np.bitwise_or,
    "TXOR": np.bitwise_xor,
    "TSHL": np.left_shift,
    "TSHR": np.right_shift,
}
_UNARY = {
    "TEXP": np.exp,
    "TLOG": np.log,
    "TSQRT": np.sqrt,
    "TABS": np.absolute,
    "TMOV": np.copy,
    "TTRANS": np.transpose,
}
_REDUCTIONS = {"SUM": np.add, "MIN": np.minimum, "MAX": np.maximum}


def _converted(out: Array, x: Array, mode: str, saturation: str = "ON") -> Array:
    if x.dtype == out.dtype:
        return np.floor(x) if mode.endswith("FLOOR") else np.rint(x)
    if x.dtype == np.float32 and saturation.endswith("ON"):
        largest = float(ml_dtypes.finfo(out.dtype).max)
        x = np.clip(x, -largest, largest)
    return x.astype(out.dtype)


def _selected(out: Array, mask: Array, a: Array, b: Array, spare: Array) -> Array:
    return np.where(np.unpackbits(mask, axis=1, bitorder="little"), a, b)


def _product(a: Array, b: Array) -> Array:
    return a.astype(np.float32) @ b.astype(np.float32)


MEANINGS: dict[str, Callable[..., Any]] = {
    **{name + s: lambda out, a, b, *spare, f=f: f(a, b) for name, f in _BINARY.items() for s in ("", "S")},
    **{name: lambda out, x, *spare, f=f: f(x) for name, f in _UNARY.items()},
    **{"TROW" + name: lambda out, x, spare, f=f: f.reduce(x, 1, keepdims=True) for name, f in _REDUCTIONS.items()},
    **{"TCOL" + name: lambda out, x, f=f: f.reduce(x, 0, keepdims=True) for name, f in _REDUCTIONS.items()},
    **dict.fromkeys(("TLOAD", "TSTORE"), lambda out, x: x.reshape(out.shape)),
    **dict.fromkeys(("TEXPANDS", "TROWEXPAND", "TCOLEXPAND"), lambda out, x: x),
    "TSTORE_ADD": lambda out, x: out + x.reshape(out.shape),
    "TCI": lambda out, first: first + np.arange(out.shape[1]),
    "TCVT": _converted,
    "TCMP": lambda out, a, b, mode: np.packbits(_COMPARISONS[mode[-2:]](a, b), axis=1, bitorder="little"),
    "TSEL": _selected,
    "TGATHER": lambda out, x, index, spare: x[0, index],
    "TEXTRACT": lambda out, x, row, column: x[row : row + out.shape[0], column : column + out.shape[1]],
    "TMATMUL": lambda out, a, b: _product(a, b),
    "TMATMUL_ACC": lambda out, total, a, b: total + _product(a, b),
}
"""From the operands to the new contents of the first."""

# Guesses, good for seeing what overlaps and no more: cycles to start, and bytes of the result in each further cycle.
_COSTS = {Pipe.S: (2, 4), Pipe.V: (16, 256), Pipe.MTE1: (20, 256), Pipe.FIX: (100, 128)}
_TRANSFER = 100, 64
CYCLES_PER_MICROSECOND = 1800


def estimated_cycles(pipe: Pipe, operands: list[Any]) -> float:
    if pipe == Pipe.M:
        return 20 + operands[0].size * operands[-1].shape[0] * operands[-1].itemsize / (2 * FRACTAL**3)
    start, rate = _COSTS.get(pipe, _TRANSFER)
    return start + max((x.nbytes for x in operands if isinstance(x, np.ndarray)), default=0) / rate

"""Calls whose shapes may never come again. A plan for each would take longer to make than to run.

They share a few plans, one for each power of two of output, which take addresses and read their sizes at run time.
"""

from __future__ import annotations

import numpy as np

import tilestep.language as ts
from tilestep.backends.cpu.target import host
from tilestep.ir.types import DType
from tilestep.ops.repeat_interleave import kernels
from tilestep.ops.repeat_interleave.counts import workers_for
from tilestep.ops.repeat_interleave.kernels import Sizes
from tilestep.ops.repeat_interleave.schedule import SECONDS_PER_BYTE, cycle_of
from tilestep.runtime.arrays import Array
from tilestep.runtime.memo import PlanCache, is_interpreting
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Program

# Past these, a plan of the call's own pays for itself at once.
_MOST_BYTES = 1 << 26
_MOST_TINY_ROWS = 1 << 14

_plans: PlanCache[Plan] = PlanCache()


def suits(sizes: Sizes) -> bool:
    """`sizes.width` is in bytes."""
    outer, rows, total, width = sizes
    few = width > host().vector_bytes or outer * rows <= _MOST_TINY_ROWS
    return few and rows > 0 and 0 < outer * total * width <= _MOST_BYTES and not is_interpreting()


def run(x: Array | None, counts: Array | None, sizes: Sizes, out: Array) -> None:
    """The arrays are dense and apart. Without `counts`, all rows have one count; without `x`, they are indices."""
    lanes, given = host().vector_bytes, [array for array in (x, counts, out) if array is not None]
    tiny, long = x is not None and sizes.width <= lanes, sizes.width >= kernels.LONG_ROW
    key = (
        out.dtype if x is None else None,
        None if counts is None else counts.dtype,
        tiny,
        long,
        out.nbytes.bit_length(),
    )
    plan = _plans.get(key, lambda: _plan(*key))
    numbers = np.array(sizes._replace(width=1) if x is None else sizes, np.int64)
    cycle = [cycle_of(sizes.width, lanes)] if tiny else []
    plan.finish(plan.entry(*[array.ctypes.data for array in given], numbers, *cycle))


def _plan(index_type: DType | None, count_type: DType | None, tiny: bool, long: bool, bits: int) -> Plan:
    program, size, element = Program(), 1 << bits, ts.uint8 if index_type is None else index_type
    lanes = program.target.vector_bytes // element.itemsize
    unbounded = (1 << 55,)
    x = program.input("x", unbounded, ts.uint8) if index_type is None else None
    counts = None if count_type is None else program.input("repeats", unbounded, count_type)
    out, sizes = program.input("y", unbounded, element), program.input("sizes", (len(Sizes._fields),), ts.int64)
    cycle = program.input("cycle", (lanes,), ts.uint8) if tiny else None
    program.launch(
        kernels.copy_any_rows,
        workers_for(program, size // 2),
        *(x, out, counts, sizes, cycle),
        constants={"lanes": lanes, "long": long},
        seconds=size * SECONDS_PER_BYTE,
    )
    return Plan(program, hosted=True)

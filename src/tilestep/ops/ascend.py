"""The operators' schedules for Ascend NPUs. They give programs, which `tilestep.export.ascend` lowers."""

from __future__ import annotations

import numbers
from typing import Any

from tilestep.backends.ascend.chips import CHIPS
from tilestep.ops.recurrent import gathered
from tilestep.ops.recurrent.ascend import AscendProgram
from tilestep.ops.repeat_interleave.ascend import schedule as repeat
from tilestep.ops.repeat_interleave.operators import repeat_interleave
from tilestep.runtime.program import Program

MAX_CORES = 64
_USUAL_CORES = min(chip.cores for chip in CHIPS.values())


def new_program(cores: int) -> Program:
    if not isinstance(cores, numbers.Integral) or not 1 <= cores <= MAX_CORES:
        raise ValueError(f"cores is {cores!r}; expected a whole number from 1 to {MAX_CORES}")
    return AscendProgram(threads=int(cores))


def schedule(operator: Any, /, *args: Any, cores: int = _USUAL_CORES, **options: Any) -> Program:
    """The program for `operator(*args, **options)` on `cores` clusters.

    `operator` is `ts.gru`, `ts.lstm`, a cell or `ts.repeat_interleave`. The program takes the arrays, in the order
    that `operator.plan` does, and dense. Only their shapes and types are kept, and the totals of any counts.
    """
    program = new_program(cores)
    if options.pop("out", None) is not None:
        raise TypeError("out was given; a program for an NPU gets its outputs when it is run")
    if operator is repeat_interleave:
        repeat.add_call(program, *args, **options)
    elif hasattr(operator, "request") and hasattr(call := operator.request(*args, **options), "recurrence"):
        arrays = gathered(call.given)
        for name, array in arrays.items():
            program.input(name, array.shape, array.dtype)
        call.recurrence().with_values(arrays).add_phase(program, "inference")
    else:
        raise TypeError(
            f"{operator!r} has no schedule for an NPU; expected ts.gru, ts.lstm, a cell or ts.repeat_interleave"
        )
    return program

"""The program that a frozen stack is exported as."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

from tilestep.backends.cpu.target import Target
from tilestep.export.outline import MAX_STEPS, PROBES, Outline, outline
from tilestep.ir import types as t
from tilestep.ops.recurrent import Sizes, Stack
from tilestep.runtime.program import Program

OPTIONAL_INPUTS = ("lengths", "mask", "reset", "keep")


def stack_outline(stack: Stack, target: Target, batch: int, steps: int | None, inputs: Sequence[str]) -> Outline:
    for name, count in {"batch": batch, "steps": 1 if steps is None else steps}.items():
        if not isinstance(count, numbers.Integral) or not 1 <= int(count) <= MAX_STEPS:
            raise ValueError(f"{name} is {count!r}; expected a whole number from 1 to {MAX_STEPS:,}")
    inputs = [inputs] if isinstance(inputs, str) else list(inputs)
    if unknown := [name for name in inputs if name not in OPTIONAL_INPUTS]:
        raise ValueError(f"inputs has {unknown[0]!r}; expected any of {', '.join(OPTIONAL_INPUTS)}")
    counts = PROBES if steps is None else [int(steps)]
    programs = [_program(stack, target, int(batch), count, inputs) for count in counts]
    return outline(programs, [f"{name}0" for name in stack.cell.states])


def _program(stack: Stack, target: Target, batch: int, steps: int, inputs: Sequence[str]) -> Program:
    cell, sizes = stack.cell, Sizes(stack.hidden_size, stack.output_size)
    leading = (batch, steps) if stack.batch_first else (steps, batch)
    depth = stack.num_layers * (1 + stack.bidirectional)
    shapes: dict[str, t.Shape] = {"x": (*leading, stack.input_size)}
    shapes |= {f"{name}0": (depth, batch, n) for name, n in cell.sized(sizes).states.items()}
    optional = {"lengths": (batch,), "mask": leading, "reset": leading, "keep": (depth, batch, sizes.output)}
    shapes |= {name: optional[name] for name in OPTIONAL_INPUTS if name in inputs}
    shapes |= {name: (*leading, sizes.of(width)) for name, width in cell.step_inputs.items()}
    shapes |= {name: (batch, sizes.of(width)) for name, width in cell.sequence_inputs.items()}
    dtypes = {"lengths": t.int64, "mask": t.bool_, "reset": t.bool_}
    program = Program(target=target, threads=1)
    stack.add_to(program, {name: program.input(name, shapes[name], dtypes.get(name, stack.dtype)) for name in shapes})
    return program

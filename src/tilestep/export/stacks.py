"""A frozen stack as something to export."""

from __future__ import annotations

from collections.abc import Sequence

from tilestep.export.variants import MAX_SIZE, Declared, Source, checked_size, declaring
from tilestep.ir import types as t
from tilestep.recurrent import Stack
from tilestep.runtime.program import Program

OPTIONAL_INPUTS = ("lengths", "mask", "reset", "keep")


def stack_inputs(stack: Stack, batch: int | None, steps: int | None, inputs: Sequence[str]) -> dict[str, Declared]:
    """By default there is one sequence, and "steps" is free."""
    batch = 1 if batch is None else checked_size("batch", batch)
    length = "steps" if steps is None else checked_size("steps", steps)
    inputs = [inputs] if isinstance(inputs, str) else list(inputs)
    if unknown := [name for name in inputs if name not in OPTIONAL_INPUTS]:
        raise ValueError(f"inputs has {unknown[0]!r}; expected any of {', '.join(OPTIONAL_INPUTS)}")
    cell, sizes = stack.cell, stack.frozen.sizes
    leading = (batch, length) if stack.batch_first else (length, batch)
    depth = stack.num_layers * (1 + stack.bidirectional)
    own = {name: sizes.of(shape) for name, shape in cell.shapes.items()}
    shapes: dict[str, tuple[int | str, ...]] = {"x": (*leading, *([stack.input_size] if cell.gates else own["x"]))}
    shapes |= {f"{name}0": (depth, batch, *own[name]) for name in cell.states}
    optional = {"lengths": (batch,), "mask": leading, "reset": leading, "keep": (depth, batch, sizes.output)}
    shapes |= {name: optional[name] for name in OPTIONAL_INPUTS if name in inputs}
    shapes |= {name: (*leading, *own[name]) for name in cell.step_inputs}
    shapes |= {name: (batch, *own[name]) for name in cell.sequence_inputs}
    dtypes = dict.fromkeys(shapes, t.as_dtype(stack.dtype)) | {"lengths": t.int64, "mask": t.bool_, "reset": t.bool_}
    dtypes |= {name: t.as_dtype(dtype) for name, dtype in cell.dtypes.items()}
    return {name: Declared(dtypes[name], shape) for name, shape in shapes.items()}


def stack_source(stack: Stack, inputs: dict[str, Declared], weights_at_run_time: bool) -> Source:
    if weights_at_run_time and stack.precision:
        raise ValueError(f"precision is {stack.precision!r}, but weights that are given at run time are not quantised")
    if weights_at_run_time and getattr(stack, "mask_value", None) is not None:
        raise ValueError("with weights at run time a stack cannot find its mask; use mask_value=None and pass a mask")
    weights = {name: Declared(w.dtype, w.shape) for name, w in stack.weights().items()} if weights_at_run_time else {}

    def add(program: Program) -> None:
        add_call = stack.recurrence.add_forward if weights else stack.add_to
        add_call(program, dict(zip(inputs | weights, program.inputs, strict=True)))

    sizes = {"steps": range(MAX_SIZE + 1)} if "steps" in inputs["x"].shape else {}
    return Source(declaring(inputs | weights, add, weights), sizes, [f"{name}0" for name in stack.cell.states])

"""The gradient of `repeat_interleave` as part of any program: the sum over each row's copies."""

from __future__ import annotations

from importlib import import_module

from tilestep.ops.repeat_interleave.shapes import as_rows
from tilestep.runtime.program import Buffer, Program


def add_gradient(program: Program, grad: Buffer, counts: int | Buffer, axis: int | None, out: Buffer) -> None:
    """Adds launches that fill `out`, shaped like x, from the gradient of the result. Both are dense, of a float type.

    `counts` and `axis` are as for `add_repeat`.
    """
    if program.device == "ascend":
        raise ValueError("the gradient of repeat_interleave has no schedule for an NPU")
    grad, out = as_rows(grad, axis), as_rows(out, axis)
    import_module(f".{program.device}.schedule", __package__).add_gradient(program, grad, counts, out.shape[1], out)

"""`repeat_interleave` as part of any program. Each device has a folder of its own for the launches."""

from __future__ import annotations

from importlib import import_module

from tilestep.ops.repeat_interleave.shapes import as_rows
from tilestep.runtime.program import Buffer, Program


def add_repeat(program: Program, x: Buffer | None, counts: int | Buffer, axis: int | None, out: Buffer) -> None:
    """Adds launches that fill the dense `out`, whose shape is the `repeated_shape` of x's.

    `counts` is a number, or a buffer with one axis that holds one count or one for each row. A buffer is checked
    against the size of `out` before anything is written. `axis` is not negative. `x` is dense or has `row_strides`;
    if it is None, the rows are the indices of `counts`.
    """
    x = x and as_rows(x, axis)
    rows = x.shape[1] if x else counts.size if isinstance(counts, Buffer) else 1
    import_module(f".{program.device}.schedule", __package__).add_repeat(program, x, counts, rows, as_rows(out, axis))

"""Adds a layer's launches to a program for an NPU."""

from __future__ import annotations

from collections.abc import Sequence

import tilestep.language as ts
from tilestep.ops.recurrent.ascend.forward import BLOCK, Tiling, Work, fitted, input_product, recurrence
from tilestep.ops.recurrent.core.layer import Batch, Gradients, Layer, add_packed_batch, check_length
from tilestep.ops.recurrent.core.weights import FrozenWeights
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_ROWS = 16  # sequences in a group: the matrix unit's smallest tile
_UNITS = 64  # hidden units in one application of the cell: a vector instruction's 256 bytes


class AscendProgram(Program):
    """Its `threads` are the clusters that it may use."""

    device = "ascend"


def add_batch(
    program: Program, steps: int, size: int, lengths: Buffer | None, batch_sizes: Buffer | None, rows: int
) -> Batch[Buffer, int]:
    """Each sequence keeps its place."""
    if batch_sizes is not None:  # the offsets say how many rows are live
        return add_packed_batch(program, size, batch_sizes, rows)._replace(lengths=None)
    if lengths is not None:
        program.launch(_check_lengths, 1, lengths, steps)
    return Batch(steps, size, lengths)


@kernel(checked=False)
def _check_lengths(lengths: ts.Tensor, steps: ts.Tile) -> None:
    for row in ts.range(lengths.shape[0]):
        check_length(lengths[row], steps)


def add_forward(program: Program, layers: Sequence[Layer], recompute: bool, frozen: FrozenWeights | None) -> None:
    if layers[0].x.dtype == ts.float64:
        raise TypeError("x has type float64, which an NPU lacks; expected float16, bfloat16 or float32")
    if frozen and frozen.precision:
        raise ValueError(f"precision is {frozen.precision!r}; on an NPU the products are in the weights' own type")
    if layers[0].tape:
        raise NotImplementedError("an NPU has no backward pass, and keeps no tape")
    for layer in layers:
        _add_layer(program, layer)


def add_backward(program: Program, layer: Layer, wanted: Gradients, recompute: bool) -> None:
    raise NotImplementedError("an NPU has no backward pass")


def _add_layer(program: Program, layer: Layer) -> None:
    cell, x, size = layer.cell, layer.x, layer.batch.size
    units, groups = cell.hidden if cell.coupled else min(cell.hidden, _UNITS), ts.cdiv(size, _ROWS)
    # Groups never wait for each other. Shares meet at every step, which pays only while most cores would be idle.
    shares = min(ts.cdiv(cell.hidden, units), program.threads) if cell.hidden_gates else 1
    shares = shares if shares > 2 * groups else 1
    program.note(
        f"schedule: {groups} group(s) of up to {_ROWS} sequences, in tiles of {units} hidden units, "
        + (f"with each step shared among {shares} cores" if shares > 1 else "each on one core")
    )
    work = Work(
        program.temporary((*x.shape[:2], cell.gates, cell.hidden), ts.float32),
        program.temporary((size, cell.hidden_gates, cell.hidden), ts.float32),
        program.temporary((2, size, cell.output), x.dtype),
        [program.temporary((size, width), ts.float32) for width in cell.states.values()],
    )
    for d, (w_ih, *others, params) in enumerate(layer.weights):
        _add_input_product(program, x, w_ih, work.x)
        by_gate = [part and part.split(0, part.shape[0] // cell.hidden, cell.hidden) for part in others]
        # A stride of 0 lets every direction find this one's parameters.
        own = {name: param.view(None)._replace(shape=(d + 1, *param.shape)) for name, param in params.items()}
        tiling = Tiling(fitted(size, _ROWS), units, d, layer.reverse or d == 1)
        arguments = layer.batch, *by_gate, own, layer.initial, layer.results, layer.extras, work
        program.launch(cell.own(recurrence), (shares, groups), *arguments, constants={"cell": cell, "tiling": tiling})


def _add_input_product(program: Program, x: Buffer, w_ih: Buffer, out: Buffer) -> None:
    out = out.reshape(*x.shape[:2], w_ih.shape[0])
    if x.is_dense:
        x, out = (part.reshape(1, x.shape[0] * x.shape[1], part.shape[2]) for part in (x, out))
    elif x.shape[0] > x.shape[1]:
        x, out = x.transpose(1, 0, 2), out.transpose(1, 0, 2)
    tile = tuple(fitted(size, BLOCK) for size in (x.shape[1], *w_ih.shape))
    grid = ts.cdiv(w_ih.shape[0], tile[1]), ts.cdiv(x.shape[1], tile[0]), x.shape[0]
    program.launch(input_product, grid, x, w_ih, out, constants={"tile": tile})

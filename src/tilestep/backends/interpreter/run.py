"""Runs a grid of workers, each until its next barrier."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilestep.backends.interpreter.memory import Array, Hazard, Memory, Region
from tilestep.ir.nodes import READS, WRITES, Access, Block, Function, Op, Value
from tilestep.ir.source import KernelError
from tilestep.ir.table import OPS, poison, region
from tilestep.ir.types import TensorType, TileType
from tilestep.ir.verify import verify


def interpret(function: Function, grid: Sequence[int], args: Sequence[Any], memory: Memory | None = None) -> None:
    """Runs `function` on a three-axis grid. `args` holds an array or a number for each of its arguments."""
    verify(function)
    bound = dict(zip(function.body.args, args, strict=True))
    tensors = [arg for arg in bound if isinstance(arg.type, TensorType)]
    regions = dict(zip(tensors, (memory or Memory()).regions([bound[arg] for arg in tensors]), strict=True))
    values = {arg: given if arg in regions else np.asarray(given, arg.dtype) for arg, given in bound.items()}
    positions = [position[::-1] for position in itertools.product(*map(range, reversed(grid)))]
    barriers = function.ops("barrier")
    gang_size = 1 if not barriers else grid[0] if barriers[0].attrs["axis"] == 0 else len(positions)
    with np.errstate(all="ignore"):
        for first in range(0, len(positions), max(1, gang_size)):
            # clock[w] counts the barriers that this gang has passed together with worker w.
            clock = np.zeros(len(positions), np.int32) if barriers else None
            members = range(first, first + gang_size)
            runs = [_Worker(i, positions, grid, clock, values, regions).run(function.body) for i in members]
            while any(waiting := [next(run, None) for run in runs]):
                stuck = next(op for op in waiting if op)
                if not all(waiting):
                    absent = positions[first + waiting.index(None)]
                    raise KernelError(f"deadlock: worker {absent} ends without reaching this barrier", stuck.where)
                assert clock is not None
                clock[members.start : members.stop] += 1


class _Worker:
    def __init__(
        self,
        number: int,
        positions: list[tuple[int, ...]],
        grid: Sequence[int],
        clock: Array | None,
        values: dict[Value, Any],
        regions: dict[Value, Region],
    ) -> None:
        self.number, self.positions, self.grid, self.clock = number, positions, grid, clock
        self.values, self.regions = dict(values), dict(regions)

    def run(self, block: Block) -> Iterator[Op]:
        """Yields each barrier as it is reached."""
        values = self.values
        for op in block.ops:
            operands = [values[value] for value in op.operands]
            if op.name == "for":
                (body,), (start, stop, *state) = op.blocks, operands
                for index in range(start, stop, op.attrs["step"]):
                    if "until" in op.attrs and state[op.attrs["until"]]:
                        break
                    values.update(zip(body.args, [np.asarray(index, np.int64), *state], strict=True))
                    yield from self.run(body)
                    state = [values[value] for value in body.yields]
                values.update(zip(op.results, state, strict=True))
            elif op.name == "if":
                taken = op.blocks[0 if operands[0] else 1]
                yield from self.run(taken)
                values.update(zip(op.results, [values[value] for value in taken.yields], strict=True))
            elif op.name == "barrier":
                yield op
            else:
                meaning = OPS[op.name].meaning
                result = meaning(*operands, **op.attrs) if meaning else EFFECTS[op.name](self, op, *operands)
                if op.results:
                    values[op.result] = np.asarray(result, op.result.dtype)

    def scratch(self, op: Op) -> Array:
        array = poison(TileType(op.result.dtype, op.result.shape))
        self.regions[op.result] = Region(*byte_bounds(array), array.itemsize, fresh=True)
        return array

    def check(self, op: Op, holds: Array) -> None:
        if not holds:
            raise failure(op)

    def access(self, op: Op, array: Array, *_: Any) -> Array | None:
        access = Access.of(op)
        inside = region([self.values[extent] for extent in access.valid])
        lanes = np.indices(access.shape, sparse=True)
        index = [
            np.broadcast_to(self.values[start] + (0 if step is None else lanes[step]), access.shape)[inside]
            for start, step in zip(access.index, access.steps, strict=True)
        ]
        kind = "read" if op.name in READS else "add" if op.name == "scatter_add" else "write"
        try:
            self._touch(kind, access.tensor, array, index)
        except Hazard as hazard:
            name = f"`{access.tensor.name}`" if access.tensor.name else "scratch"
            raise KernelError(
                f"{op.name} of {name} in worker {self.positions[self.number]} {hazard}", op.where
            ) from None
        if access.stored is None:
            tile = poison(TileType(op.result.dtype, access.shape))
            tile[inside] = array[tuple(index)]
            return tile
        stored = self.values[access.stored][inside]
        if kind == "add":
            np.add.at(array, tuple(index), stored)
        else:
            array[tuple(index)] = stored
        return None

    def _touch(self, kind: str, tensor: Value, array: Array, index: list[Array]) -> None:
        for axis, (at, size) in enumerate(zip(index, array.shape, strict=True)):
            outside = (at < 0) | (at >= size)
            if outside.any():
                raise Hazard(f"is out of bounds: index {np.asarray(at)[outside][0]} on axis {axis}, of size {size}")
        shadow = self.regions[tensor]
        rival = shadow.touch(kind, shadow.cells(array, index), self.number, self.clock)
        if rival is not None:
            raise Hazard(f"races with worker {self.positions[rival]}: no barrier lies between their accesses")


def failure(op: Op) -> Exception:
    """The exception for a `check` that does not hold, or for an access that native code finds out of bounds."""
    if op.name != "check":
        name = f"`{op.operands[0].name}`" if op.operands[0].name else "scratch"
        return KernelError(f"{op.name} of {name} is out of bounds; ts.interpreted() shows the index", op.where)
    error, message = op.attrs["error"], op.attrs["message"]
    return KernelError(message, op.where) if error is KernelError else error(message)


EFFECTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(READS + WRITES, _Worker.access),
    "scratch": _Worker.scratch,
    "check": _Worker.check,
    "prefetch": lambda *_: None,
    "extent": lambda worker, op, array: array.shape[op.attrs["axis"]],
    "worker": lambda worker, op: worker.positions[worker.number][op.attrs["axis"]],
    "workers": lambda worker, op: worker.grid[op.attrs["axis"]],
}

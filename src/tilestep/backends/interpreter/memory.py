"""Shadow memory: which elements have been written, and which worker touched each last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

Array = np.ndarray[Any, Any]
_NOBODY = -1


class Hazard(Exception):
    """A bad access. The interpreter adds the tensor's name and the source line."""


class _Touches:
    """For each element, a worker that touched it and that worker's barrier count at the time."""

    def __init__(self, size: int) -> None:
        self.worker = np.full(size, _NOBODY, np.int32)
        self.time = np.zeros(size, np.int32)

    def unordered(self, cells: Array, me: int, clock: Array | None) -> int | None:
        """Another worker whose touch no barrier separates from now."""
        workers = self.worker[cells]
        racing = (workers != _NOBODY) & (workers != me)
        if clock is not None:
            racing &= self.time[cells] >= clock[workers]
        return int(workers[racing][0]) if racing.any() else None


class Region:
    """A stretch of addresses, shadowed in cells of `grain` bytes."""

    def __init__(self, low: int, high: int, grain: int, fresh: bool) -> None:
        self.low, self.high, self.grain = low, high, grain
        self.size = -((low - high) // grain)
        self.written = np.zeros(self.size, bool) if fresh else None
        self.touches: dict[tuple[str, int], _Touches] = {}

    def cells(self, array: Array, index: Sequence[Array]) -> Array:
        offset = array.ctypes.data - self.low + sum(i * stride for i, stride in zip(index, array.strides, strict=True))
        return (np.reshape(offset, (-1, 1)) // self.grain + np.arange(array.itemsize // self.grain)).ravel()

    def touch(self, kind: str, cells: Array, me: int, clock: Array | None) -> int | None:
        """Records a "read", "write" or "add". Returns a worker that it races with, if there is one."""
        if self.written is not None:
            if kind != "write" and not self.written[cells].all():
                raise Hazard("reads memory that nothing has written")
            self.written[cells] = True
        for (other_kind, _), touches in self.touches.items():
            conflicts = kind == "write" or kind != other_kind
            if conflicts and (rival := touches.unordered(cells, me, clock)) is not None:
                return rival
        # Without barriers, workers run one after another, so the first to touch a cell is the one to remember.
        key = (kind, 0 if clock is None else me)
        touches = self.touches.get(key) or self.touches.setdefault(key, _Touches(self.size))
        if clock is None:
            cells = cells[touches.worker[cells] == _NOBODY]
        touches.worker[cells] = me
        touches.time[cells] = 0 if clock is None else clock[me]
        return None


class Memory:
    """The regions of one launch, or of several that share buffers."""

    def __init__(self) -> None:
        self._regions: list[Region] = []

    def add_fresh(self, array: Array) -> None:
        """Marks `array` as holding nothing yet."""
        self._regions.append(Region(*byte_bounds(array), 1, fresh=True))

    def regions(self, arrays: Sequence[Array]) -> list[Region]:
        """Starts a launch. Arrays that overlap get the same region."""
        for region in self._regions:
            region.touches.clear()
        known, merged = list(self._regions), list[list[int]]()
        for low, high, array in sorted(((*byte_bounds(a), a) for a in arrays), key=lambda bounds: bounds[0]):
            if not merged or low >= merged[-1][1]:
                merged.append([low, high, array.itemsize])
            start, end, grain = merged[-1]
            merged[-1][1:] = max(end, high), int(np.gcd.reduce([grain, array.itemsize, low - start, *array.strides]))
        known += [Region(low, high, grain, fresh=False) for low, high, grain in merged]
        bounds = [byte_bounds(array) for array in arrays]
        return [next(region for region in known if region.low <= low and high <= region.high) for low, high in bounds]

"""Chooses a schedule for `repeat_interleave` and adds its launches to a program. Nothing here sees an array."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

import tilestep.language as ts
from tilestep.ops.repeat_interleave.counts import Runs, offsets_of, share_offsets_of, single_count, workers_for
from tilestep.ops.repeat_interleave.cpu import kernels
from tilestep.ops.repeat_interleave.cpu.kernels import Sizes, Steps
from tilestep.runtime.arrays import Array, aligned_empty
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import maximum, minimum

_LONG_RUN = 4  # vectors of copies of one row, beyond which it pays to loop over them
_FEW_COPIES = 8
_SMALL_VECTOR = 16  # bytes
_SLAB_BYTES = 2 << 10  # that a table of shuffles should cover, to outweigh the work of starting it
_SECONDS_PER_BYTE = 2e-11
_SECONDS_PER_ROW = 6e-10


def add_repeat(program: Program, x: Buffer | None, counts: int | Buffer, rows: int, out: Buffer) -> None:
    """`x` and `out` are [outer, rows, width]. With no `x`, each row is its own index."""
    outer, total, width = out.shape
    width *= x.dtype.itemsize if x else 1
    if width <= program.target.vector_bytes:
        width = int(width)  # the tables of shuffles depend on it
    job = _Job(program, x, _bytes(out) if x else out.reshape(total), Sizes(outer, rows, total, width))
    count = single_count(program, counts, rows, total)
    if count is not None:
        job.one_count(count)
    else:
        assert isinstance(counts, Buffer)
        job.many_counts(counts)


def add_gradient(program: Program, grad: Buffer, counts: int | Buffer, rows: int, out: Buffer) -> None:
    outer, total, width = grad.shape
    count = single_count(program, counts, rows, total)
    if count is not None and width == 1 and 0 < count <= _FEW_COPIES and out.size:
        program.notes.append("schedule: sums with rows to a tile, because each has a few copies of one element")
        workers = workers_for(program, (grad.size + out.size) * out.dtype.itemsize)
        flat = grad.reshape(out.size, int(count)), out.reshape(out.size)
        return program.launch(kernels.sum_few_copies, workers, *flat, seconds=grad.size * 1e-10)
    runs = Runs(count, offsets_of(program, counts, total) if count is None and isinstance(counts, Buffer) else None)
    lanes = program.target.lanes * (1 if width < 2 * program.target.lanes else 4)
    across, length = ("copies", "one element") if width == 1 else ("columns", "several")
    program.notes.append(f"schedule: sums with {lanes} {across} to a tile, because a row has {length}")
    if out.size:
        workers = workers_for(program, (grad.size + out.size) * out.dtype.itemsize)
        grid = (workers, 1) if outer * rows < 8 * workers and width >= 2 * workers * lanes else (1, workers)
        columns = () if width == 1 else (width,)
        args = grad.reshape(outer, total, *columns), out, runs
        seconds = grad.size * 1e-10 + outer * rows * 1e-9
        program.launch(kernels.sum_copies, grid, *args, constants={"lanes": lanes}, seconds=seconds)


def _bytes(buffer: Buffer) -> Buffer:
    return Buffer(buffer.allocation, ts.uint8, (buffer.size * buffer.dtype.itemsize,), (1,), buffer.offset)


class _Job:
    def __init__(self, program: Program, x: Buffer | None, out: Buffer, sizes: Sizes) -> None:
        self.program, self.x, self.out, self.sizes = program, x, out, sizes
        self.lanes = program.target.vector_bytes // out.dtype.itemsize
        self.seconds = out.size * out.dtype.itemsize * _SECONDS_PER_BYTE
        self.workers = workers_for(program, out.size * out.dtype.itemsize)

    def note(self, name: str, reason: str) -> None:
        self.program.note(f"schedule: {name}, because {reason}")

    def reason_to_copy(self) -> str | None:
        """Why the rows should be copied one by one, and not shuffled."""
        _, rows, total, width = self.sizes
        if width > self.lanes:
            return "a row is longer than a vector"
        if total * width > rows * _LONG_RUN * self.lanes:
            return "the copies of a row fill many vectors"
        return None if self.x is None or self.x.is_dense else "x is strided"

    def one_count(self, count: int) -> None:
        if not self.out.size:
            self.note("nothing", "the output is empty")
        elif (reason := self.reason_to_copy()) or self.x is None:
            self.note("one count, by rows", reason or "there is one row")
            self.copy_rows(Runs(count, None))
        else:
            self.note("one count, by shuffles", "the copies of a row are short, and their pattern is periodic")
            outer, rows, _, width = self.sizes
            period, table = _periodic_steps(width, int(count), self.lanes)
            steps = Steps(*map(self.program.constant, table))
            self.shuffle(steps, Sizes(ts.cdiv(outer * rows, period), period, period * count, width))

    def many_counts(self, counts: Buffer) -> None:
        program, outer, total = self.program, self.sizes.outer, self.sizes.total
        if not self.out.size:
            self.note("nothing", "the output is empty")
            offsets_of(program, counts, total)
        elif reason := self.reason_to_copy():
            self.note("a count per row, by rows", reason)
            self.copy_rows(Runs(None, offsets_of(program, counts, total)))
        elif outer >= 2 + 2 * program.threads:
            self.note("a count per row, by shuffles", "rows are tiny, and many slabs share one table of shuffles")
            self.share_shuffles(counts)
        else:
            self.note("many counts, by a parallel prefix sum", "rows are tiny, and each count is used few times")
            self.spread_rows(counts)

    def cycle(self) -> Buffer | None:
        if self.x is None or self.sizes.width > self.lanes:
            return None
        return self.program.constant(_cycle_of(self.sizes.width, self.lanes))

    def copy_rows(self, runs: Runs) -> None:
        (outer, rows, total, width), x = self.sizes, self.x
        if x is not None:
            strides = [stride * x.dtype.itemsize for stride in x.strides[:2]]
            x = Buffer(x.allocation, ts.uint8, (outer, rows, width), (*strides, 1), x.offset)
        long = width >= kernels.LONG_ROW
        by_columns = long and outer * total < 8 * self.workers
        grid = (self.workers, 1) if by_columns else (1, minimum(self.workers, outer * total))
        args, constants = (x, self.out, runs, self.sizes, self.cycle()), {"lanes": self.lanes, "long": long}
        self.program.launch(kernels.copy_rows, grid, *args, constants=constants, seconds=self.seconds)

    def shuffle(self, steps: Steps, sizes: Sizes) -> None:
        assert self.x is not None
        args = _bytes(self.x), self.out, steps, sizes
        seconds = self.seconds + (sizes.outer + args[0].size / self.lanes) * _SECONDS_PER_ROW
        self.program.launch(kernels.shuffle, self.workers, *args, constants={"lanes": self.lanes}, seconds=seconds)

    def share_shuffles(self, counts: Buffer) -> None:
        program, lanes, (outer, rows, total, width) = self.program, self.lanes, self.sizes
        together = maximum(1, minimum(_SLAB_BYTES // (maximum(rows, total) * width), outer // (16 * self.workers)))
        offsets = offsets_of(program, counts, total, together)
        sizes = Sizes(ts.cdiv(outer, together), rows * together, total * together, width)
        most = sizes.total * width // lanes + ts.cdiv(sizes.rows, lanes // width)
        sources, targets, count = (program.temporary((size,), ts.int64) for size in (most, most, 1))
        steps = Steps(sources, targets, program.temporary((sizes.total * width + lanes,), ts.uint8), count)
        args = offsets, steps, sizes, self.cycle()
        program.launch(kernels.list_steps, 1, *args, constants={"lanes": lanes}, seconds=sizes.rows * 1e-9)
        self.shuffle(steps, sizes)

    def spread_rows(self, counts: Buffer) -> None:
        program, (outer, rows, total, width) = self.program, self.sizes
        workers = workers_for(program, maximum(self.out.size, outer * rows * self.lanes) * self.out.dtype.itemsize)
        offsets = share_offsets_of(program, counts, total, workers)
        # Enough room for twice the mean count, so that few rows need more; narrow stores cross fewer cache lines.
        copies = maximum(1, 2 * total / rows - 0.5)
        lanes = self.lanes if self.x is None or copies * width > _SMALL_VECTOR else _SMALL_VECTOR
        stores = next((n for n in (1, 2, 4) if n * (lanes // width) >= copies), 2 * _LONG_RUN)
        window = 1 if self.x is None else _SMALL_VECTOR if width <= _SMALL_VECTOR else lanes
        program.launch(
            kernels.spread_rows,
            (workers, outer),
            *(self.x and _bytes(self.x), self.out, counts, offsets, self.sizes, self.cycle()),
            constants={"lanes": lanes, "window": window, "stores": stores},
            seconds=self.seconds + outer * rows * _SECONDS_PER_ROW,
        )


@lru_cache(128)
def _cycle_of(width: int, lanes: int) -> Array:
    """The picks that fill a vector with copies of a row."""
    return (np.arange(lanes) % width).astype(np.uint8)


@lru_cache(128)
def _periodic_steps(width: int, count: int, lanes: int) -> tuple[int, Steps]:
    """A number of rows whose copies fill whole vectors, and the steps that write them.

    With no row left out, the bytes that a vector of output comes from always lie within one vector of input.
    """
    run = width * count
    rows = lanes // math.gcd(run, lanes)
    rows *= ts.cdiv(_SLAB_BYTES, rows * run)
    targets = np.arange(rows * run, dtype=np.int64).reshape(-1, lanes)
    origins = targets // run * width + targets % width
    sources = origins.min(axis=1)
    picks = aligned_empty((targets.size,), ts.uint8)
    picks[:] = (origins - sources[:, None]).ravel()
    return rows, Steps(sources, targets[:, 0].copy(), picks, np.array([len(sources)], np.int64))

"""How one layer's work is divided among threads, chosen by a small cost model."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from tilestep.backends import Target
from tilestep.language import DType, arithmetic_type, cdiv
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.cpu.matrices import PLAIN_ROWS, block_units, strips_for
from tilestep.ops.recurrent.cpu.quantization import Coding, coding_for
from tilestep.runtime.sizes import maximum, minimum
from tilestep.runtime.system import Caches

GROUP_ROWS = 64  # the most sequences that one worker takes through time
CHUNK_ROWS = 96  # the input product is done for this many rows at a time
_SHORT_CHUNK = 18  # or this many of one sequence, if it is short or the weights stay in L1 anyway
_ROWS_TO_STREAM = 24  # with fewer, a panel's product is over before the next panel has come
_CACHED_ROWS = 32  # in a group and in a chunk, if the weights stay in L2: more would only crowd the caches
_BRIEF_ROWS = 24  # with no more rows than this in a call, rearranging weights costs more than it gains
_BRIEF_STEP = 128  # the same for a single step, whose rows can fill the vectors

# A typical core, in cycles. Only the ratios steer the choice.
_HERTZ = 3.5e9
_VECTORS_PER_CYCLE = 2  # of multiply-adds, or of loads from L1
_L2_VECTORS_PER_CYCLE, _L3_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 0.8, 22, 8
_STEP_LATENCY = 150
_BARRIER, _BARRIER_PER_WORKER = 1100, 40
_FIRST_ROW_SHARED, _FURTHER_ROW_SHARED = 0.15, 0.5  # a byte; many rows meet the limit of the link between cores
_TEAM_LAUNCH = 6500
_DIRECTIONS_APART = 1.15  # in training, their gradients cross between cores, and their ragged segments are unequal
_CROWDED = 1.12  # a group of more than `_CACHED_ROWS`
_TOO_SHORT_TO_SHARE = 3 * _TEAM_LAUNCH

# In the time that a packed matrix takes over one more row.
_PACKING, _PACKING_IN_CACHE, _ROWS_PER_READ = 55, 25, 2.5
_IN_PLACE, _INNER_PRODUCTS, _NARROW_STRIP = 1.04, 1.3, 0.1
_TURNING_OVER = 3  # a plain matrix's results, as if its depth were greater by this many vectors


class Machine(NamedTuple):
    target: Target
    caches: Caches
    threads: int


class CellCost(NamedTuple):
    """A cell as plain numbers, so that the caches here do not keep it alive."""

    gates: int
    hidden_gates: int
    hidden: int
    output: int
    coupled: bool
    operations: int
    has_product: bool
    own_weights: int  # elements, in its own products

    @staticmethod
    def of(cell: SizedCell) -> CellCost:
        own = sum(prod(shape) for shape in cell.params.values() if len(shape) == 2) * cell.has_product
        return CellCost(
            cell.gates,
            cell.hidden_gates,
            cell.hidden,
            cell.output,
            cell.coupled,
            cell.operations,
            cell.has_product,
            own,
        )


class Problem(NamedTuple):
    cell: CellCost
    inputs: int
    dtype: DType
    directions: int
    steps: int
    batch: int
    backward: bool = False
    plain: tuple[bool, bool] = (False, False)  # the input's weights, and the hidden ones, are read where they lie
    codings: tuple[Coding | None, Coding | None] = (None, None)  # of the input's weights, and the hidden ones
    trained: bool = False
    groups: int | None = None  # if another launch has settled that

    @property
    def weight_bytes(self) -> int:
        return (self.codings[1].weights if self.codings[1] else self.dtype).itemsize

    @property
    def hidden_bytes(self) -> int:
        """Of one direction's hidden weights."""
        return self.cell.hidden_gates * self.cell.hidden * self.cell.output * self.weight_bytes

    @property
    def direction_bytes(self) -> int:
        """Of both of its matrices."""
        return self.cell.gates * self.cell.hidden * self.inputs * self.weight_bytes + self.hidden_bytes

    @property
    def brief(self) -> bool:
        return self.steps * self.batch <= (_BRIEF_STEP if self.steps == 1 else _BRIEF_ROWS)


class Tiling(NamedTuple):
    """What a recurrence kernel is compiled for, besides its cell and tensors. Steps and batch size are not here."""

    units: int  # in a block
    tile_units: int  # for an application of a cell that is not coupled, and for a panel of the backward product
    tile_rows: int
    capacity: int  # sequences in a group
    chunk_rows: int  # of an input product, unless one step has more
    shared: bool  # workers share each step's hidden units, and meet after it
    alternate: bool  # the weights overflow a cache, so odd steps walk them backwards and find the last still there
    streams: bool  # they overflow the last cache too, so each panel is prefetched during the one before
    brief: bool  # matrices among the cell's parameters are used where they lie
    strips: tuple[int, int]  # see `Product`: of the input's weights, and the hidden ones
    codings: tuple[Coding | None, Coding | None]
    paired: bool  # one worker takes both directions: a small step is a chain of waits, and two chains overlap

    @property
    def input_rows(self) -> int:
        """The most in an input product."""
        return max(self.chunk_rows, self.capacity)


class Schedule(NamedTuple):
    tiling: Tiling
    shares: int  # workers that share a step
    groups: int
    directions: int
    seconds: float  # estimated, on one thread
    elapsed: float  # the same, as scheduled
    why: str

    def grid(self, batch: int) -> tuple[int, int, int]:
        """For any `batch`, and not only the one that the schedule was chosen for."""
        groups = maximum(cdiv(batch, self.tiling.capacity), minimum(batch, self.groups))
        return self.shares, self.directions - self.tiling.paired, groups


def product_seconds(target: Target, multiplications: int) -> float:
    return multiplications / (target.lanes * _VECTORS_PER_CYCLE * _HERTZ)


@lru_cache(maxsize=256)
def choose(problem: Problem, machine: Machine) -> Schedule:
    cell, hidden, batch, threads = problem.cell, problem.cell.hidden, problem.batch, machine.threads
    units = block_units(machine.target, cell.gates, hidden, problem.dtype)
    vector = _vector(problem, machine)
    widest = max(units, vector * machine.target.registers // 8)
    tile_choices = [widest] if cell.coupled else [n for n in (widest, widest // 2, widest // 4) if n >= units]

    fewest = cdiv(batch, GROUP_ROWS)
    costs: dict[tuple[int, int, int], float] = {}
    for shares in range(1, min(threads, cdiv(hidden, tile_choices[-1])) + 1):
        gangs = threads // shares
        counts = {fewest, max(fewest, gangs // problem.directions)}
        for least in (fewest, cdiv(batch, _CACHED_ROWS)):  # rounded up, so that every gang has as much to do
            counts |= {
                cdiv(cdiv(least * problem.directions, gangs) * gangs, problem.directions),
                cdiv(least, gangs) * gangs,
            }
        for groups in [problem.groups] if problem.groups else sorted({min(batch, count) for count in counts}):
            for tile in tile_choices if shares > 1 else tile_choices[:1]:
                costs[shares, groups, tile] = _cycles(problem, machine, shares, groups, tile, units)
    shares, groups, tile = min(costs, key=costs.__getitem__)
    alone = _cycles(problem, machine._replace(threads=1), 1, fewest, tile_choices[0], units)

    capacity = 1 if batch == groups else GROUP_ROWS
    tile_rows = 1 if capacity == 1 or not cell.has_product else PLAIN_ROWS if problem.brief else 12
    hidden_bytes = problem.hidden_bytes // shares
    alternate = hidden_bytes > machine.caches.l1 * 3 // 4
    rows, overflows_l3 = cdiv(batch, groups), problem.directions * problem.direction_bytes > machine.caches.l3 * 2 // 3
    first_strip, second_strip = (_strip_for(count, vector) for count in _rows_at_once(problem, groups))
    waits = capacity == shares == 1 and hidden <= vector and not cell.has_product and not problem.backward
    paired = problem.directions == 2 and waits and (groups >= threads or alone < _TOO_SHORT_TO_SHARE)
    tiling = Tiling(
        units,
        tile,
        tile_rows,
        capacity,
        _chunk_rows(problem, machine, capacity, shares),
        shares > 1,
        alternate,
        alternate and rows >= _ROWS_TO_STREAM and overflows_l3,
        problem.brief and cell.has_product,
        (first_strip * problem.plain[0], second_strip * problem.plain[1]),
        problem.codings,
        paired,
    )
    parts = {"directions": problem.directions - paired, "batch": groups, "hidden": shares}
    name = "+".join(f"split-{axis}" for axis, count in parts.items() if count > 1) or "serial"
    why = (
        f"{name}: {problem.directions} direction(s) x {groups} group(s) of up to {rows} row(s) "
        f"x {shares} share(s) of {hidden} hidden units, on up to {threads} thread(s). Each share reads "
        f"{hidden_bytes / 1024:,.0f} KiB of hidden weights a step (L2 holds {machine.caches.l2 // 1024:,}). "
        f"Estimated {costs[shares, groups, tile] / _HERTZ * 1e6:,.1f} us, the least of {len(costs)} candidate(s); "
        f"one thread would take {alone / _HERTZ * 1e6:,.1f} us."
    )
    return Schedule(
        tiling, shares, groups, problem.directions, alone / _HERTZ, costs[shares, groups, tile] / _HERTZ, why
    )


def _stays_in_l2(problem: Problem, machine: Machine, shares: int = 1) -> bool:
    return problem.direction_bytes // shares <= machine.caches.l2 * 3 // 4


def _chunk_rows(problem: Problem, machine: Machine, capacity: int, shares: int) -> int:
    """Fewer rows take less scratch, and more make better use of weights that have come from far."""
    if capacity > 1:
        return _CACHED_ROWS if _stays_in_l2(problem, machine, shares) and not problem.plain[0] else CHUNK_ROWS
    is_short = problem.steps < 2 * _SHORT_CHUNK or problem.direction_bytes <= machine.caches.l1
    return 1 if problem.steps == 1 else _SHORT_CHUNK if is_short else CHUNK_ROWS


def _rows_at_once(problem: Problem, groups: int) -> tuple[int, int]:
    """In a worker's input product, and in its hidden one."""
    rows = cdiv(problem.batch, groups)
    return rows * max(1, min(problem.steps, CHUNK_ROWS // rows)), rows


def _strip_for(rows: int, vector: int) -> int:
    """The rows that a plain matrix takes at a time, if they are enough to fill vectors."""
    widest = max(24, 2 * vector)
    choices = [n for n in (widest, 16, 8) if n >= vector and strips_for(rows, n)]
    return min(choices, key=lambda n: _plain_rows(rows, n, vector), default=0)


def _plain_rows(rows: int, strip: int, vector: int) -> float:
    """The time for a plain matrix to take these rows, in rows of a packed one."""
    filled = strip and strips_for(rows, strip) * strip
    rest = rows if rows == 1 else cdiv(max(0, rows - filled), PLAIN_ROWS) * PLAIN_ROWS
    return filled * (1 + _NARROW_STRIP * vector / max(1, strip)) + rest * _INNER_PRODUCTS


@lru_cache(maxsize=256)
def worth_packing(problem: Problem, machine: Machine) -> tuple[bool, bool]:
    """Whether packing the input's weights for this one call saves more than it costs, and the same for the hidden."""
    schedule, vector = choose(problem, machine), _vector(problem, machine)

    def pays(rows: int, strip: int, depth: int) -> bool:
        coding = coding_for(machine.target, None, problem.dtype, depth)
        packed = max(_ROWS_PER_READ, rows / (coding.parts if coding else 1))
        plain = max(_ROWS_PER_READ, _plain_rows(rows, strip, vector)) * (_IN_PLACE + _TURNING_OVER * vector / depth)
        is_cached = problem.cell.gates * problem.cell.hidden * depth * problem.weight_bytes <= machine.caches.l2
        saved = (plain - packed) * problem.steps * problem.batch / rows
        return saved > (_PACKING_IN_CACHE if is_cached else _PACKING)

    depths = problem.inputs, problem.cell.output
    first, second = map(pays, _rows_at_once(problem, schedule.groups), schedule.tiling.strips, depths)
    return first and not problem.brief, second and not problem.brief


def stored_as(cell: CellCost, dtype: DType, machine: Machine) -> DType:
    """The type to pack weights in. With AVX2, widening 16 bits at every step costs more than reading 32 from L2."""
    wide = arithmetic_type(dtype)
    is_cached = cell.hidden_gates * cell.hidden * cell.output * wide.itemsize <= machine.caches.l2
    return wide if is_cached and machine.target.vector_bytes == 32 else dtype


def _vector(problem: Problem, machine: Machine) -> int:
    return machine.target.vector_bytes // arithmetic_type(problem.dtype).itemsize


def _cycles(problem: Problem, machine: Machine, shares: int, groups: int, tile: int, units: int) -> float:
    cell, hidden, output, steps = problem.cell, problem.cell.hidden, problem.cell.output, problem.steps
    (chunk_rows, rows), vector = _rows_at_once(problem, groups), _vector(problem, machine)
    share = cdiv(hidden, units) * units
    if shares > 1 and cell.coupled:
        share = cdiv(share // units, shares) * units
    elif shares > 1:
        tiles = cdiv(hidden, tile)
        share = max(min(share, (n + 1) * tiles // shares * tile) - n * tiles // shares * tile for n in range(shares))
    input_weights = 0 if problem.backward else cell.gates * share * problem.inputs
    hidden_weights = cell.hidden_gates * share * output + cell.own_weights
    chunk = chunk_rows // rows

    def product(weights: int, rows: int, resident: int) -> float:
        """`resident` weights are cycled through before these are needed again."""
        size, caches = resident * problem.weight_bytes, machine.caches
        in_l1, in_l2, in_l3 = (
            min(1.0, 0.75 * capacity / max(size, 1)) for capacity in (caches.l1, caches.l2, caches.l3 / shares)
        )
        per_byte = (
            (in_l2 - in_l1) / (_L2_VECTORS_PER_CYCLE * machine.target.vector_bytes)
            + (max(in_l3, in_l2) - in_l2) / _L3_BYTES_PER_CYCLE
            + (1 - max(in_l3, in_l2)) / _MEMORY_BYTES_PER_CYCLE
        )
        arithmetic, transfer = (
            weights * rows / vector / _VECTORS_PER_CYCLE / (problem.codings[1].parts if problem.codings[1] else 1),
            weights * problem.weight_bytes * per_byte,
        )
        return max(arithmetic, transfer) + 0.3 * min(arithmetic, transfer)

    both = input_weights + hidden_weights
    step = product(input_weights, chunk_rows, both) / chunk + product(
        hidden_weights, rows, hidden_weights if chunk > 2 else both
    )
    operations = cell.operations * (3 if problem.backward else 1)
    step += _STEP_LATENCY + rows * cdiv(hidden if cell.coupled else share, vector) * operations / _VECTORS_PER_CYCLE
    total = steps * (step + rows * problem.inputs / vector)
    if shares > 1:
        gates = (cell.hidden_gates + cell.gates * cell.coupled) * hidden
        shared_bytes = 4 * (gates if problem.backward != cell.coupled else output)
        exchange = shared_bytes * (_FIRST_ROW_SHARED + (rows - 1) * _FURTHER_ROW_SHARED)
        total += max(steps - (not cell.coupled), 0) * (_BARRIER + _BARRIER_PER_WORKER * shares + exchange)
    if rows > _CACHED_ROWS and _stays_in_l2(problem, machine, shares):
        total *= _CROWDED
    gangs = groups * problem.directions
    if problem.trained and problem.directions > 1 and groups % (machine.threads // shares):
        total *= _DIRECTIONS_APART
    return total * cdiv(gangs, machine.threads // shares) + _TEAM_LAUNCH * (min(machine.threads, gangs * shares) > 1)

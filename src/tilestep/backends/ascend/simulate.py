"""Runs a lowered kernel on byte-addressed buffers.

Each core issues its instructions into its pipelines' queues, and they are held back for as long as possible and then
run in a random order that only flags constrain. Vector clocks find a missing flag even if that order hides it.
"""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.ascend import code
from tilestep.backends.ascend.chips import ALIGNMENTS, Pipe
from tilestep.backends.ascend.code import Flag, Instruction, Kernel, Spare, Tile, View, Window
from tilestep.backends.ascend.hazards import Global, Hazard, OnChip, Room, Stamp
from tilestep.backends.ascend.meanings import MEANINGS, Array, estimated_cycles
from tilestep.backends.ascend.scalars import Scalar
from tilestep.backends.interpreter.run import failure
from tilestep.ir.source import Location

POISON = 0xFF  # NaN in every float type
_MOST_HELD = 512  # instructions in one queue


class Event(NamedTuple):
    """One instruction on the timeline, in estimated cycles."""

    core: int
    pipe: Pipe
    name: str
    start: float
    end: float
    where: Location


class _Launch:
    def __init__(self, kernel: Kernel, cores: int, homes: Mapping[Any, Array], seed: int, checks: bool) -> None:
        self.kernel, self.cores, self.homes, self.checks = kernel, cores, homes, checks
        self.random = random.Random(seed)
        self.events: list[Event] = []
        self.met = [[0] * len(Pipe) for _ in range(cores)]
        accesses = [access for instruction in code.instructions(kernel.body) for access in instruction.accesses()]
        written = {place.home for place, writes in accesses if writes and isinstance(place, code.Tensor)}
        self.shadows = {home: Global(len(homes[home])) for home in written - {None}}


def simulate(kernel: Kernel, cores: int, homes: Mapping[Any, Array], seed: int = 0, checks: bool = True) -> list[Event]:
    """`homes` has the bytes of each tensor's home. Without `checks`, a race or an overlap just gives wrong numbers."""
    launch = _Launch(kernel, cores, homes, seed, checks)
    members = [_Core(launch, number) for number in range(cores)]
    runs = [member.run(kernel.body) for member in members]
    with np.errstate(all="ignore"):
        while any(meeting := [next(run, None) for run in runs]):
            if not all(meeting):
                stuck = next(filter(None, meeting))
                raise Hazard(f"deadlock: core {meeting.index(None)} ends without reaching this barrier", stuck.where)
            now = max(max(member.free) for member in members)
            for member in members:
                member.finish(now)
        for member in members:
            member.finish(0)
    for member in members:
        if left := next((key for key, flags in member.flags.items() if flags), None):
            raise Hazard(f"{_describe(*left)} is still set when the kernel ends", member.where)
        if fault := next(filter(None, map(member.variables.get, kernel.fault_variables)), 0):
            raise failure(kernel.faults[fault - 1])
    return launch.events


def _describe(source: Pipe, target: Pipe, event: int) -> str:
    return f"flag {event} from {source.name} to {target.name}"


class _Core:
    """A vector core and its cube core."""

    def __init__(self, launch: _Launch, number: int) -> None:
        self.launch, self.number, self.kernel, self.chip = launch, number, launch.kernel, launch.kernel.chip
        kernel = launch.kernel
        self.variables: dict[Scalar, Any] = {kernel.core: np.int64(number), kernel.cores: np.int64(launch.cores)}
        self.variables |= {code.LEAD: np.True_, **dict.fromkeys(kernel.fault_variables, np.int32(0))}
        self.buffers = {memory: np.full(size, POISON, np.uint8) for memory, size in self.chip.capacities.items()}
        self.homes = {**launch.homes, None: np.full(kernel.private_bytes, POISON, np.uint8)}
        self.shadows = {**launch.shadows, None: Global(kernel.private_bytes)}
        self.on_chip = OnChip()
        self.rooms: dict[Tile, Room] = {}
        self.queues: list[deque[tuple[Stamp, list[Any]]]] = [deque() for _ in Pipe]
        self.issued, self.done = [0] * len(Pipe), [0] * len(Pipe)
        self.clocks = [[0] * len(Pipe) for _ in Pipe]
        self.free = [0.0] * len(Pipe)  # when each pipeline can start its next instruction
        self.flags: dict[tuple[Pipe, Pipe, int], list[tuple[list[int], float]]] = defaultdict(list)
        self.where = Location("", 0)

    def value(self, scalar: Scalar) -> Any:
        return scalar.evaluate(self.variables)

    def run(self, block: list[code.Statement]) -> Iterator[code.Meet]:
        variables = self.variables
        for statement in block:
            match statement:
                case Instruction():
                    self.where = statement.where
                    if self.value(statement.guard):
                        self.issue(statement)
                    elif isinstance(result := statement.operands[0], Scalar):
                        variables[result] = result.dtype.type(0)
                case Flag():
                    self.flag(statement)
                case code.Fence(pipe=pipe):
                    self.clocks[pipe][pipe] = self.issued[pipe]
                case code.Assign(view=view):
                    self.assign(view.tile)
                case code.Let():
                    variables[statement.variable] = self.value(statement.value)
                case code.Check():
                    if not variables[statement.fault] and not self.value(statement.holds):
                        variables[statement.fault] = np.int32(statement.number)
                case code.Loop():
                    step = self.value(statement.stride) if statement.stride else statement.step
                    for count, index in enumerate(range(self.value(statement.start), self.value(statement.stop), step)):
                        if not self.value(statement.proceed):
                            break
                        variables[statement.index], variables[statement.parity] = np.int64(index), count & 1
                        yield from self.run(statement.body)
                case code.Branch():
                    yield from self.run(statement.body if self.value(statement.condition) else statement.otherwise)
                case code.Meet():
                    yield statement

    def assign(self, tile: Tile) -> None:
        low = tile.address + (self.variables[tile.parity] * tile.bytes if tile.parity else 0)
        if low < 0 or low + tile.bytes > (capacity := self.chip.capacities[tile.memory]):
            span = f"bytes {low:,} to {low + tile.bytes:,}"
            raise Hazard(f"overflow of {tile.memory}: {tile.name} takes {span}, of {capacity:,}", tile.where)
        if low % ALIGNMENTS[tile.memory]:
            raise Hazard(f"{tile.name} is misaligned, at byte {low:,} of {tile.memory}", tile.where)
        self.rooms[tile] = self.on_chip.claim(tile, low)

    def flag(self, flag: Flag) -> None:
        source, target = flag.source, flag.target
        key = source, target, flag.event + (self.variables[flag.parity] if flag.parity else 0)
        if key[2] >= (self.chip.core_events if flag.crosses_cores else self.chip.events):
            raise Hazard(f"the chip has no {_describe(*key)}", self.where)
        if flag.sets == bool(pending := self.flags[key]):
            problem = "is set twice with no wait between" if flag.sets else "is awaited but not set: a deadlock"
            raise Hazard(f"{_describe(*key)} {problem}", self.where)
        if flag.sets:
            self.clocks[source][source] = self.issued[source]
            pending.append((list(self.clocks[source]), self.free[source]))
        else:
            clock, time = pending.pop()
            self.clocks[target] = list(map(max, self.clocks[target], clock))
            whole_core = [pipe for pipe in Pipe if pipe.on_cube == target.on_cube]
            for pipe in whole_core if flag.crosses_cores else [target]:
                self.free[pipe] = max(self.free[pipe], time)

    def issue(self, instruction: Instruction) -> None:
        pipe, name = instruction.pipe, instruction.name
        if pipe is None:
            result, window = instruction.operands
            self.variables[result] = self.window(window, None, "read").view(result.dtype).ravel()[0]
            return
        if pipe not in self.chip.overlapping:
            self.clocks[pipe][pipe] = self.issued[pipe]
        self.issued[pipe] += 1
        stamp = Stamp(pipe, self.issued[pipe], tuple(self.clocks[pipe]), name, instruction.where)
        operands: list[Any] = []
        for position, operand in enumerate(instruction.operands):
            if isinstance(operand, View):
                operand = self.view(operand, stamp, position == 0 or type(operand) is Spare)
            elif isinstance(operand, Window):
                operand = self.window(operand, stamp, "read" if position else "write" if name == "TSTORE" else "add")
            elif isinstance(operand, Scalar) and position:
                operand = self.value(operand)
            operands.append(operand)
        # Nothing on a vector core starts before its scalar unit has issued it.
        start = max(self.free[pipe], 0 if pipe.on_cube else self.free[Pipe.S])
        self.free[pipe] = start + estimated_cycles(pipe, [] if name.endswith("Value") else operands)
        self.launch.events.append(Event(self.number, pipe, name, start, self.free[pipe], instruction.where))
        self.queues[pipe].append((stamp, operands))
        if name == "GetValue" or len(self.queues[pipe]) > _MOST_HELD:
            self.drain(pipe)

    def view(self, view: View, stamp: Stamp, writes: bool) -> Array:
        room, size = self.rooms[view.tile], view.dtype.itemsize
        first, rows, columns = self.value(view.first), self.value(view.rows), self.value(view.columns)
        if not (0 < rows <= view.height and 0 <= first <= view.tile.rows - view.height and 0 < columns <= view.pitch):
            raise Hazard(f"{stamp.name} takes {rows} rows of {columns}, which {view.tile.name} lacks", stamp.where)
        if self.launch.checks:
            self.on_chip.touch(room, stamp, writes)
        start = room.low + first * view.pitch * size
        return np.ndarray((rows, columns), view.dtype, self.buffers[view.tile.memory], start, (view.pitch * size, size))

    def window(self, window: Window, stamp: Stamp | None, kind: str) -> Array:
        tensor, shape = window.tensor, [int(self.value(size)) for size in window.shape]
        size = tensor.dtype.itemsize
        offset = sum(int(self.value(index)) * stride for index, stride in window.terms)
        start, strides = tensor.offset + offset * size, [stride * size for stride in window.strides]
        end = start + size + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if start < tensor.low or end > tensor.high or abs(offset) >= 1 << (self.kernel.offset_bits - 1):
            raise Hazard(f"a {kind} of `{tensor.name}` is out of bounds", self.where)
        if stamp and self.launch.checks and tensor.home in self.shadows:

            def select(marks: Array) -> Array:
                return np.ndarray((*shape, size), marks.dtype, marks, 4 * start, [4 * n for n in (*strides, 1)])

            self.shadows[tensor.home].touch(select, kind, self.number, stamp, self.launch.met, tensor.name)
        return np.ndarray(
            shape, np.uint8 if tensor.dtype == bool else tensor.dtype, self.homes[tensor.home], start, strides
        )

    def drain(self, pipe: Pipe) -> None:
        """Runs instructions, from any queue whose first may start, until this one is empty."""
        done = self.done
        while self.queues[pipe]:
            ready = [queue for queue in self.queues if queue and all(map(int.__le__, queue[0][0].after, done))]
            stamp, operands = self.launch.random.choice(ready).popleft()
            self.execute(stamp.name, *operands)
            done[stamp.pipe] += 1

    def execute(self, name: str, result: Any, *operands: Any) -> None:
        if name == "GetValue":
            self.variables[result] = _cell(*operands).view(result.dtype)[0]
        elif name == "SetValue":
            _cell(result, operands[0]).view(operands[1].dtype)[0] = operands[1]
        else:
            result[...] = MEANINGS[name](result, *operands)

    def finish(self, now: float) -> None:
        for pipe in Pipe:
            self.drain(pipe)
            self.clocks[pipe], self.free[pipe] = list(self.issued), now
        self.launch.met[self.number] = list(self.issued)


def _cell(tile: Array, place: Any) -> Array:
    row, column = divmod(int(place), tile.strides[0] // tile.itemsize)
    return tile[row, column : column + 1]

"""A variant's launches in LLVM IR, with the kernels and the constants that they need. Workers run in turn."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tilestep.backends.cpu.emit import Code, Int, Module, Reg
from tilestep.backends.cpu.interface import Context, fallible
from tilestep.backends.cpu.lower import lower
from tilestep.backends.cpu.target import Target
from tilestep.export.sizes import Sizes
from tilestep.export.variants import Variant
from tilestep.ir.nodes import Function, Op
from tilestep.ir.printer import show
from tilestep.runtime.arrays import image
from tilestep.runtime.encoding import arguments
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.program import Allocation, Buffer, Jump, Launch

ALIGNMENT = 64
_GO_ON = "tilestep.go_on"  # no C name has a dot


class Lowered(NamedTuple):
    symbol: str
    arena_bytes: int


class Contents:
    """What the variants share. Equal kernels, constants and messages are kept once."""

    def __init__(self, module: Module, first_status: int) -> None:
        self.module, self.first_status = module, first_status
        self.messages: dict[str, int] = {}  # of the checks, with their statuses
        self._kernels: dict[tuple[str, Target], Lowered] = {}
        self._data: dict[bytes, str] = {}
        self.constants: set[bytes] = set()
        module.function(_GO_ON, "i32", ["ptr"], "internal").give(0)

    def kernel(self, function: Function, target: Target) -> Lowered:
        if (key := (show(function), target)) not in self._kernels:
            symbol = f"tilestep.kernel{len(self._kernels)}"
            self._kernels[key] = Lowered(symbol, lower(function, target, self.module, symbol, "internal"))
        return self._kernels[key]

    def data(self, code: Code, contents: bytes) -> Reg:
        if contents not in self._data:
            symbol, escaped = f"tilestep.data{len(self._data)}", contents.hex("\\")
            literal = f'[{len(contents)} x i8] c"\\{escaped}"' if contents else "[0 x i8] zeroinitializer"
            alignment = ALIGNMENT if len(contents) >= ALIGNMENT else 8
            self.module.declarations[symbol] = f'@"{symbol}" = private constant {literal}, align {alignment}'
            self._data[contents] = symbol
        return code.address_of(self._data[contents])

    def status(self, op: Op, label: str | None) -> int:
        is_check = op.name == "check"
        text = op.attrs["message"] if is_check else f"{op.name} of {op.operands[0].name or 'scratch'} is out of bounds"
        return self.messages.setdefault(f"{label}: {text}" if label else text, self.first_status + len(self.messages))


def numbers_of(variant: Variant) -> list[int]:
    """All that its steps work out from the free sizes."""
    numbers = [word.number for launch in variant.program.launches for word in arguments(launch)]
    numbers += [jump.flag.offset for jump in variant.program.jumps if jump.flag]
    return numbers + [size for grid in variant.grids for size in grid]


class Launcher:
    """Writes launches into one function, which returns the status of any that fails."""

    def __init__(
        self, contents: Contents, variant: Variant, target: Target, sizes: Sizes, bases: Mapping[Allocation, Reg]
    ) -> None:
        self.contents, self.variant, self.target, self.sizes, self.bases = contents, variant, target, sizes, bases
        code = self.code = sizes.code
        most = max((len(arguments(launch)) for launch in variant.program.launches), default=0)
        self.words, self.context = (Fields(code.allocate(f"[{count} x i64]")) for count in (most, int(Context.SIZE)))
        self.context[Context.BARRIER] = self.context[Context.POLL] = Fields(code.address_of(_GO_ON)).word

    def steps(self, arenas: Mapping[int, Reg], skipped: Collection[int]) -> None:
        code, program, number = self.code, self.variant.program, 0
        labels = {jump.target: code.label() for jump in program.jumps}
        for position, step in enumerate([*program.steps, None]):
            if position in labels:
                code.place(labels[position])
            if isinstance(step, Launch):
                if number not in skipped:
                    self.launch(number, arenas.get(number))
                number += 1
            elif isinstance(step, Jump) and step.flag:
                code.jump_if(self._is_false(step.flag), labels[step.target])
            elif step:
                code.jump(labels[step.target])

    def launch(self, number: int, arena: Reg | None) -> None:
        code, context, launch = self.code, self.context, self.variant.program.launches[number]
        function = launch.function
        for i, (offset, base) in enumerate(arguments(launch)):
            self.words[i] = self.sizes[offset] + (self._address(base) if isinstance(base, Allocation) else 0)
        if arena is not None:
            context[Context.ARENA] = arena
        read = {(op.name, op.attrs["axis"]) for op in function.ops("worker", "workers")}
        with ExitStack() as loops:
            for axis, size in reversed(list(enumerate(self.variant.grids[number]))):
                worker = 0 if type(size) is int and size == 1 else loops.enter_context(code.loop(0, self.sizes[size]))
                if ("worker", axis) in read:
                    context[Context.WORKER + axis] = worker
                if ("workers", axis) in read:
                    context[Context.WORKERS + axis] = self.sizes[size]
            symbol = self.contents.kernel(function, self.target).symbol
            failed = code.call(symbol, "i32", self.words.pointer, context.pointer)
            can_fail = [op if function.options.checked or op.name == "check" else None for op in fallible(function)]
            if any(can_fail):
                statuses = [self.contents.status(op, launch.label) if op else 0 for op in can_fail]
                table = self.contents.data(code, np.array([0, *statuses], "<i4").tobytes())
                with code.when(failed.differs(0), rare=True):
                    code.give(code.load(code.offset(table, failed, "i32"), "i32"))

    def _is_false(self, flag: Buffer) -> Reg:
        address = self.sizes[flag.offset] + self._address(flag.allocation)
        return self.code.load(Fields(address).pointer, "i8").equals(0)

    def _address(self, allocation: Allocation) -> Int:
        if allocation.array is None:
            return self.bases[allocation]
        spanned, first = image(allocation.array)
        self.contents.constants.add(contents := spanned.tobytes())
        return Fields(self.contents.data(self.code, contents)).word + first

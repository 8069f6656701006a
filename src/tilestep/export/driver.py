"""The exported functions, in LLVM IR: checks, then each launch's workers in turn."""

from __future__ import annotations

import functools
import operator
from contextlib import ExitStack
from enum import IntEnum

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilestep.backends.cpu.emit import Code, Int, Module, Reg
from tilestep.backends.cpu.interface import Context, fallible
from tilestep.backends.cpu.lower import lower
from tilestep.backends.cpu.target import Target
from tilestep.export.outline import MAX_STEPS, Argument, Call, Line, Outline
from tilestep.ir.nodes import Function, Op
from tilestep.runtime.arrays import Array
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.native.layout import ALIGNMENT
from tilestep.runtime.program import Allocation

_GO_ON = "tilestep.go_on"  # no C name has a dot


class Status(IntEnum):
    OK = 0
    NULL_POINTER = 1
    BAD_STEPS = 2
    SMALL_WORKSPACE = 3
    OVERLAP = 4
    CHECK_FAILED = 5  # and up, one for each message


MESSAGES = {
    Status.OK: "success",
    Status.NULL_POINTER: "a pointer that is needed is NULL",
    Status.BAD_STEPS: f"steps is negative or above {MAX_STEPS}",
    Status.SMALL_WORKSPACE: "the workspace is too small",
    Status.OVERLAP: "an array that is written, or the workspace, overlaps another array",
}


class Driver:
    def __init__(self, name: str, outline: Outline, target: Target) -> None:
        self.name, self.outline, self.module = name, outline, Module()
        self.messages = list(MESSAGES.values())
        self.kernels: dict[Function, str] = {}
        self.arena_bytes = 0
        for call in outline.calls:
            if call.function not in self.kernels:
                symbol = self.kernels[call.function] = f"tilestep.kernel{len(self.kernels)}"
                self.arena_bytes = max(self.arena_bytes, lower(call.function, target, self.module, symbol, "internal"))
        self.module.function(_GO_ON, "i32", ["ptr"], "internal").give(0)
        self._workspace_size()
        self._run()
        self._message()
        if target.x86 and not target.has("sse4.1"):
            _define_rounding(self.module)

    def _begin(self, suffix: str, *params: str) -> tuple[Code, list[Reg]]:
        has_steps = self.outline.has_steps
        code = self.code = self.module.function(f"{self.name}_{suffix}", "i32", ["i64"] * has_steps + list(params))
        self.steps = code.params[0] if has_steps else code.constant(0)
        self._refuse((self.steps < 0) | (self.steps > MAX_STEPS), Status.BAD_STEPS)
        return code, code.params[has_steps:]

    def _refuse(self, condition: Reg, status: Status) -> None:
        with self.code.when(condition, rare=True):
            self.code.give(status)

    def _at(self, line: Line) -> Reg:
        return self.steps * line.per_step + line.fixed if line.per_step else self.code.constant(line.fixed)

    def _data(self, contents: bytes, alignment: int = 1) -> Reg:
        declarations = self.module.declarations
        symbol, escaped = f"tilestep.data{len(declarations)}", contents.hex("\\")
        literal = f'[{len(contents)} x i8] c"\\{escaped}"' if contents else "[0 x i8] zeroinitializer"
        declarations[symbol] = f'@"{symbol}" = private constant {literal}, align {alignment}'
        return self.code.address_of(symbol)

    def _layout(self) -> tuple[dict[Allocation, Reg], Reg]:
        """Where the temporaries and the copies of the states lie, after the arena; and the workspace's size."""
        code, outline = self.code, self.outline
        regions = {argument.allocation: {argument.high} for argument in outline.arguments if argument.is_state}
        starts, end = {}, code.constant(self.arena_bytes)
        for allocation, ends in (regions | outline.temporaries).items():
            starts[allocation] = _aligned(end)
            end = starts[allocation] + functools.reduce(code.maximum, map(self._at, sorted(ends)), code.constant(0))
        return starts, code.select(end > 0, end + ALIGNMENT, 0)

    def _workspace_size(self) -> None:
        code, (result,) = self._begin("workspace_size", "ptr")
        self._refuse(Fields(result).word.equals(0), Status.NULL_POINTER)
        code.store(self._layout()[1], result)
        code.give(Status.OK)

    def _run(self) -> None:
        arguments = self.outline.arguments
        code, (*pointers, given) = self._begin("run", *["ptr"] * (len(arguments) + 1), "i64")
        *addresses, workspace = (Fields(pointer).word for pointer in pointers)
        starts, needed = self._layout()
        self._refuse(code.compare("ult", given, needed), Status.SMALL_WORKSPACE)
        self._check(addresses, workspace, needed)

        arena = _aligned(workspace)
        self.bases = {argument.allocation: address for argument, address in zip(arguments, addresses, strict=True)}
        self.bases |= {allocation: arena + start for allocation, start in starts.items()}
        for argument, address in zip(arguments, addresses, strict=True):
            if argument.is_state:
                self._copy_state(argument, address)
        context = Fields(code.allocate(f"[{Context.SIZE} x i64]"))
        context[Context.ARENA] = arena
        context[Context.BARRIER] = context[Context.POLL] = code.address_of(_GO_ON)
        most = max((len(call.words) for call in self.outline.calls), default=0)
        words = Fields(code.allocate(f"[{most} x i64]"))
        for call in self.outline.calls:
            self._launch(call, words, context)
        code.give(Status.OK)

    def _check(self, addresses: list[Reg], workspace: Reg, needed: Reg) -> None:
        code, arguments = self.code, self.outline.arguments
        self._refuse(workspace.equals(0) & (needed > 0), Status.NULL_POINTER)
        spans = []
        for argument, address in zip(arguments, addresses, strict=True):
            is_absent = address.equals(0)
            is_empty = functools.reduce(
                operator.or_, [self._at(n).equals(0) for n in argument.shape], is_absent.like(0)
            )
            if not argument.is_state:
                self._refuse(is_absent & ~is_empty, Status.NULL_POINTER)
            low = address + self._at(argument.low)
            spans.append((low, code.select(is_absent | is_empty, low, address + self._at(argument.high))))

        def refuse_overlap(a: tuple[Reg, Reg], b: tuple[Reg, Reg]) -> None:
            self._refuse(code.minimum(a[1], b[1]) > code.maximum(a[0], b[0]), Status.OVERLAP)

        for i, argument in enumerate(arguments):
            refuse_overlap(spans[i], (workspace, workspace + needed))
            for j, other in enumerate(arguments[:i]):
                written = argument.allocation.written or other.allocation.written
                if written and not (self.outline.aliased or argument.is_state or other.is_state):
                    refuse_overlap(spans[i], spans[j])

    def _copy_state(self, argument: Argument, source: Reg) -> None:
        """The kernels read this copy, so the final state may overwrite the caller's whatever their schedule."""
        code, size, target = self.code, argument.high.fixed, self.bases[argument.allocation]
        whole = size // 16 * 16
        for given in code.either(source.differs(0)):
            for start, stop, lanes in ((0, whole, 16), (whole, size, 1)):
                with code.loop(start, stop, lanes) as at:
                    part = (
                        code.load(Fields(source + at).pointer, "i8", lanes) if given else code.constant(0, "i8", lanes)
                    )
                    code.store(part, Fields(target + at).pointer)

    def _base(self, allocation: Allocation | None) -> Int:
        if allocation is None:
            return 0
        if allocation not in self.bases:
            assert allocation.array is not None
            contents, first = _image(allocation.array)
            self.bases[allocation] = Fields(self._data(contents, ALIGNMENT)).word + first
        return self.bases[allocation]

    def _launch(self, call: Call, words: Fields, context: Fields) -> None:
        code = self.code
        for i, word in enumerate(call.words):
            words[i] = self._at(word.number) + self._base(word.base)
        with ExitStack() as loops:
            for axis, line in reversed(list(enumerate(call.grid))):
                size = context[Context.WORKERS + axis] = self._at(line)
                context[Context.WORKER + axis] = loops.enter_context(code.loop(0, size))
            failed = code.call(self.kernels[call.function], "i32", words.pointer, context.pointer)
            checked = call.function.options.checked
            statuses = [self._status(op) if checked or op.name == "check" else 0 for op in fallible(call.function)]
            if any(statuses):
                table = self._data(np.array([0, *statuses], "<i4").tobytes(), 4)
                with code.when(failed.differs(0), rare=True):
                    code.give(code.load(code.offset(table, failed, "i32"), "i32"))

    def _status(self, op: Op) -> int:
        is_check = op.name == "check"
        message = (
            op.attrs["message"] if is_check else f"{op.name} of {op.operands[0].name or 'scratch'} is out of bounds"
        )
        if message not in self.messages[Status.CHECK_FAILED :]:
            self.messages.append(message)
        return self.messages.index(message, Status.CHECK_FAILED)

    def _message(self) -> None:
        code = self.code = self.module.function(f"{self.name}_message", "ptr", ["i32"])
        for status, message in enumerate(self.messages):
            with code.when(code.params[0].equals(status)):
                code.give(self._data(message.encode(errors="replace") + b"\0"))
        code.give(self._data(b"unknown status\0"))


def _aligned(address: Reg) -> Reg:
    return address + (ALIGNMENT - 1) & -ALIGNMENT


def _image(array: Array) -> tuple[bytes, int]:
    """The bytes that an array spans, and where its first element is. What lies between its elements is left out."""
    if not array.size:
        return b"", 0
    low, high = byte_bounds(array)
    image, first = bytearray(high - low), array.ctypes.data - low
    np.ndarray(array.shape, array.dtype, image, first, array.strides)[...] = array
    return bytes(image), first


def _define_rounding(module: Module) -> None:
    """SSE2 cannot round, so LLVM calls the C library for that. These private functions take the calls."""
    names = []
    for element, suffix, whole_from in (("float", "f", 2.0**23), ("double", "", 2.0**52)):
        for name in ("rint", "floor"):
            names.append(f'ptr @"{name}{suffix}"')
            code = module.function(name + suffix, element, [element], "internal")
            x = code.params[0]
            size = code.intrinsic("fabs", x)
            nearest = code.select(size < whole_from, code.intrinsic("copysign", size + whole_from - whole_from, x), x)
            code.give(nearest if name == "rint" else code.select(nearest > x, nearest - 1.0, nearest))
    kept = f"[{len(names)} x ptr] [{', '.join(names)}]"
    module.declarations["llvm.compiler.used"] = (
        f'@llvm.compiler.used = appending global {kept}, section "llvm.metadata"'
    )

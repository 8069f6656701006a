"""The exported functions, in LLVM IR: they check their arguments, choose a variant and run its launches."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from enum import IntEnum
from itertools import combinations

import numpy as np

from tilestep.backends.cpu import binding, machine
from tilestep.backends.cpu.emit import Code, Int, Local, Module, Reg
from tilestep.backends.cpu.target import Target
from tilestep.export import hoisting
from tilestep.export.interface import describe
from tilestep.export.launches import ALIGNMENT, Contents, Launcher, numbers_of
from tilestep.export.sizes import Sizes
from tilestep.export.variants import Source, Variant, variants
from tilestep.export.x86_levels import define_level
from tilestep.laziness import cached_property
from tilestep.runtime.native.fields import Fields
from tilestep.runtime.placement import place
from tilestep.runtime.program import Allocation, Buffer, Program

_LEVEL, _CHOICE, _NEEDED, _COPY = (f"tilestep.{name}" for name in ("level", "choice", "needed", "copy"))
Span = tuple[Reg, Reg]  # of addresses


class Status(IntEnum):
    UNSUPPORTED_CPU = -1
    OK = 0
    NULL_POINTER = 1
    BAD_SIZE = 2
    SMALL_WORKSPACE = 3
    OVERLAP = 4
    CHECK_FAILED = 5  # and up, one for each message


MESSAGES = {
    Status.OK: "success",
    Status.NULL_POINTER: "a pointer that is needed is NULL",
    Status.BAD_SIZE: "a size is out of range, or is one that the model cannot take",
    Status.SMALL_WORKSPACE: "the workspace, or the memory for the weights, is too small",
    Status.OVERLAP: "an array that is written, or the workspace, overlaps another array",
    Status.UNSUPPORTED_CPU: "this CPU lacks instructions that the code was compiled for",
}


class _Body:
    """A variant for one level of CPU, with its memory laid out."""

    def __init__(self, driver: Driver, level: int, variant: Variant) -> None:
        self.level, self.variant, self.target = level, variant, driver.levels[level]
        program = variant.program
        self.hoisted = hoisting.hoisted(program)
        self.arrays = [buffer for buffer in program.inputs + program.outputs if not buffer.allocation.steady]
        self.arenas = [driver.contents.kernel(a.function, self.target).arena_bytes for a in program.launches]
        named = {argument.name: buffer for argument, buffer in zip(driver.interface.arrays, self.arrays, strict=True)}
        self.copied = {
            buffer.allocation: buffer.size * buffer.dtype.itemsize
            for argument, buffer in zip(driver.interface.arrays, self.arrays, strict=True)
            if argument.is_optional or _is_read_late(program, buffer, [named[name] for name in argument.shares_with])
        }
        self.rest = sorted({*range(len(program.launches))} - {*self.hoisted})
        arenas = {number: self.arenas[number] for number in self.rest if self.arenas[number]}
        self.placement = place(program, arenas, ALIGNMENT, self.copied)


def _is_read_late(program: Program, source: Buffer, outputs: list[Buffer]) -> bool:
    """Whether an input may be read once the writing of any of these outputs has begun."""
    if not outputs or program.jumps:
        return bool(outputs)
    used = [{arg.allocation for arg in launch.args if type(arg) is Buffer} for launch in program.launches]
    first = next((i for i, some in enumerate(used) if any(output.allocation in some for output in outputs)), len(used))
    return any(source.allocation in some for some in used[first:])


class Driver:
    """`levels` are the CPUs to compile for, the most capable last. There are several only on x86."""

    def __init__(self, name: str, source: Source, levels: Sequence[Target]) -> None:
        self.name, self.levels, self.module = name, levels, Module()
        self.size_type, self.is_x86 = levels[0].isa.size_type, levels[0].isa.name == "x86_64"
        self.is_bounded = source.is_bounded or not source.sizes
        self.contents = Contents(self.module, Status.CHECK_FAILED)
        found = [(level, variant) for level, target in enumerate(levels) for variant in variants(source, target)]
        self.interface = describe(source, [variant for level, variant in found if not level])
        self.bodies = [_Body(self, level, variant) for level, variant in found]
        self.packed_at: dict[Allocation, int] = {}
        self.packed_bytes = 0
        self._define_choice()
        self._define_needed()
        _define_copy(self.module)
        if self.is_x86:
            define_level(self.module, _LEVEL, levels)
        self._workspace_size()
        if self.interface.weights:
            self._pack()
        self._run()
        self._message()

    def object_code(self) -> bytes:
        """On x86 only the kernels use their level's instructions, so the rest runs on any CPU."""
        first = self.levels[0]
        target = Target.named("sse2", first.triple.partition("-")[2]) if self.is_x86 else first
        with binding.LOCK:
            return machine.object_code(str(self.module), target, for_this_process=False)

    @cached_property
    def most_workspace_bytes(self) -> int | None:
        """The most that `NAME_workspace_size` gives; None unless all sizes have been bounded."""
        if not self.is_bounded:
            return None
        most, points = 0, np.vstack([body.variant.points for body in self.bodies])
        for body in self.bodies:
            limited = np.vstack([np.minimum(points, body.variant.most), [body.variant.most]])
            most = max(most, int(body.variant.at(limited, body.placement.nbytes).max()))
        return most and most + ALIGNMENT

    # Private functions

    def _define_choice(self) -> None:
        """Given the sizes and a level, the position of the body to run, or -1."""
        code = self.module.function(_CHOICE, "i32", [*self._size_params, "i32"], "internal")
        *sizes, level = code.params
        for size, allowed in zip(sizes, self.interface.sizes.values(), strict=True):
            with code.when((size < allowed[0]) | (size > allowed[-1])):
                code.give(-1)
        promised = _output_sizes(code, self.bodies[0].variant, sizes)
        for position, body in enumerate(self.bodies):
            following = code.label()
            code.jump_if(level.differs(body.level), following)
            Sizes(code, body.variant.conditions, sizes, following)
            # The caller sized the outputs by the header, whose formulas were compared with these only at some points.
            for wanted, found in zip(promised, _output_sizes(code, body.variant, sizes), strict=True):
                code.jump_if(wanted.differs(found), following)
            code.give(position)
            code.place(following)
        code.give(-1)

    def _define_needed(self) -> None:
        """The bytes of workspace for these sizes, and for any smaller ones that another body serves."""
        code = self.module.function(_NEEDED, "i64", [*self._size_params, "i32"], "internal")
        (*sizes, choice), most = code.params, code.constant(0)
        for position, body in enumerate(self.bodies):
            variant, nbytes, is_chosen = body.variant, body.placement.nbytes, choice.equals(position)
            is_below = code.constant(True, "i1")
            for size, least in zip(sizes, variant.least, strict=True):
                is_below &= size >= least
            limited = [
                code.select(is_chosen, n, code.minimum(n, top)) for n, top in zip(sizes, variant.most, strict=True)
            ]
            own = Sizes(code, variant.record.formula([nbytes]), limited)[nbytes]
            most = code.maximum(most, code.select(is_chosen | is_below, own, 0))
        code.give(code.select(most > 0, most + ALIGNMENT, 0))

    @property
    def _size_params(self) -> list[str]:
        return ["i64"] * len(self.interface.sizes)

    # The public functions

    def _begin(self, suffix: str, *params: str) -> tuple[Code, list[Reg]]:
        code = self.code = self.module.function(f"{self.name}_{suffix}", "i32", params)
        return code, [Fields(param).word if param.element == "ptr" else param for param in code.params]

    def _refuse(self, condition: Reg, status: Status) -> None:
        with self.code.when(condition, rare=True):
            self.code.give(status)

    def _level(self) -> Reg:
        level = self.code.call(_LEVEL, "i32") if self.is_x86 else self.code.constant(0, "i32")
        self._refuse(level < 0, Status.UNSUPPORTED_CPU)
        return level

    def _choose(self, sizes: list[Reg]) -> tuple[Reg, Reg]:
        """The body, and the bytes of workspace."""
        code = self.code
        choice = code.call(_CHOICE, "i32", *sizes, self._level())
        self._refuse(choice < 0, Status.BAD_SIZE)
        needed = code.call(_NEEDED, "i64", *sizes, choice)
        self._refuse(self._widened(code.resize(needed, self.size_type)).differs(needed), Status.BAD_SIZE)
        return choice, needed

    def _widened(self, size: Reg) -> Reg:
        return self.code.resize(size, "i64", signed=False)

    def _workspace_size(self) -> None:
        code, (*sizes, result) = self._begin("workspace_size", *self._size_params, "ptr")
        _, needed = self._choose(sizes)
        self._refuse(result.equals(0), Status.NULL_POINTER)
        code.store(code.resize(needed, self.size_type), Fields(result).pointer)
        code.give(Status.OK)

    def _run(self) -> None:
        count, has_weights = len(self.interface.sizes), bool(self.interface.weights)
        pointers = ["ptr"] * (has_weights + len(self.interface.arrays) + 1)
        code, (*params, workspace, given) = self._begin("run", *self._size_params, *pointers, self.size_type)
        sizes, addresses = params[:count], params[count + has_weights :]
        choice, needed = self._choose(sizes)
        self._refuse(code.compare("ult", self._widened(given), needed), Status.SMALL_WORKSPACE)
        self._refuse(workspace.equals(0) & (needed > 0), Status.NULL_POINTER)
        packed = params[count] if has_weights else code.constant(0)
        if has_weights:
            self._refuse(packed.equals(0), Status.NULL_POINTER)
        self._check(sizes, addresses, (workspace, workspace + needed), (packed, packed + self.packed_bytes))
        for position, body in enumerate(self.bodies):
            with code.when(choice.equals(position)):
                self._run_body(body, sizes, addresses, _aligned(workspace), _aligned(packed))
                code.give(Status.OK)

    def _check(self, roots: list[Reg], addresses: list[Reg], workspace: Span, packed: Span) -> None:
        code, first, arguments = self.code, self.bodies[0], self.interface.arrays
        bounds = [
            b.bounds() if a.strides else (0, b.size * b.dtype.itemsize)
            for a, b in zip(arguments, first.arrays, strict=True)
        ]
        sizes = Sizes(code, first.variant.record.formula([high for _, high in bounds]), roots)
        arrays = []
        for argument, address, (low, high) in zip(arguments, addresses, bounds, strict=True):
            if not argument.is_optional:
                self._refuse(address.equals(0) & (sizes[high] > low), Status.NULL_POINTER)
            span = address + low, code.select(address.equals(0), address + low, address + sizes[high])
            self._refuse(_overlap(span, workspace), Status.OVERLAP)
            if argument.is_written:
                self._refuse(_overlap(span, packed), Status.OVERLAP)
            arrays.append((argument, span))
        self._refuse(_overlap(workspace, packed), Status.OVERLAP)
        for (a, first_span), (b, second_span) in combinations(arrays, 2):
            if (a.is_written or b.is_written) and not first.variant.program.aliased:
                is_allowed = first_span[0].equals(second_span[0]) & (b.name in a.shares_with)
                self._refuse(_overlap(first_span, second_span) & ~is_allowed, Status.OVERLAP)

    def _run_body(self, body: _Body, roots: list[Reg], addresses: list[Reg], workspace: Reg, packed: Reg) -> None:
        code, (starts, arenas, _) = self.code, body.placement
        numbers = [*numbers_of(body.variant), *starts.values(), *arenas.values(), *body.copied.values()]
        sizes = Sizes(code, body.variant.record.formula(numbers), roots)
        bases = {allocation: workspace + sizes[start] for allocation, start in starts.items()}
        bases |= {allocation: packed + start for allocation, start in self.packed_at.items()}
        named = {argument.name: address for argument, address in zip(self.interface.arrays, addresses, strict=True)}
        for argument, buffer, address in zip(self.interface.arrays, body.arrays, addresses, strict=True):
            allocation, base = buffer.allocation, Local(code, address)
            if allocation in body.copied:  # the kernels then read a copy, whatever order they write in
                needs_copy = address.equals(0)
                for name in argument.shares_with:
                    needs_copy |= address.equals(named[name])
                with code.when(needs_copy):
                    code.call(_COPY, "void", bases[allocation], address, sizes[body.copied[allocation]])
                    base.set(bases[allocation])
            bases[allocation] = base.get()
        launcher = Launcher(self.contents, body.variant, body.target, sizes, bases)
        launcher.steps({number: workspace + sizes[start] for number, start in arenas.items()}, set(body.hoisted))

    def _pack(self) -> None:
        self._lay_out_weights()
        code, (arrays, memory, given) = self._begin("pack", "ptr", "ptr", self.size_type)
        level, packed = self._level(), _aligned(memory)
        self._refuse(arrays.equals(0) | memory.equals(0), Status.NULL_POINTER)
        self._refuse(code.compare("ult", self._widened(given), self.packed_bytes), Status.SMALL_WORKSPACE)
        addresses = []
        for i, weight in enumerate(self.interface.weights):
            address = Fields(code.load(code.offset(Fields(arrays).pointer, i, "ptr"), "ptr")).word
            span = address, address + math.prod(weight.shape) * weight.dtype.itemsize
            self._refuse(address.equals(0), Status.NULL_POINTER)
            self._refuse(_overlap(span, (memory, memory + self.packed_bytes)), Status.OVERLAP)
            addresses.append(address)
        for body in self.bodies:
            with code.when(level.equals(body.level)):
                bases = {allocation: packed + start for allocation, start in self.packed_at.items()}
                weights = [buffer for buffer in body.variant.program.inputs if buffer.allocation.steady]
                for buffer, address in zip(weights, addresses, strict=True):
                    if buffer.allocation in bases:
                        code.call(_COPY, "void", bases[buffer.allocation], address, buffer.size * buffer.dtype.itemsize)
                    bases[buffer.allocation] = address
                sizes = Sizes(code, body.variant.record.formula([]), [])
                launcher = Launcher(self.contents, body.variant, body.target, sizes, bases)
                for number in body.hoisted:
                    launcher.launch(number, packed)
        code.give(Status.OK)

    def _lay_out_weights(self) -> None:
        """After an arena: what the hoisted launches write, and the weights that the others read as they are."""
        arena_bytes = max((body.arenas[number] for body in self.bodies for number in body.hoisted), default=0)
        for level in range(len(self.levels)):
            end, starts = arena_bytes, dict[Hashable, int]()
            for body in (body for body in self.bodies if body.level == level):
                program = body.variant.program
                read = {arg.allocation for n in body.rest for arg in program.launches[n].args if type(arg) is Buffer}
                nbytes = {b.allocation: b.size * b.dtype.itemsize for b in program.inputs if b.allocation in read}
                for allocation, identity in hoisting.contents(program, body.hoisted).items():
                    if allocation.kind == "temporary" or allocation in nbytes:
                        if identity not in starts:
                            starts[identity] = end + -end % ALIGNMENT
                            end = starts[identity] + nbytes.get(allocation, allocation.nbytes)
                        self.packed_at[allocation] = starts[identity]
            self.packed_bytes = max(self.packed_bytes, end + ALIGNMENT)

    def _message(self) -> None:
        code = self.module.function(f"{self.name}_message", "ptr", ["i32"])
        for status, message in [*MESSAGES.items(), *enumerate(self.contents.messages, Status.CHECK_FAILED)]:
            with code.when(code.params[0].equals(status)):
                code.give(self.contents.data(code, message.encode(errors="replace") + b"\0"))
        code.give(self.contents.data(code, b"unknown status\0"))


def _output_sizes(code: Code, variant: Variant, roots: list[Reg]) -> list[Reg]:
    sizes = Sizes(code, variant.record.formula(variant.output_sizes), roots)
    return [sizes[size] for size in variant.output_sizes]


def _aligned(address: Reg) -> Reg:
    return address + (ALIGNMENT - 1) & -ALIGNMENT


def _overlap(a: Span, b: Span) -> Reg:
    return a[0].code.minimum(a[1], b[1]) > a[0].code.maximum(a[0], b[0])


def _define_copy(module: Module) -> None:
    """`copy(target, source, bytes)`. A source of 0 gives zeros."""
    code = module.function(_COPY, "void", ["i64"] * 3, "internal", "noinline")
    target, source, size = code.params
    pieces: list[tuple[Int, Int, int]] = [(0, size & -64, 64), (size & -64, size & -4, 4), (size & -4, size, 1)]
    for is_given in code.either(source.differs(0)):
        for start, stop, lanes in pieces:
            with code.loop(start, stop, lanes) as at:
                part = (
                    code.load(Fields(source + at).pointer, "i8", lanes) if is_given else code.constant(0, "i8", lanes)
                )
                code.store(part, Fields(target + at).pointer)
    code.give()

"""A lowered kernel as PTO C++. Of a user's text, only identifiers and plain file names reach it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from tilestep.backends.ascend import code
from tilestep.backends.ascend.chips import Chip, Pipe
from tilestep.backends.ascend.code import Flag, Instruction, Kernel, Statement, Tensor, View, Window
from tilestep.backends.ascend.cpp_scalars import ELEMENT_TYPES, HELPERS, SCALAR_TYPES, TIGHTEST, expression
from tilestep.backends.ascend.scalars import Scalar
from tilestep.ir import types as t
from tilestep.ir.source import Location

FAULTS_PER_LAUNCH = 1 << 16  # a status word is this times the launch's number, plus the fault's
_KINDS = {"UB": "Vec", "L1": "Mat", "L0A": "Left", "L0B": "Right", "L0C": "Acc"}

_PRELUDE = """\
// The compiler builds each kernel once for the cube core and once for the vector cores. The CPU simulator is both.
#ifdef __DAV_CUBE__
constexpr bool cube = true;
#else
constexpr bool cube = false;
#endif
#ifdef __DAV_VEC__
constexpr bool vector = true;
#else
constexpr bool vector = false;
#endif

// Tiles. Each has its valid rows and columns as run-time values.
template <class T, int R, int C> using Vec = Tile<TileType::Vec, T, R, C, BLayout::RowMajor, -1, -1>;
template <class T, int R, int C> using Mat = Tile<TileType::Mat, T, R, C, BLayout::ColMajor, -1, -1, SLayout::RowMajor>;
template <class T, int R, int C> using MatT =
    Tile<TileType::Mat, T, R, C, BLayout::RowMajor, -1, -1, SLayout::ColMajor>;
template <class T, int R, int C> using Left = TileLeft<T, R, C, -1, -1>;
template <class T, int R, int C> using Right = TileRight<T, R, C, -1, -1>;
template <class T, int R, int C> using Acc = TileAcc<T, R, C, -1, -1>;

template <class T> AICORE inline T tile_at(int64_t address, int64_t rows, int64_t columns)
{
    T tile(rows, columns);
    TASSIGN(tile, address);
    return tile;
}

// Global tensors: a box with five axes, and a matrix that is row-major (ND) or column-major (DN).
using Sizes = pto::Shape<-1, -1, -1, -1, -1>;
using MatrixSizes = pto::Shape<1, 1, 1, -1, -1>;
using Steps = pto::Stride<-1, -1, -1, -1, -1>;
template <class T> using Box = GlobalTensor<T, Sizes, Steps>;
template <class T> using Matrix = GlobalTensor<T, MatrixSizes, Steps>;
template <class T> using MatrixT = GlobalTensor<T, MatrixSizes, Steps, Layout::DN>;

template <class To, class From> AICORE inline To bits_as(From x)
{
    union { From from; To to; } both = {x};
    return both.to;
}

// The scalar unit reaches global memory through a cache that nothing else updates.
AICORE inline void refresh_scalar_cache()
{
    dcci(static_cast<__gm__ void *>(nullptr), cache_line_t::ENTIRE_DATA_CACHE);
    dsb(DSB_DDR);
}
"""

_CORE_FLAGS = """\
// Flags between a cube core and both of its vector cores.
template <pipe_t pipe> AICORE inline void set_core_flag(uint16_t event)
{{
#ifndef __CPU_SIM
    {}
#endif
}}

// The whole core waits. Were it one pipeline, the others could run on and signal out of turn, or too often to count.
AICORE inline void wait_core_flag(uint16_t event)
{{
#ifndef __CPU_SIM
    {}
#endif
}}
"""
_BOTH = "{0}_intra_block({1}, event);\n    if constexpr (cube) {0}_intra_block({1}, event + SYNC_FLAG_ID_MAX);"
_CORE_FLAG_BODIES = {
    "A2/A3": ("ffts_cross_core_sync(pipe, getFFTSMsg(FFTS_MODE_VAL, event));", "wait_flag_dev(event);"),
    "A5": (_BOTH.format("set", "pipe"), _BOTH.format("wait", "PIPE_S")),
}


def prelude(chip: Chip, kernels: str) -> str:
    """What the text of `kernels` relies on."""
    parts = [_PRELUDE, *(text + "\n" for name, text in HELPERS.items() if re.search(rf"\b{name}[<(]", kernels))]
    return "\n".join(parts + [_CORE_FLAGS.format(*_CORE_FLAG_BODIES[chip.family])] * ("_core_flag<" in kernels))


def identifier(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text)) or "unnamed"


def place_of(where: Location) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', os.path.basename(where.file))}:{where.line}"


def needs_ffts(kernel: Kernel) -> bool:
    """Whether its cores signal each other through a control block, whose address the host must pass."""
    return kernel.mixed and kernel.chip.family == "A2/A3"


def definition(kernel: Kernel, name: str, number: int) -> str:
    """It takes the tensors, the cores' own part of the workspace, the status word, `cores` and perhaps `ffts`."""
    return "\n".join(_Printer(kernel).function(name, number)) + "\n"


def _pipe(pipe: Pipe) -> str:
    return f"PIPE_{pipe.name.removeprefix('CUBE_')}"


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.mixed, self.where = kernel, kernel.mixed, Location("", 0)
        self.names: dict[Tensor, str] = {tensor: tensor.name for tensor in kernel.private}
        for tensor in kernel.tensors:
            name = f"gm_{identifier(tensor.name)}"
            while name in self.names.values():
                name += f"_{len(self.names)}"
            self.names[tensor] = name
        self.homes = {s.view.tile: s.view for s in code.walk(kernel.body) if isinstance(s, code.Assign)}
        self.parities = {tile.parity for tile in self.homes}
        self.parities |= {flag.parity for flag in code.walk(kernel.body) if isinstance(flag, Flag)}

    def function(self, name: str, number: int) -> Iterator[str]:
        kernel = self.kernel
        peaks = {tile.memory: 0 for tile in self.homes}
        for tile in self.homes:
            peaks[tile.memory] = max(peaks[tile.memory], tile.address + tile.footprint)
        grid, unit = " x ".join(map(str, kernel.grid)), "clusters" if self.mixed else "vector cores"
        ffts = ", uint64_t ffts" * needs_ffts(kernel)
        used = "".join(f"; {size:,} bytes of {memory}" for memory, size in peaks.items())
        yield f"// A grid of {grid} on {unit}{used}."
        yield f"__global__ AICORE void {name}("
        for tensor in kernel.tensors:
            yield f"    __gm__ uint8_t *raw_{self.names[tensor]}, // {tensor.dtype}{list(tensor.shape)}"
        yield f"    __gm__ uint8_t *room, __gm__ uint8_t *status, int64_t cores{ffts})"
        yield "{"
        yield from _indented(self.opening(number))
        yield from _indented(self.block(kernel.body))
        yield "    pipe_barrier(PIPE_ALL);"
        for fault in reversed(kernel.fault_variables) if kernel.faults else ():
            yield f"    if ({'lead' if self.mixed else 'vector'} && {fault.value}) {{"
            yield f"        *(__gm__ int32_t *)status = {number} * {FAULTS_PER_LAUNCH} + {fault.value};"
            yield "        refresh_scalar_cache();"
            yield "    }"
        yield "}"

    def opening(self, number: int) -> Iterator[str]:
        kernel = self.kernel
        yield f"using Offset = int{kernel.offset_bits}_t;"
        if self.mixed:
            yield "const int64_t core = get_block_idx();"
            yield "const bool lead = vector && get_subblockid() == 0; // the other vector core only keeps in step"
            yield from ["#ifndef __CPU_SIM", "set_ffts_base_addr(ffts);", "#endif"] * needs_ffts(kernel)
        else:
            yield "const int64_t core = get_block_idx() * get_subblockdim() + get_subblockid();"
            yield "if (core >= cores) return;"
        yield "refresh_scalar_cache();"
        if number:
            yield "const int32_t earlier = *(__gm__ int32_t *)status;"
            yield f"if (earlier != 0 && earlier < {number} * {FAULTS_PER_LAUNCH}) return; // an earlier launch failed"
        for tensor, name in self.names.items():
            start = f"raw_{name}" if tensor.home else f"(room + core * {kernel.private_bytes} + {tensor.offset})"
            yield f"__gm__ {ELEMENT_TYPES[tensor.dtype]} *{name} = (__gm__ {ELEMENT_TYPES[tensor.dtype]} *){start};"
        if kernel.faults:
            yield from (f"int32_t {fault.value} = 0;" for fault in kernel.fault_variables)

    def block(self, block: list[Statement]) -> Iterator[str]:
        if block is self.kernel.body and not self.mixed:
            yield from ["if constexpr (vector) {", *_indented(self.block(list(block))), "}"]
            return
        # Neighbours that run on the same side share one test. Declarations stay in the scope of all that follows.
        side, held = "", list[str]()
        for statement in block:
            own = self.side(statement)
            if own != side:
                yield from self.on_side(side, held)
                side, held = own, []
            where = (
                statement.view.tile.where if isinstance(statement, code.Assign) else getattr(statement, "where", None)
            )
            if where and where != self.where:
                self.where = where
                held.append(f"// {place_of(where)}")
            held += self.statement(statement)
        yield from self.on_side(side, held)

    def on_side(self, side: str, lines: list[str]) -> list[str]:
        test = "if (lead)" if side == "lead" else f"if constexpr ({side})"
        if not side or not lines:
            return lines
        return [f"{test} {lines[0]}"] if len(lines) == 1 else [f"{test} {{", *_indented(lines), "}"]

    def side(self, statement: Statement) -> str:
        if isinstance(statement, Flag):
            pipe, vector = statement.source if statement.sets else statement.target, statement.crosses_cores
        elif isinstance(statement, Instruction | code.Fence) and statement.pipe is not None:
            pipe, vector = statement.pipe, False
        else:
            return ""
        if not self.mixed or getattr(statement, "name", "") == "GetValue":
            return ""
        return "cube" if pipe.on_cube else "vector" if vector else "lead"

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case Instruction():
                return self.instruction(statement)
            case code.Assign(view=view):
                return [f"auto {view.tile.name} = {self.tile(view)};"]
            case code.Let(variable=variable, value=value, kind=kind):
                type = {"const": "const {} ", "first": "{} ", "again": ""}[kind].format(SCALAR_TYPES[variable.dtype])
                return [f"{type}{variable.value} = {expression(value)};"]
            case code.Check(holds=holds, fault=fault):
                return [f"if (!{fault.value} && !{expression(holds, TIGHTEST)}) {fault.value} = {statement.number};"]
            case Flag(source=source, target=target):
                verb, event = "set" if statement.sets else "wait", str(statement.event)
                event += f" + {statement.parity.value}" if statement.parity else ""
                if statement.crosses_cores:
                    return [f"{verb}_core_flag{f'<{_pipe(source)}>' * statement.sets}({event});"]
                event = f"event_t({event})" if statement.parity else f"EVENT_ID{event}"
                return [f"{verb}_flag({_pipe(source)}, {_pipe(target)}, {event});"]
            case code.Fence():
                return [f"pipe_barrier({_pipe(statement.pipe)});"]
            case code.Loop():
                return [f"{self.loop_head(statement)} {{", *_indented(self.block(statement.body)), "}"]
            case code.Branch():
                lines = [f"if ({expression(statement.condition)}) {{", *_indented(self.block(statement.body))]
                otherwise = _indented(self.block(statement.otherwise))
                return [*lines, *["} else {"] * bool(otherwise), *otherwise, "}"]
        return ["pipe_barrier(PIPE_ALL);", "dsb(DSB_DDR);", "SYNCALL<SyncCoreType::Mix>();"]

    def loop_head(self, loop: code.Loop) -> str:
        index, parity = loop.index.value, loop.parity.value if loop.parity in self.parities else None
        step = expression(loop.stride) if loop.stride else loop.step
        first = f"{index} = {expression(loop.start)}" + (f", {parity} = 0" if parity else "")
        test = f"{index} {'<' if loop.step > 0 else '>'} {expression(loop.stop, 4)}"
        test += "" if loop.proceed.op == "const" else f" && {expression(loop.proceed, 2)}"
        return f"for (int64_t {first}; {test}; {index} += {step}{f', {parity} ^= 1' if parity else ''})"

    def tile(self, view: View) -> str:
        tile = view.tile
        address = f"{tile.address:#x}" + (f" + {tile.parity.value} * {tile.bytes:#x}" if tile.parity else "")
        if view.first.constant != 0:
            address += f" + {expression(view.first, TIGHTEST)} * {view.pitch * view.dtype.itemsize}"
        kind = f"{_KINDS[tile.memory]}{'T' * tile.transposed}<{ELEMENT_TYPES[view.dtype]}, {view.height}, {view.pitch}>"
        return f"tile_at<{kind}>({address}, {expression(view.rows)}, {expression(view.columns)})"

    def pointer(self, window: Window) -> str:
        parts = [
            str(int(index.value) * n) if index.op == "const" else f"Offset({expression(index)})" + f" * {n}" * (n != 1)
            for index, n in window.terms
        ]
        return " + ".join([self.names[window.tensor], *parts])

    def window(self, window: Window, on_cube: bool) -> tuple[str, str]:
        """Its type and its constructor's arguments."""
        missing = 5 - len(window.shape)
        kind = "Matrix" + "T" * window.transposed if on_cube else "Box"
        sizes = ", ".join(["1"] * missing + [expression(size) for size in window.shape])
        steps = ", ".join(map(str, [max(window.strides)] * missing + list(window.strides)))
        arguments = f"{self.pointer(window)}, {'Matrix' * on_cube}Sizes({sizes}), Steps({steps})"
        return f"{kind}<{ELEMENT_TYPES[window.tensor.dtype]}>", arguments

    def instruction(self, instruction: Instruction) -> list[str]:
        name, (result, *_) = instruction.name, instruction.operands
        guard = None if instruction.guard.op == "const" else expression(instruction.guard)
        if name == "read":
            pointer = self.pointer(instruction.operands[1])
            value = f"*(__gm__ uint16_t *)({pointer})" if result.dtype in t.HALVES else f"*({pointer})"
            return [
                f"const {SCALAR_TYPES[result.dtype]} {result.value} = {f'{guard} ? {value} : 0' if guard else value};"
            ]
        lines: list[str] = []
        texts = [self.operand(operand, instruction, lines) for operand in instruction.operands]
        if name == "GetValue":
            source = instruction.operands[1]
            value = f"{self.tile(source) if lines else texts[1]}.GetValue({texts[2]})"
            return [
                f"const {SCALAR_TYPES[result.dtype]} {texts[0]} = {f'lead ? {value} : 0' if self.mixed else value};"
            ]
        if name == "SetValue":
            call = f"{texts[0]}.SetValue({texts[1]}, {texts[2]});"
        elif name == "TSTORE_ADD":
            call = f"TSTORE<decltype({texts[1]}), decltype({texts[0]}), AtomicType::AtomicAdd>({', '.join(texts)});"
        elif name == "TCI":
            call = f"TCI<decltype({texts[0]}), {ELEMENT_TYPES[result.dtype]}, 0>({', '.join(texts)});"
        elif name == "TEXPANDS" and result.dtype in t.HALVES:
            call = f"TEXPANDS({texts[0]}, bits_as<{ELEMENT_TYPES[result.dtype]}>({texts[1]}));"
        else:
            call = f"{name}({', '.join(texts)});"
        head = f"if ({guard}) " if guard else ""
        return [f"{head}{{", *_indented([*lines, call]), "}"] if lines else [head + call]

    def operand(self, operand: Any, instruction: Instruction, declarations: list[str]) -> str:
        if isinstance(operand, Window):
            kind, arguments = self.window(operand, instruction.pipe is not None and instruction.pipe.on_cube)
            declarations.append(f"{kind} memory({arguments});")
            return "memory"
        if not isinstance(operand, View):
            return expression(operand) if isinstance(operand, Scalar) else operand
        if (text := self.tile(operand)) == self.tile(self.homes[operand.tile]):
            return operand.tile.name
        if (declaration := f"auto {operand.tile.name}_part = {text};") not in declarations:
            declarations.append(declaration)
        return f"{operand.tile.name}_part"

"""Writes LLVM IR as text, which is several times quicker than building it as objects."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

_BITS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "half": 16,
    "bfloat": 16,
    "float": 32,
    "double": 64,
    "ptr": 64,
}
_SUFFIX = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _arithmetic(opcode: str, neutral: int | None, swapped: bool = False) -> Callable[[Reg, Any], Reg]:
    def method(self: Reg, other: Any) -> Reg:
        if type(other) is int and other == neutral:
            return self
        a, b = self, self.like(other)
        return self.code.binary("f" + opcode if self.is_float else opcode, *((b, a) if swapped else (a, b)))

    return method


def _comparison(signed: str, ordered: str) -> Callable[[Reg, Any], Reg]:
    return lambda self, other: self.code.compare(ordered if self.is_float else signed, self, other)


class Reg:
    """An LLVM value: a scalar, or a vector of `lanes`. Comparisons are signed; //, % and >> are unsigned."""

    __slots__ = ("code", "element", "lanes", "name")

    def __init__(self, code: Code, name: str, element: str, lanes: int = 1) -> None:
        self.code, self.name, self.element, self.lanes = code, name, element, lanes

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIX.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is generated")

    def like(self, value: Any) -> Reg:
        return value if isinstance(value, Reg) else self.code.constant(value, self.element, self.lanes)

    def __invert__(self) -> Reg:
        return self ^ -1

    def equals(self, other: Any) -> Reg:
        return self.code.compare("oeq" if self.is_float else "eq", self, other)

    def differs(self, other: Any) -> Reg:
        return self.code.compare("une" if self.is_float else "ne", self, other)

    __add__ = __radd__ = _arithmetic("add", 0)
    __sub__, __rsub__ = _arithmetic("sub", 0), _arithmetic("sub", None, True)
    __mul__ = __rmul__ = _arithmetic("mul", 1)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", 1), _arithmetic("udiv", None, True)
    __mod__ = _arithmetic("urem", None)
    __and__, __or__, __xor__ = _arithmetic("and", -1), _arithmetic("or", 0), _arithmetic("xor", 0)
    __lshift__, __rshift__ = _arithmetic("shl", 0), _arithmetic("lshr", 0)
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")


Int: TypeAlias = "int | Reg"


class Local:
    """A mutable local, which LLVM turns back into a register."""

    def __init__(self, code: Code, first: Int) -> None:
        self.code, self.sample = code, code.integer(first)
        self.address = code.allocate(self.sample.type)
        self.set(self.sample)

    def get(self) -> Reg:
        return self.code.load(self.address, self.sample.element, self.sample.lanes)

    def set(self, value: Any) -> None:
        self.code.store(self.sample.like(value), self.address)


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.functions: list[Code] = []

    def function(self, name: str, returns: str, params: Sequence[str], linkage: str = "", traits: str = "") -> Code:
        self.functions.append(Code(self, name, returns, params, linkage, traits))
        return self.functions[-1]

    def __str__(self) -> str:
        defined = {code.name for code in self.functions}
        declared = [text for name, text in self.declarations.items() if name not in defined]
        return "\n".join([*declared, *map(str, self.functions), '!0 = !{!"branch_weights", i32 1, i32 2000}'])


class Code:
    """One function being written."""

    def __init__(
        self, module: Module, name: str, returns: str, params: Sequence[str], linkage: str, traits: str
    ) -> None:
        self.module, self.name, self.returns = module, name, returns
        self.params = [Reg(self, f"%p{i}", param.split()[0]) for i, param in enumerate(params)]
        listed = ", ".join(f"{param} %p{i}" for i, param in enumerate(params))
        exported = "" if linkage else f'"wasm-export-name"="{name}"'  # other targets ignore it
        self.traits = traits
        self._head = f'define {linkage} {returns} @"{name}"({listed}) #0 {traits} {exported} {{\nentry:'
        self.lines: list[str] = []
        self.allocations: dict[str, tuple[str, int]] = {}  # each one's instruction, and the line that asked for it
        self.types: dict[str, str] = {}  # of each scalar
        self.is_aligned = False  # whether every address is a multiple of its element's size
        self._count = 0

    def __str__(self) -> str:
        return "\n".join(
            [self._head, *(text for text, _ in self.allocations.values()), *self.lines, "unreachable", "}"]
        )

    def line(self, text: str) -> None:
        self.lines.append(text)

    def value(self, text: str, element: str, lanes: int = 1) -> Reg:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {text}")
        if lanes == 1:
            self.types[name] = element
        return Reg(self, name, element, lanes)

    # Constants

    def constant(self, value: Any, element: str = "i64", lanes: int = 1) -> Reg:
        """None is poison, and a list gives each lane its own value."""
        if value is None:
            return Reg(self, "poison", element, lanes)
        if isinstance(value, list):
            if lanes == 1:
                return self.constant(value[0], element)
            return Reg(self, f"<{', '.join([f'{element} {_literal(v, element)}' for v in value])}>", element, lanes)
        text = _literal(value, element)
        return Reg(self, text if lanes == 1 else f"splat ({element} {text})", element, lanes)

    def integer(self, value: Int) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value)

    # Arithmetic

    def binary(self, opcode: str, a: Reg, b: Reg) -> Reg:
        return self.value(f"{opcode} {a}, {b.name}", a.element, a.lanes)

    def compare(self, predicate: str, a: Reg, b: Any) -> Reg:
        return self.value(f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {a.like(b).name}", "i1", a.lanes)

    def select(self, condition: Reg, a: Any, b: Any) -> Reg:
        model = a if isinstance(a, Reg) else self.integer(b)
        return self.value(f"select {condition}, {model.like(a)}, {model.like(b)}", model.element, model.lanes)

    def cast(self, opcode: str, x: Reg, element: str) -> Reg:
        if x.element == element:
            return x
        lanes = x.lanes * x.bits // _BITS[element] if opcode == "bitcast" else x.lanes
        return self.value(f"{opcode} {x} to {type_of(element, lanes)}", element, lanes)

    def resize(self, x: Reg, element: str, signed: bool = True) -> Reg:
        return self.cast("trunc" if _BITS[element] < x.bits else "sext" if signed else "zext", x, element)

    def intrinsic(self, name: str, first: Reg, *rest: Any) -> Reg:
        """One whose result and operands all have the same type."""
        return self.call(f"llvm.{name}.{first.suffix}", first.element, first, *map(first.like, rest), lanes=first.lanes)

    def frozen(self, x: Reg) -> Reg:
        """With some fixed value in each lane that was undefined."""
        return self.value(f"freeze {x}", x.element, x.lanes) if x.name.startswith("%") else x

    def any(self, mask: Reg) -> Reg:
        return self.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", mask) if mask.lanes > 1 else mask

    def minimum(self, a: Int, b: Int) -> Any:
        if isinstance(a, Reg):
            return self.intrinsic("smin", a, b)
        return self.intrinsic("smin", b, a) if isinstance(b, Reg) else min(a, b)

    def maximum(self, a: Reg, b: Int) -> Reg:
        return self.intrinsic("smax", a, b)

    def call(self, callee: str | Reg, returns: str, *args: Int, lanes: int = 1) -> Any:
        regs, type = list(map(self.integer, args)), type_of(returns, lanes)
        if isinstance(callee, str):
            self.module.declarations[callee] = f'declare {type} @"{callee}"({", ".join([r.type for r in regs])})'
        text = f"call {type} " + (f'@"{callee}"' if isinstance(callee, str) else callee.name)
        text += f"({', '.join(map(str, regs))})"
        return self.line(text) if returns == "void" else self.value(text, returns, lanes)

    def address_of(self, function: str) -> Reg:
        return Reg(self, f'@"{function}"', "ptr")

    # Vectors

    def shuffle(self, a: Reg, b: Reg | None, picks: Sequence[int]) -> Reg:
        """Lanes of `a` and then `b`, by number; -1 is any."""
        if b is None and list(picks) == list(range(a.lanes)):
            return a
        if a.lanes == 1:
            pair = self.value(f"insertelement <2 x {a.element}> poison, {a}, i32 0", a.element, 2)
            pair = pair if b is None else self.value(f"insertelement {pair}, {b}, i32 1", a.element, 2)
            return self.shuffle(pair, None, picks)
        b = a.like(None) if b is None else b
        if len(picks) == 1:
            return self.value(f"extractelement {(a, b)[picks[0] // a.lanes]}, i32 {picks[0] % a.lanes}", a.element)
        mask = ", ".join([f"i32 {pick}" if pick >= 0 else "i32 poison" for pick in picks])
        return self.value(f"shufflevector {a}, {b}, <{len(picks)} x i32> <{mask}>", a.element, len(picks))

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Reg(self, f"splat ({x})", x.element, lanes)
        type = type_of(x.element, lanes)
        first = self.value(f"insertelement {type} poison, {x}, i32 0", x.element, lanes)
        return self.value(f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer", x.element, lanes)

    def widen(self, x: Reg, lanes: int, padding: Reg | None = None) -> Reg:
        """`x` followed by copies of the scalar `padding`, or by zeros."""
        if x.lanes == lanes:
            return x
        rest = x.like(0) if padding is None else self.splat(padding, x.lanes)
        return self.shuffle(x, rest, [min(i, x.lanes) for i in range(lanes)])

    def concatenate(self, parts: Sequence[Reg]) -> Reg:
        """A power-of-two count of equal vectors."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.concatenate(parts[: len(parts) // 2]), self.concatenate(parts[len(parts) // 2 :])
        return self.shuffle(low, high, range(2 * low.lanes))

    def first_lanes(self, count: Int, lanes: int) -> Reg:
        """A mask of the lanes below `count`, which is any int64."""
        if isinstance(count, int):
            return self.constant([lane < count for lane in range(lanes)], "i1", lanes)
        if lanes == 1:
            return count > 0
        narrow = self.resize(self.maximum(self.minimum(count, lanes), 0), "i32")
        return self.splat(narrow, lanes) > list(range(lanes))

    # Memory

    def allocate(self, type: str) -> Reg:
        self._count += 1
        name = f"%v{self._count}"
        self.allocations[name] = f"{name} = alloca {type}" + ", align 64" * type.startswith("["), len(self.lines)
        return Reg(self, name, "ptr")

    def offset(self, pointer: Reg, index: Int, element: str = "i64") -> Reg:
        if isinstance(index, int) and index == 0:
            return pointer
        index = self.integer(index)
        return self.value(f"getelementptr {element}, {pointer}, {index}", "ptr", max(pointer.lanes, index.lanes))

    def load(self, pointer: Reg, element: str = "i64", lanes: int = 1) -> Reg:
        return self.value(
            f"load {type_of(element, lanes)}, {pointer}, align {self._alignment(element)}", element, lanes
        )

    def store(self, value: Int, pointer: Reg) -> None:
        value = self.integer(value)
        self.line(f"store {value}, {pointer}, align {self._alignment(value.element)}")

    def _alignment(self, element: str) -> int:
        return min(4, max(1, _BITS[element] // 8)) if self.is_aligned else 1

    # Control flow

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def place(self, label: str) -> None:
        """Falls through to `label`, and goes on from there."""
        self.lines += [f"br label %{label}", f"{label}:"]

    def jump(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{self.label()}:"]

    def jump_if(self, condition: Reg, label: str, rare: bool = False) -> None:
        rest = self.label()
        self.lines += [f"br {condition}, label %{label}, label %{rest}" + ", !prof !0" * rare, f"{rest}:"]

    def give(self, result: Int | None = None) -> None:
        returned = (
            "void" if result is None else result if isinstance(result, Reg) else self.constant(result, self.returns)
        )
        self.lines += [f"ret {returned}", f"{self.label()}:"]

    @contextmanager
    def when(self, condition: Reg, rare: bool = False) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.lines += [f"br {condition}, label %{inside}, label %{after}" + ", !prof !0" * rare, f"{inside}:"]
        yield
        self.place(after)

    def either(self, condition: Reg) -> Iterator[bool]:
        """`for taken in code.either(c):` writes both sides of a branch."""
        after = self.label()
        with self.when(condition):
            yield True
            self.jump(after)
        yield False
        self.place(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Gives the label that leaves the loop."""
        top, after = self.label(), self.label()
        self.place(top)
        yield after
        self.jump(top)
        self.place(after)

    @contextmanager
    def loop(self, start: Int, stop: Int, step: int = 1, any_stop: bool = False) -> Iterator[Reg]:
        """With `any_stop`, a step past `stop` may overflow."""

        def goes_on(index: Reg) -> Reg:
            return index < stop if step > 0 else index > stop

        counter, top = Local(self, start), self.label()
        with self.when(goes_on(counter.sample)):
            self.place(top)
            index = counter.get()
            yield index
            following = self.binary("add nsw", index, index.like(step))
            counter.set(following)
            if any_stop and abs(step) > 1:
                self.jump_if(self.compare("ugt", stop - index if step > 0 else index - stop, abs(step)), top)
            else:
                self.jump_if(goes_on(following), top)

    def steps(self, start: Int, stop: Int, step: int = 1, unroll: int = 1) -> Iterator[Int]:
        """A loop written as a Python loop. It is unrolled if it is known to make at most `unroll` passes."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) <= unroll:
            yield from range(start, stop, step)
        else:
            with self.loop(start, stop, step) as index:
                yield index


def _literal(value: Any, element: str) -> str:
    if element in ("float", "double"):
        number = struct.unpack("f", struct.pack("f", value))[0] if element == "float" else value
        return "0x" + struct.pack(">d", number).hex()
    if element == "i1":
        return "true" if value else "false"
    if element == "ptr":
        return "null"
    half = 1 << (_BITS[element] - 1)
    return str((int(value) + half) % (2 * half) - half)

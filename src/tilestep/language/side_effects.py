"""Python runs the body of a run-time loop or branch at trace time. This finds the code that would notice."""

from __future__ import annotations

import ast
import dis
import linecache
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

from tilestep.ir.nodes import Block, Value
from tilestep.ir.source import KernelError, Location
from tilestep.language.tensor import Tensor
from tilestep.language.tile import Tile
from tilestep.language.trace import Trace

_WATCHED = (Tile, Tensor, int, float)
_SEARCH_DEPTH = 3  # of containers and attributes
_LARGEST_SEARCHED = 64
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ENDINGS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


class Bindings:
    """The tiles, tensors and numbers that a frame holds, by name or inside its containers and objects."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.before = self._held()

    def _held(self) -> dict[tuple[Any, ...], Any]:
        held = {}
        level: list[tuple[tuple[Any, ...], Any]] = [((name,), value) for name, value in self.frame.f_locals.items()]
        for _ in range(_SEARCH_DEPTH):
            held.update({path: value for path, value in level if isinstance(value, _WATCHED)})
            level = [((*path, key), part) for path, value in level for key, part in _parts(value)]
        return held

    def refuse_changes(self, trace: Trace, where: Location) -> None:
        """A tile that was made inside the body is caught when it is used; what was made outside it is caught here."""
        for path, new in self._held().items():
            old = self.before.get(path, new)
            if old is new or (isinstance(old, int | float) and isinstance(new, int | float) and old == new):
                continue
            if isinstance(new, Tile) and not trace.builder.visible(new.value):
                continue
            if _is_live(self.frame.f_code, self.frame.f_lasti, path[0]):
                what = f"`{path[0]}`" if len(path) == 1 else f"item {path[-1]!r} of `{path[0]}`"
                raise KernelError(
                    f"{what} is assigned inside this run-time loop or branch, which would take effect whether or not "
                    "it runs; make it a `ts.var(...)` beforehand and use `.set(...)`",
                    where,
                )


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, (*_WATCHED, type, ModuleType, Trace)) or callable(value):
        return iter(())
    items = value if isinstance(value, list | tuple | deque | dict) else getattr(value, "__dict__", ())
    if len(items) > _LARGEST_SEARCHED:
        return iter(())
    return iter(items.items()) if isinstance(items, dict) else enumerate(items)


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _is_live(code: CodeType, offset: int, name: str) -> bool:
    """Whether, going on from `offset`, a local may be read before it is next assigned."""
    if name in code.co_freevars:
        return True
    instructions = _instructions(code)
    position = {instruction.offset: i for i, instruction in enumerate(instructions)}
    pending, seen = [position[max(at for at in position if at <= offset)]], set()
    while pending:
        if (i := pending.pop()) in seen:
            continue
        seen.add(i)
        instruction = instructions[i]
        # One instruction may do two things, as STORE_FAST_LOAD_FAST does.
        verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
        is_local = instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        uses = [verb for verb, used in zip(verbs, names, strict=False) if is_local and used == name]
        if uses and instruction.opname != "LOAD_FAST_AND_CLEAR":  # which only puts a name aside for a comprehension
            if uses[0] == "LOAD":
                return True
            continue
        if name in code.co_cellvars and instruction.opname.startswith("CALL") and _captured_before(code, offset, name):
            return True
        if instruction.opcode in _JUMPS:
            pending.append(position[instruction.argval])
        if not instruction.opname.startswith(_ENDINGS):
            pending.append(i + 1)
    return False


def _captured_before(code: CodeType, offset: int, name: str) -> bool:
    """Whether a function that reads the local may be waiting to be called. Comprehensions do not wait."""
    inner = [each.argval for each in _instructions(code) if each.offset < offset and type(each.argval) is CodeType]
    return any(name in each.co_freevars and not each.co_name.endswith(("comp>", "expr>")) for each in inner)


@lru_cache(64)
def _with_statements(source: str) -> list[ast.With]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:  # the file has been edited since it was imported
        return []


def _jumps_out(node: ast.AST, in_loop: bool) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break | ast.Continue) and not in_loop):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from _jumps_out(child, in_loop or isinstance(child, ast.For | ast.While))


def refuse_jumps(where: Location, is_empty: bool) -> None:
    """Leaving a branch early would drop the code after it, whatever the condition. Without source, only the commonest
    form shows: a branch with nothing in it."""
    message = (
        "`break`, `continue` and `return` cannot leave a run-time branch; "
        "put what they would skip under `with ts.otherwise()`"
    )
    lines = linecache.getlines(where.file)
    if not lines and is_empty:
        raise KernelError(f"this branch does nothing; {message}", where)
    if _may_jump(lines, where.line):
        for node in _with_statements("".join(lines)):
            if node.lineno <= where.line <= (node.items[-1].context_expr.end_lineno or 0):
                for jump in _jumps_out(node, False):
                    raise KernelError(message, Location(where.file, jump.lineno))


def _may_jump(lines: list[str], first: int) -> bool:
    """Spares nearly every kernel the parsing of its file."""
    indents = ((line, len(line) - len(line.lstrip())) for line in lines[first - 1 :] if line.split("#")[0].strip())
    margin = None
    for line, indent in indents:
        if margin is not None and indent <= margin and not line.lstrip().startswith(")"):
            return False
        margin = indent if margin is None else margin
        if any(word in line for word in ("break", "continue", "return")):
            return True
    return False


def refuse_difference(first: Block, second: Block, twins: dict[Value, Value], where: Location) -> None:
    """Two traces of a loop's body must be the same."""

    def same(these: Any, those: Any) -> bool:
        return len(these) == len(those) and all(twins.get(a, a) is b for a, b in zip(these, those, strict=True))

    twins.update(zip(first.args, second.args, strict=False))
    for a, b in zip(first.ops, second.ops, strict=False):
        if a.name != b.name or a.attrs != b.attrs or not same(a.operands, b.operands):
            where = b.where
            break
        for one, other in zip(a.blocks, b.blocks, strict=True):
            refuse_difference(one, other, twins, a.where)
        twins.update(zip(a.results, b.results, strict=True))
    else:
        if len(first.ops) == len(second.ops) and same(first.yields, second.yields):
            return
    raise KernelError(
        "this depends on something that Python changes from one pass of the loop to the next, but the body is "
        "compiled only once; keep what changes in a ts.var",
        where,
    )

"""All that a step can read from Python: what it closes over, and what that leads to.

Code reaches an attribute only by naming it, so only the attributes that the step's code names are followed. While they
hold the same values, the step does the same operations on the tensors among them.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import gc
import hashlib
import importlib.util
import itertools
import operator
import os
import random
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Hashable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import tilestep as ts
from tilestep.torch import internals

Opened = tuple[Any, list[Any]]

_VALUES = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
_SEQUENCES = (tuple, list, set, frozenset, collections.deque, KeysView, ValuesView, ItemsView)
_OPAQUE = (Iterator, random.Random, operator.attrgetter, operator.methodcaller)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "__dict__", "__getattribute__"}
_REFLECTION |= {
    prefix + name for prefix in ("", "_", "named_") for name in ("children", "modules", "parameters", "buffers")
}
_REFLECTION |= {"get_submodule", "get_parameter", "get_buffer", "state_dict", "asdict", "astuple"}
_WHOLE_READS = {"repr", "str", "format", "eq", "ne", "contains", "index", "count", "remove", "__eq__", "__ne__"}
_WHOLE_OPERATIONS = {"CONTAINS_OP", "FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE"}
_EQUALITIES = ("COMPARE_OP", "=="), ("COMPARE_OP", "!=")
_CACHE = type(functools.cache(len))
_USES_OF_GLOBALS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}

_TORCH, _OURS = (os.path.dirname(package.__file__ or "") + os.sep for package in (torch, ts))
_LAYERS, _BENCH = os.path.join(_TORCH, "nn", ""), os.path.join(_OURS, "bench", "")
_TOOLS = "<frozen importlib", *[os.path.join(_TORCH, part, "") for part in ("fx", "_subclasses", "_export")]
_NOTATIONS = [os.path.join("-packages", name, "") for name in ("einops", "opt_einsum")]  # pure, with large caches
_PYTHON = os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen"


@functools.lru_cache(4096)
def author_of(filename: str) -> str:
    """One of "user", "python", "layers" (torch.nn), "machinery", and "tools", whose work is never the step's."""
    if filename.startswith(_TOOLS):
        return "tools"
    if filename.startswith((_TORCH, _OURS)) and not filename.startswith(_BENCH):
        return "layers" if filename.startswith(_LAYERS) else "machinery"
    if any(part in filename for part in _NOTATIONS):
        return "machinery"
    return "python" if filename.startswith(_PYTHON) and "-packages" not in filename else "user"


class State(NamedTuple):
    values: tuple[Hashable, ...]  # in which a tensor stands as its type alone
    tensors: list[Tensor]
    opaque: dict[int, Any]  # by `id`: what may change with no sign of it here

    def is_same(self, other: State) -> bool:
        return self.values == other.values and [*map(id, self.tensors)] == [*map(id, other.tensors)]


class Reach:
    """The names and the globals that a step's code has been seen to use."""

    def __init__(self) -> None:
        self._seen: set[tuple[types.CodeType, int]] = set()  # equal code may stand in two modules
        self._names: set[str] = set()
        self._globals: dict[int, tuple[dict[str, Any], list[str]]] = {}
        self._is_reflective = False
        self._reads_whole = False  # objects, to compare or format them, so that no attribute of a namespace is named

    def knows(self, frame: types.FrameType) -> bool:
        return (frame.f_code, id(frame.f_globals)) in self._seen

    def add(self, frame: types.FrameType) -> None:
        code = frame.f_code
        texts = [text for text in code.co_consts if type(text) is str]
        self._names = self._names | {*code.co_names, code.co_name, *texts}  # a new set, as threads may be reading
        if code.co_name in ("__eq__", "__contains__"):  # such as argparse.Namespace's
            self._is_reflective |= not _REFLECTION.isdisjoint(code.co_names)
        if author_of(code.co_filename) == "user":
            instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
            matches_classes = any(each.opname == "MATCH_CLASS" for each in instructions)
            self._is_reflective |= matches_classes or not _REFLECTION.isdisjoint(code.co_names)
            self._reads_whole |= _may_read_whole(instructions) or not _WHOLE_READS.isdisjoint(code.co_names)
            self._follow(frame.f_globals, [each.argval for each in instructions if each.opname in _USES_OF_GLOBALS])
            self._follow(sys.modules, _imported(instructions, frame.f_globals.get("__package__")))
        self._seen.add((code, id(frame.f_globals)))

    def _follow(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        _, known = self._globals.get(id(scope), (None, []))
        self._globals = self._globals | {id(scope): (scope, [*dict.fromkeys([*known, *names])])}

    @classmethod
    def opaque_on_line(cls, frame: types.FrameType) -> dict[int, Any]:
        """What the line that is about to run names, and cannot be followed."""
        reach, variables, scope = cls(), set[str](), {**frame.f_globals, **frame.f_locals}
        for each in dis.get_instructions(frame.f_code):
            if each.positions and each.positions.lineno == frame.f_lineno:
                names = {name for name in ts.leaves(each.argval) if type(name) is str}
                reach._names |= names
                if not each.opname.endswith(("_ATTR", "_METHOD")):
                    variables |= names
        named = [scope[name] for name in variables & scope.keys()]
        return reach.state([item for item in named if not isinstance(item, types.FunctionType)]).opaque

    def state(self, roots: Iterable[Any]) -> State:
        pending = [*roots, *filter(None, internals.global_hooks())]
        for scope, names in self._globals.values():
            pending += map(scope.get, names)
        values: list[Any] = []
        tensors, seen, opaque = [], dict[int, int](), {}
        for item in pending:  # which grows
            kind: Any = type(item)
            if kind in _VALUES:
                values += kind, str(item) if kind is float and not item else item  # -0.0 equals 0.0
            elif id(item) in seen:
                values.append(seen[id(item)])
            else:
                seen[id(item)] = len(seen)
                if (parts_of := _opener(kind)) is None:
                    values.append(kind)
                    tensors.append(item)
                    if item.__dict__ and kind in (Tensor, nn.Parameter):
                        pending.append(self._named(item.__dict__))
                    continue
                own, parts = parts_of(self, item)
                if own is NotImplemented:
                    opaque[id(item)] = item
                values += kind, own, len(parts)
                pending += parts
        return State(tuple(values), tensors, opaque)

    # Each of these gives what stands for an item itself, and the objects that it leads to.

    def _of_layer(self, layer: nn.Module) -> Opened:
        attributes = vars(layer)
        parameters, buffers, children, *hooks = internals.tables_of(attributes)
        is_whole = self._is_reflective or isinstance(layer, (nn.ParameterList, nn.ParameterDict))
        names = sorted((attributes.keys() if is_whole else self._names & {*attributes}) - internals.MODULE_TABLES)
        if children and not isinstance(layer, _CONTAINERS):
            children = self._named(children)
        parts = [*map(attributes.get, names), *parameters.values(), *buffers.values(), *children.values()]
        kind: Any = type(layer)
        parts += [*hooks, kind] if any(hooks) else _own_bases(kind)[:1]
        return (*names, *parameters, *buffers, *children), parts

    def _of_function(self, function: types.FunctionType) -> Opened:
        own = function.__code__, id(function.__globals__)
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__):
            return own, []
        defaults = function.__defaults__, function.__kwdefaults__
        return own, [*_cells(function), *defaults, self._named(vars(function)) or None]

    def _of_method(self, method: types.MethodType) -> Opened:
        return None, [method.__func__, method.__self__]

    def _of_module(self, module: types.ModuleType) -> Opened:
        if module.__name__ == "numpy.random":
            return NotImplemented, []
        # A notebook's module has no file, and nor has one that is built in.
        filename = vars(module).get("__file__") or ("" if module.__name__ == "__main__" else "<frozen")
        if (author := author_of(filename)) not in ("user", "python"):
            return module, []
        attributes = self._named(vars(module), may_reflect=author == "user" and "-packages" not in filename)
        attributes.pop("__builtins__", None)
        return module, [attributes]

    def _of_class(self, kind: type) -> Opened:
        names, members = self._names, [member for base in _own_bases(kind) for member in vars(base).items()]
        return kind, [part for name, part in members if name in names or (self._is_reflective and name[:2] != "__")]

    def _of_cache(self, cache: Any) -> Opened:
        """Only the garbage collector is shown its keys and results."""
        held = [part for part in gc.get_referents(cache) if part is not vars(cache) and part is not type(cache)]
        if (info := cache.cache_info()).maxsize:  # a key, a result and a class for each, in an order that hits change
            entries = [held[3 * number : 3 * number + 2] for number in range(info.currsize)]
            held = [*sorted(entries, key=lambda entry: id(entry[0])), cache.__wrapped__]
        return None, [*held, self._named(vars(cache))]

    def _of_object(self, item: Any) -> Opened:
        own, parts = _contents(item)
        is_whole = self._reads_whole and isinstance(item, types.SimpleNamespace)
        attributes = dict(vars(item)) if is_whole else self._named(getattr(item, "__dict__", {}))
        if hasattr(type(item), "__slots__"):
            slots = [
                name for name in self._names if type(getattr(type(item), name, None)) is types.MemberDescriptorType
            ]
            attributes |= {name: getattr(item, name, None) for name in slots}
        if own is NotImplemented or not attributes:
            return own, parts
        return (own, *attributes), [*parts, *attributes.values()]

    def _named(self, attributes: Any, may_reflect: bool = True) -> dict[str, Any]:
        if self._is_reflective and may_reflect:
            return dict(attributes)
        names = self._names
        return {name: part for name, part in attributes.items() if name in names}


_OPENERS: dict[type, Callable[[Reach, Any], Opened] | None] = {
    Tensor: None,
    nn.Module: Reach._of_layer,
    types.FunctionType: Reach._of_function,
    types.MethodType: Reach._of_method,
    types.ModuleType: Reach._of_module,
    type: Reach._of_class,
    _CACHE: Reach._of_cache,
    object: Reach._of_object,
}


@functools.lru_cache(1024)
def _opener(kind: type) -> Callable[[Reach, Any], Opened] | None:
    return next(opener for base, opener in _OPENERS.items() if issubclass(kind, base))


@functools.lru_cache(1024)
def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "torch")]


def _may_read_whole(instructions: list[dis.Instruction]) -> bool:
    """Whether it has `==`, `!=`, `in`, `%` or an f-string with something other than a literal."""
    return any(
        (each.opname in _WHOLE_OPERATIONS or (each.opname, each.argval) in _EQUALITIES or each.argrepr == "%")
        and (each.is_jump_target or before.opname not in ("LOAD_CONST", "LOAD_SMALL_INT"))
        for before, each in itertools.pairwise(instructions)
    )


def _imported(instructions: list[dis.Instruction], package: str | None) -> Iterator[str]:
    """The modules that the code's own import statements lead to."""
    for level, each in zip(instructions, instructions[2:], strict=False):
        if each.opname == "IMPORT_NAME" and (package or not level.argval):
            name = importlib.util.resolve_name("." * level.argval + each.argval, package)
            yield from (name, name.partition(".")[0])


def _cells(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it has not been assigned yet
            yield None


def _contents(item: Any) -> Opened:
    """All but its attributes."""
    kind = type(item)
    own_class = [] if kind.__module__ in ("builtins", "collections") else [kind]
    if isinstance(item, dict | types.MappingProxyType):
        return None, [*item, *item.values(), *own_class]
    if isinstance(item, _SEQUENCES):
        return None, [*item, *own_class]
    match item:
        case types.BuiltinMethodType() if not isinstance(item.__self__, types.ModuleType):
            return item.__name__, [item.__self__]
        case functools.partial():
            return None, [item.func, item.args, item.keywords]
        case staticmethod() | classmethod():
            return None, [item.__func__]
        case property():
            return None, [item.fget]
        case weakref.ref():
            return None, [item()]
        case slice():
            return None, [item.start, item.stop, item.step]
        case np.ndarray() if item.dtype.hasobject:
            return item.shape, item.ravel().tolist()
        case np.ndarray():
            return (item.dtype, item.shape, hashlib.sha256(item.tobytes()).digest()), []
        case enum.Enum() | int() | float() | str():
            return item, own_class
    if isinstance(item, _OPAQUE) or kind.__module__.startswith("numpy.random"):
        return NotImplemented, []
    if hasattr(item, "__dict__") or hasattr(kind, "__slots__"):
        return item if isinstance(item, np.ufunc) else None, own_class
    return item if isinstance(item, Hashable) else NotImplemented, []

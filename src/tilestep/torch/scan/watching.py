"""Watches the Python that a step runs, for what a recording of its operations would miss."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from tilestep.torch import internals
from tilestep.torch.scan.closure import Reach, author_of
from tilestep.torch.scan.nests import flatten

_APPLY = getattr(Function.apply, "__code__", None)  # in PyTorch 2.16 it is a builtin
_PURE_MODULES = {"builtins", "torch", "math", "cmath", "numpy", "itertools", "collections", "sys", "re", "functools"}
_PURE_MODULES |= {"_operator", "_functools", "_collections", "_abc", "_sre", "_thread", "_weakref", "_bisect", "_heapq"}
_EFFECTS = {"print", "input", "open", "breakpoint", "globals", "eval", "exec", "id", "cache_info"}
_READS = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__", "__repr__", "apply_"}
_READS |= {"stride", "is_contiguous", "storage_offset", "dim_order"}  # a later call may be laid out otherwise
_AUTOGRAD = {"register_hook", "retain_grad", "backward", "grad", "manual_seed"}
_CONVERSIONS = {"tolist", "numpy", "__float__", "__int__", "__index__", "__bool__"}
_HISTORY = {"grad_fn", "is_leaf", "_base", "_version"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class Line(NamedTuple):
    filename: str
    number: int


class Obstacle(NamedTuple):
    reason: str
    line: Line | None
    may_pass: bool = False  # a cache that is filled at the first step looks like a side effect


def callers_line() -> Line:
    frame = sys._getframe()
    while frame.f_back and author_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


class Watcher(TorchFunctionMode):
    """Extends the reach with the code that runs, and notes the first obstacle to compiling it."""

    def __init__(self, reach: Reach, roots: Sequence[Any]) -> None:
        super().__init__()
        self.reach, self.roots, self.state = reach, roots, reach.state(roots)
        self.obstacle: Obstacle | None = None
        self.calls_functions = False  # of autograd's
        self.reads_requires_grad = False
        self.line: Line | None = None
        self._callers: list[Line | None] = []
        self._checked: set[Line | None] = {None}
        self._ignored = False

    def refuse(self, reason: str, may_pass: bool = False) -> None:
        self.obstacle = self.obstacle or Obstacle(reason, self.line, may_pass)

    @contextmanager
    def watching(self) -> Iterator[None]:
        tracer, profiler = sys.gettrace(), sys.getprofile()
        sys.settrace(self._on_call)
        sys.setprofile(self._on_builtin)
        try:
            with self:
                yield
        finally:
            sys.settrace(tracer)
            sys.setprofile(None)
            if profiler is not None:  # cProfile's is no function
                sys.setprofile(profiler) if callable(profiler) else profiler.enable()
        self._compare()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._ignored and (reason := _unrecorded_work(func, args, kwargs or {})):
            self.refuse(reason)
        if not self._ignored and getattr(func, "__name__", None) == "__get__" and _is_for_user(sys._getframe(1)):
            attribute = getattr(func.__self__, "__name__", None)
            self.reads_requires_grad |= attribute == "requires_grad"
            if attribute in _HISTORY:
                self.refuse(f"it reads a tensor's .{attribute}")
        return func(*args, **kwargs or {})

    def _compare(self) -> None:
        if not self.obstacle and not self.reach.state(self.roots).is_same(self.state):
            self.refuse("it changes a Python object that outlives the step", may_pass=True)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if self._ignored and code is internals.MODULE_CALL:  # an exporter has wrapped the step's call of a module
            self._ignored, frame.f_trace_lines = False, False
            return self._on_wrapped
        if self._ignored or self.obstacle:
            return None
        author = author_of(code.co_filename)
        self.calls_functions |= code is _APPLY
        if author == "tools" or code.co_name == "__torch_dispatch__":
            self._ignored, frame.f_trace_lines = True, False
            return self._on_ignored
        if author == "machinery" and code.co_name in _READS | _AUTOGRAD and _is_for_user(frame.f_back):
            self.refuse(f"it calls {code.co_name}")
        elif (author == "layers" or _is_for_user(frame)) and not self.reach.knows(frame):
            self._compare()
            self.reach.add(frame)
            self.state = self.reach.state(self.roots)
        if author != "user":
            return None
        self._callers.append(self.line)
        return self._on_line

    def _on_ignored(self, frame: FrameType, event: str, _: Any) -> Any:
        self._ignored = event != "return"
        return self._on_ignored

    def _on_wrapped(self, frame: FrameType, event: str, _: Any) -> Any:
        self._ignored = event == "return"
        return self._on_wrapped

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if self.line not in self._checked:  # once for each line, to tell which it was; all is compared at the end
            self._checked.add(self.line)
            self._compare()
        if event == "return":
            self.line = self._callers.pop() or self.line
        else:
            self.line = Line(frame.f_code.co_filename, frame.f_lineno)
            for key, item in Reach.opaque_on_line(frame).items() if self.state.opaque and not self.obstacle else ():
                if key in self.state.opaque:  # and not made by the step itself
                    self.refuse(f"it uses {getattr(item, '__name__', type(item))}, whose state cannot be followed")
        return self._on_line

    def _on_builtin(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self._ignored:
            return
        owner, name = function.__self__, function.__name__
        if name == "apply" and isinstance(owner, type) and issubclass(owner, Function):
            self.calls_functions = True
        elif name == "register_hook" or (
            isinstance(owner, Tensor) and name in _READS | _AUTOGRAD and _is_for_user(frame)
        ):
            self.refuse(f"it calls {name}")
        elif _is_for_user(frame):
            kind = owner if isinstance(owner, type) else type(owner)
            module = owner.__name__ if isinstance(owner, ModuleType) else _defining_module(kind, name)
            if name in _EFFECTS or module.partition(".")[0] not in _PURE_MODULES:
                self.refuse(f"it calls {name}, which has a side effect or may not give the same each time", True)


def _unrecorded_work(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """What a function of PyTorch's does with tensors without any operation to show for it."""
    name, data = getattr(func, "__name__", None), []
    if name in _CONVERSIONS:
        return "it reads a tensor's value into Python"
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", None)
        if attribute == "grad" or (attribute, name) == ("data", "__set__"):
            return f"it {'reads' if name == '__get__' else 'sets'} a tensor's .{attribute}"
    elif name in _CONSTRUCTORS:
        data = [*args, *kwargs.values()]
    elif name in ("__getitem__", "__setitem__"):
        data = [*args[1]] if isinstance(args[1], tuple) else [args[1]]
    if any(isinstance(each, list | tuple) and flatten(each)[0] for each in data):
        return "it makes a tensor from a list of tensors, which reads their values; torch.stack does not"
    return None


def _defining_module(kind: type, name: str) -> str:
    return next((base.__module__ for base in kind.__mro__ if name in vars(base)), "builtins")


def _is_for_user(frame: FrameType | None) -> bool:
    """Whether this is the user's code, or Python's library at its request."""
    while frame and author_of(frame.f_code.co_filename) == "python":
        frame = frame.f_back
    return frame is not None and author_of(frame.f_code.co_filename) == "user"

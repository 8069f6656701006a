"""Runs a whole model as one native call. Only a plan that is in neither cache needs the importer."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from onnxruntime import RunOptions

from tilestep.ir.symbols import Symbol, recorded
from tilestep.ir.types import DTYPES
from tilestep.onnx.errors import InvalidInput
from tilestep.onnx.feeds import Feed, conformed
from tilestep.onnx.summary import Interface
from tilestep.runtime.arrays import Array
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout, Program
from tilestep.runtime.threads import get_num_threads

if TYPE_CHECKING:
    from tilestep.onnx.model import Model

# Plans are made for this many values of the inputs that steer the model. More suggest a counter: those are not fixed.
_MOST_SPECIALISATIONS = 4
_LARGEST_STEERING_BYTES = 64
# One plan serves a range of sizes, unless an operator ties it to one. Compiling must not then go on for ever.
MOST_TIED_PROGRAMS, _LONG = 16, 64
MOST_BUILDS = 128  # of any sort, those that fail included: several short sizes may be tied, or a remainder of one

Steering = tuple[tuple[str, bytes], ...]


class Settings(NamedTuple):
    precision: str | None
    threads: int  # at most; 0 sets no limit
    insists: bool  # on running the model even where that is slower


class Runner(Protocol):
    """Both methods give None for a call that is left to ONNX Runtime."""

    has_run: bool
    why_left: str  # for the latest such call

    def run(self, feed: Feed, run_options: RunOptions | None) -> list[Any] | None: ...
    def explain(self, feed: Feed) -> list[str] | None: ...


class _Left(Exception):
    """Says why a call is left. It holds for its shapes, and for calls of its kind from `size` input elements up."""

    def __init__(self, reason: str, size: float) -> None:
        super().__init__(reason)
        self.size = size


class CompiledModel:
    def __init__(self, load_model: Callable[[], Model], key: str, interface: Interface, settings: Settings) -> None:
        self._interface, self.has_run, self.why_left = interface, False, ""
        self._planner = Planner(_Builder(load_model, settings), key=f"{key} {settings}")
        self._recent, self._planning, self._insists = self._planner.recent, threading.Lock(), settings.insists
        self._specialised: set[Steering] = set()
        self._left: dict[Hashable, _Left] = {}
        self._left_shapes: dict[Hashable, str] = {}
        names = list(interface.inputs)
        self._in_order = itemgetter(*names) if len(names) > 1 else lambda feed: [feed[name] for name in names]
        self._input_count, self._output_count, self._steering = len(names), len(interface.outputs), interface.steering

    def run(self, feed: Feed, run_options: RunOptions | None) -> list[Any] | None:
        # The native entry checks the arrays, and `_run_checked` sees only what it turns down.
        kind = b""
        try:
            for name in self._steering:
                kind += feed[name].tobytes()
            results = self._recent[kind](*self._in_order(feed)) if len(feed) == self._input_count else None
        except (KeyError, AttributeError):
            results = None
        if type(results) is tuple and len(results) == self._output_count:
            return list(results)
        return self._run_checked(feed) if results is None else self._finished(results)

    def _run_checked(self, feed: Feed) -> list[Any] | None:
        planned = self._planned(feed)
        return None if planned is None else self._finished(planned[0].entry(*planned[1]))

    def _finished(self, results: Any) -> list[Any]:
        if isinstance(results, ValueError | IndexError):
            raise InvalidInput(" ".join([str(results), *getattr(results, "__notes__", ())])) from None
        if isinstance(results, Exception):
            raise results
        if len(results) == self._output_count:
            return list(results)
        *arrays, lengths = results
        return [array if length < 0 else array[:length].copy() for array, length in zip(arrays, lengths, strict=True)]

    def explain(self, feed: Feed) -> list[str] | None:
        if (planned := self._planned(feed)) is None:
            return None
        plan, arrays = planned
        self._finished(plan.entry(*arrays))
        timings = plan.profile(*arrays) if plan.table is not None else []
        kernels = [f"{each.seconds * 1e6:9,.2f} us  {each.kernel} {each.label or ''}".rstrip() for each in timings]
        outputs = ", ".join(self._interface.outputs)
        return [f"tilestep runs {outputs} as one call", *(f"  {line}" for line in (*str(plan).split("\n"), *kernels))]

    def _planned(self, feed: Feed) -> tuple[Plan, list[Array]] | None:
        steering = self._steering_of(feed)
        left = self._left.get((*feed, steering))
        if left and sum(getattr(value, "size", 0) for value in feed.values()) >= left.size:
            self.why_left = str(left)
            return None
        arrays = conformed(feed, self._interface.inputs, self._interface.overridable)
        if odd := [name for name, x in arrays.items() if type(x) is not np.ndarray or x.dtype not in DTYPES]:
            self.why_left = f"{odd[0]!r} is not a tensor of numbers that tilestep has"
            return None
        is_usual = len(arrays) == self._input_count and len(steering) == len(self._steering)
        kind = b"".join(value for _, value in steering) if is_usual else None
        layouts = {name: Layout.of(array) for name, array in arrays.items()}
        if reason := self._left_shapes.get(shapes := (*layouts.items(), steering)):
            self.why_left = reason
            return None
        try:
            plan = self._plan(layouts, steering, kind)
        except _Left as error:
            self.why_left = str(error)
            if error.size < math.inf:
                self._left[*feed, steering] = _Left(str(error), error.size)  # the traceback would hold the graph
            elif len(self._left_shapes) < MOST_BUILDS:
                self._left_shapes[shapes] = str(error)
            return None
        self.has_run = True
        return plan, list(arrays.values())

    def _plan(self, layouts: Mapping[str, Layout], steering: Steering, kind: bytes | None) -> Plan:
        try:
            with self._planning:  # or each thread of a server would compile the same program
                return self._planner.plan(layouts, steering, kind=kind)
        except Exception as error:
            if self._insists or isinstance(error, _Left):
                raise
            # For a wrong call ONNX Runtime raises its own error, unless it allows more than ONNX does.
            if isinstance(error, InvalidInput):
                raise _Left(str(error), math.inf) from None
            raise _Left(f"it could not be compiled: {error!r}", 0) from None

    def _steering_of(self, feed: Feed) -> Steering:
        steering = tuple([(name, feed[name].tobytes()) for name in self._steering if _can_steer(feed.get(name))])
        if len(self._specialised) < _MOST_SPECIALISATIONS:
            self._specialised.add(steering)
        return steering if steering in self._specialised else ()


def _can_steer(value: Any) -> bool:
    is_integers = isinstance(value, np.ndarray) and value.dtype.kind in "iub" and value.dtype.isnative
    return is_integers and value.nbytes <= _LARGEST_STEERING_BYTES


class _Builder:
    def __init__(self, load_model: Callable[[], Model], settings: Settings) -> None:
        self._load_model, self._settings = cache(load_model), settings
        self._tied_programs = self._builds = 0

    def __call__(self, inputs: Mapping[str, Layout], steering: Steering) -> Program:
        from tilestep.graph import Unsupported

        if self._tied_programs >= MOST_TIED_PROGRAMS and not self._settings.insists:
            raise _Left(f"it needs a program for each length, and already has {MOST_TIED_PROGRAMS}", math.inf)
        if self._builds >= MOST_BUILDS and not self._settings.insists:
            raise _Left(f"it has already been compiled for {MOST_BUILDS} other shapes", math.inf)
        self._builds += 1
        try:
            program = self._program(inputs, steering)
        except Unsupported as error:
            self._load_model.cache_clear()
            raise _Left(str(error), 0) from None
        self._tied_programs += _is_tied(inputs)
        return program

    def _program(self, inputs: Mapping[str, Layout], steering: Steering) -> Program:
        from tilestep.onnx.choice import why_slower
        from tilestep.onnx.importer import trace_model

        precision, most_threads, insists = self._settings
        model, threads = self._load_model(), min(most_threads or get_num_threads(), get_num_threads())
        values = {name: np.frombuffer(data, inputs[name].dtype).reshape(inputs[name].shape) for name, data in steering}
        graph = trace_model(model, inputs, values, precision, with_lengths=True)
        if not insists and (reason := why_slower(model, graph.work)):
            self._load_model.cache_clear()
            raise _Left(reason, sum(math.prod(map(recorded, layout.shape)) for layout in inputs.values()))
        return graph.add_to(Program.taking(inputs, threads=threads))


def _is_tied(inputs: Mapping[str, Layout]) -> bool:
    """Whether the program that was just built holds for only one value of a long size that is a symbol."""
    sizes: list[Any] = [size for layout in inputs.values() for size in layout.shape if type(size) is Symbol]
    if not sizes:
        return False
    values, steps = sizes[0].record.replay
    varying = {size.slot for size in sizes} | {step.result for step in steps}
    held = [step.b for step in steps if step.operation == "eq" and values[step.result] and step.b not in varying]
    return any(values[slot] >= _LONG for slot in held)

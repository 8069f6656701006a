"""`@ts.kernel`: a function that can be launched on arrays."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np

from tilestep.backends.cpu.target import Target, host
from tilestep.ir.nodes import Block, Function, Options
from tilestep.ir.printer import show
from tilestep.ir.types import TileType
from tilestep.language.definition import Definition, constants_key, is_scalar
from tilestep.language.nests import leaves, rebuilt, structure
from tilestep.runtime import compiled
from tilestep.runtime.arrays import Array, OnGpu, as_array, as_target
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Launch, Layout, Program, as_grid

_MOST_GRIDS = 256
_LONGEST_ESTIMATE = 1000.0
_SECONDS_PER_BLOCK, _SECONDS_PER_ELEMENT = 1e-8, 2e-11
_WEIGHTS = {
    **dict.fromkeys(("exp", "log", "tanh", "sigmoid", "divide", "sqrt", "cumsum"), 8),
    **dict.fromkeys(("erf", "log1p", "expm1", "arctan2"), 12),
    **dict.fromkeys(("sin", "cos"), 30),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "floor_divide", "remainder", "power"), 50),
}


class Kernel:
    """`kernel[grid](*arrays_and_numbers, **constants)` runs the function once for each worker of the grid."""

    def __init__(self, body: Callable[..., None], options: Options) -> None:
        functools.update_wrapper(self, body)
        self.definition = Definition(body, options)
        self._planner = Planner(self._build, varying=(lambda *_: {}) if options.static else None)
        self._launchers: dict[Any, Callable[..., None]] = {}

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        try:
            return self._launchers[grid]
        except (KeyError, TypeError):
            launcher = self._launcher(as_grid(grid))
        if len(self._launchers) >= _MOST_GRIDS:
            self._launchers = {}
        if type(grid) in (int, tuple):
            self._launchers[grid] = launcher
        return launcher

    def __call__(self, /, *args: Any, **constants: Any) -> None:
        """Runs one worker."""
        self[1](*args, **constants)

    def program(self, grid: Any, /, *args: Any, **constants: Any) -> Program:
        """One launch as a program, whose inputs are laid out like the arrays among `args`."""
        flat = self._arrays(args)
        return self._build(_layouts(flat), _Call.of(as_grid(grid), args, flat, constants), aliased=False)

    def ir(self, /, *args: Any, **constants: Any) -> str:
        return show(self._function(args, constants))

    def assembly(self, /, *args: Any, cpu: str | None = None, **constants: Any) -> str:
        """For this machine, or for a named `cpu` such as "avx2", "avx512" or "neon"."""
        return compiled.assembly(self._function(args, constants), Target.named(cpu) if cpu else host())

    def _function(self, args: tuple[Any, ...], constants: dict[str, Any]) -> Function:
        return self.program(1, *args, **constants).launches[0].function

    def _arrays(self, args: tuple[Any, ...]) -> list[Any]:
        """The leaves of `args`, with each array ready to be read."""
        flat = leaves(args)
        try:
            return [leaf if is_scalar(leaf) else as_array(leaf, "") for leaf in flat]
        except (TypeError, ValueError):
            names = self.definition.labels(args)  # slow to work out, so only for the message
            return [leaf if is_scalar(leaf) else as_array(leaf, name) for leaf, name in zip(flat, names, strict=True)]

    def _build(self, inputs: Mapping[str, Layout], call: _Call, aliased: bool) -> Program:
        program, layouts = Program(aliased), iter(inputs.values())

        def declared(name: str) -> Any:
            dtype, shape, strides = next(layouts)
            return program.input(name, shape, dtype, strides)

        named = zip(leaves(call.args), self.definition.labels(call.args), strict=True)
        flat = (declared(name) if leaf is ... else leaf for leaf, name in named)
        program.launch(self, call.grid, *rebuilt(call.args, flat), constants=call.constants)
        program.launches = [launch._replace(seconds=_seconds(launch)) for launch in program.launches]
        return program

    def _launcher(self, grid: tuple[int, ...]) -> Callable[..., None]:
        """Remembers its last launch: the next is likely to have the very same numbers and constants."""
        recent = _Recent()

        def launch(*args: Any, **constants: Any) -> None:
            nonlocal recent
            entry, count, numbers, arrays, known = recent
            if len(args) == count and len(constants) == len(known):
                for name, value in known:
                    if constants.get(name, recent) is not value:
                        break
                else:
                    for position, number in numbers:
                        if args[position] is not number:
                            break
                    else:
                        # The entry point checks the arrays itself.
                        result = entry(*map(args.__getitem__, arrays)) if numbers else entry(*args)
                        if result is not None:
                            if result:
                                raise result
                            return
            try:
                recent = _Recent.of(self._launch(grid, args, constants), args, constants)
                return
            except OnGpu:
                from tilestep.runtime.cuda.launch import launch_kernel
            launch_kernel(self, grid, args, constants)

        return launch

    def _launch(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        """Gives the entry point for launches like this one."""
        flat = self._arrays(args)
        arrays = [leaf for leaf in flat if type(leaf) is np.ndarray]
        given = [leaf for leaf in leaves(args) if not is_scalar(leaf)]
        call = _Call.of(grid, args, flat, constants)
        for aliased in (False, True):
            plan = self._planner.plan(_layouts(flat), call, aliased, kind=call)
            copied = _copied_targets(plan, given, arrays)
            if (result := plan.entry(*arrays)) is not None:
                break
        plan.finish(result)
        for target, copy in copied:
            target[...] = copy
        return self._planner.recent[call]


@dataclass(frozen=True)
class _Call:
    """All of a launch but its arrays, which stand in `args` as `...`."""

    grid: tuple[int, ...]
    args: tuple[Any, ...] = field(compare=False)
    constants: dict[str, Any] = field(compare=False)
    key: tuple[object, ...]

    @staticmethod
    def of(grid: tuple[int, ...], args: tuple[Any, ...], flat: list[Any], constants: dict[str, Any]) -> _Call:
        numbers = [... if type(leaf) is np.ndarray else leaf for leaf in flat]
        exact = [number if number is ... else (type(number), _exact(number)) for number in numbers]
        return _Call(grid, rebuilt(args, iter(numbers)), constants, (structure(args), constants_key(constants), *exact))


class _Recent(NamedTuple):
    entry: Any = None
    arguments: int = -1
    numbers: Sequence[tuple[int, Any]] = ()  # each argument that is not an array, with its position
    arrays: Sequence[int] = ()
    constants: Sequence[tuple[str, Any]] = ()

    @staticmethod
    def of(entry: Callable[..., Any], args: tuple[Any, ...], constants: dict[str, Any]) -> _Recent:
        arrays = [i for i, arg in enumerate(args) if type(arg) is np.ndarray]
        numbers = [(i, arg) for i, arg in enumerate(args) if arg is None or is_scalar(arg)]
        if len(arrays) + len(numbers) < len(args):
            return _Recent()
        return _Recent(entry, len(args), numbers, arrays, list(constants.items()))


def _layouts(flat: list[Any]) -> dict[str, Layout]:
    return {str(i): Layout.of(leaf) for i, leaf in enumerate(flat) if type(leaf) is np.ndarray}


def _exact(number: Any) -> Hashable:
    return number if isinstance(number, int) else np.asarray(number).tobytes()


_works: weakref.WeakKeyDictionary[Function, float | None] = weakref.WeakKeyDictionary()


def _seconds(launch: Launch) -> float | None:
    """A rough time on one thread, so that a small launch does not wait for others. A run-time loop hides it."""
    if launch.function not in _works:
        _works[launch.function] = _work(launch.function.body)
    work = _works[launch.function]
    return None if work is None else min(work * math.prod(launch.grid), _LONGEST_ESTIMATE)


def _work(block: Block) -> float | None:
    seconds = _SECONDS_PER_BLOCK
    for op in block.ops:
        inner = [_work(each) for each in op.blocks]
        bounds = [bound.constant for bound in op.operands[:2]] if op.name == "for" else []
        if None in inner or None in bounds:
            return None
        seconds += sum(filter(None, inner)) * (
            abs(int(bounds[1]) - int(bounds[0])) / abs(op.attrs["step"]) if bounds else 1
        )
        if not op.blocks:
            size = max(
                [math.prod(v.shape) for v in (*op.operands, *op.results) if isinstance(v.type, TileType)], default=1
            )
            if op.name in ("dot", "batched_dot"):
                size = math.prod(op.result.shape) * op.operands[0].shape[-1]
            seconds += size * _SECONDS_PER_ELEMENT * _WEIGHTS.get(op.name, 1)
    return seconds


def _copied_targets(plan: Plan, given: list[Any], arrays: list[Array]) -> list[tuple[Array, Array]]:
    """Checks what the kernel writes to. An array that had to be copied to be addressed is copied back afterwards."""
    copied = []
    for buffer, original, array in zip(plan.buffers, given, arrays, strict=True):
        if buffer.allocation.written and (original is not array or not array.flags.writeable):
            target = as_target(original, buffer.allocation.name)
            if not np.may_share_memory(target, array):
                copied.append((target, array))
    return copied


@overload
def kernel(body: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, checked: bool = True, flush_subnormals: bool = False, elastic: bool = False, static: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    body: Callable[..., None] | None = None,
    /,
    *,
    checked: bool = True,
    flush_subnormals: bool = False,
    elastic: bool = False,
    static: bool = False,
) -> Any:
    """Marks a function as a kernel.

    Arguments given by position are arrays and run-time numbers; those given by keyword are compile-time constants.
    `checked=False` drops the bounds checks from native code. `flush_subnormals` treats subnormal floats as zero.
    `elastic` promises that the kernel gives the same result with one worker along the grid's first axis, even after a
    run that was abandoned half way; a busy machine can then do without its barriers. `static` compiles for the
    sizes and strides of its arrays, but for those that a planner has made symbols.
    """
    checked = checked or os.environ.get("TILESTEP_CHECKED") == "1"
    options = Options(checked, flush_subnormals, elastic, static=static)
    return Kernel(body, options) if body else lambda function: Kernel(function, options)

"""`@ts.kernel`: a function that can be launched on arrays."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from tilestep.backends.cpu.target import Target, host
from tilestep.ir.nodes import Block, Function, Options
from tilestep.ir.printer import show
from tilestep.ir.types import TileType
from tilestep.language.definition import Definition, constants_key, is_scalar, leaves, rebuilt, structure
from tilestep.runtime import compiled, memo
from tilestep.runtime.arrays import Array, OnGpu, as_array, as_target, layout
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Launch, Program, as_grid

_MOST_GRIDS = 256
_LONGEST_ESTIMATE = 1000.0
_SECONDS_PER_BLOCK, _SECONDS_PER_ELEMENT = 1e-8, 2e-11
_WEIGHTS = dict.fromkeys(("exp", "log", "tanh", "sigmoid", "divide", "sqrt", "cumsum"), 8) | dict.fromkeys(
    ("gather", "scatter", "scatter_add", "floor_divide", "remainder"), 50
)


class Kernel:
    """`kernel[grid](*arrays_and_numbers, **constants)` runs the function once for each worker of the grid."""

    def __init__(self, body: Callable[..., None], options: Options) -> None:
        functools.update_wrapper(self, body)
        self.definition = Definition(body, options)
        self._plans: PlanCache[Plan] = PlanCache()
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
        return self._program(grid, args, self._arrays(args), constants, aliased=False)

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

    def _program(
        self, grid: Any, args: tuple[Any, ...], flat: list[Any], constants: dict[str, Any], aliased: bool
    ) -> Program:
        program = Program(aliased)
        named = zip(flat, self.definition.labels(args), strict=True)
        buffers = [leaf if is_scalar(leaf) else program.input_like(name, leaf) for leaf, name in named]
        program.launch(self, grid, *rebuilt(args, iter(buffers)), constants=constants)
        program.launches = [launch._replace(seconds=_seconds(launch)) for launch in program.launches]
        return program

    def _launcher(self, grid: tuple[int, ...]) -> Callable[..., None]:
        """Remembers its last launch: the next is likely to have the very same numbers and constants."""
        recent = _Recent()

        def launch(*args: Any, **constants: Any) -> None:
            nonlocal recent
            epoch, entry, count, numbers, arrays, known, plan = recent
            if epoch == memo.epoch and len(args) == count and len(constants) == len(known):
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
                                plan.finish(result)
                            return
            epoch = memo.epoch
            try:
                recent = _Recent.of(self._launch(grid, args, constants), epoch, args, constants)
                return
            except OnGpu:
                from tilestep.runtime.cuda import launch_kernel
            launch_kernel(self, grid, args, constants)

        return launch

    def _launch(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Plan:
        flat = self._arrays(args)
        arrays = [leaf for leaf in flat if type(leaf) is np.ndarray]
        given = [leaf for leaf in leaves(args) if not is_scalar(leaf)]
        layouts = [layout(leaf) if type(leaf) is np.ndarray else (type(leaf), _exact(leaf)) for leaf in flat]
        key = (grid, structure(args), constants_key(constants), *layouts)
        for aliased in (False, True):
            plan = self._plans.get((aliased, key), lambda: Plan(self._program(grid, args, flat, constants, aliased)))  # noqa: B023
            copied = _copied_targets(plan, given, arrays)
            if (result := plan.entry(*arrays)) is not None:
                break
        plan.finish(result)
        for target, copy in copied:
            target[...] = copy
        return plan


class _Recent(NamedTuple):
    epoch: int = -1
    entry: Any = None
    arguments: int = 0
    numbers: Sequence[tuple[int, Any]] = ()  # each argument that is not an array, with its position
    arrays: Sequence[int] = ()
    constants: Sequence[tuple[str, Any]] = ()
    plan: Any = None

    @staticmethod
    def of(plan: Plan, epoch: int, args: tuple[Any, ...], constants: dict[str, Any]) -> _Recent:
        arrays = [i for i, arg in enumerate(args) if type(arg) is np.ndarray]
        numbers = [(i, arg) for i, arg in enumerate(args) if arg is None or is_scalar(arg)]
        if len(arrays) + len(numbers) < len(args):
            return _Recent()
        return _Recent(epoch, plan.entry, len(args), numbers, arrays, list(constants.items()), plan)


def _exact(number: Any) -> Hashable:
    return number if isinstance(number, int) else np.asarray(number).tobytes()


def _seconds(launch: Launch) -> float | None:
    """A rough time on one thread, so that a small launch does not wait for others. A run-time loop hides it."""
    work = _work(launch.function.body)
    return None if work is None else min(work * math.prod(launch.grid), _LONGEST_ESTIMATE)


@functools.lru_cache(256)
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
            if op.name == "dot":
                size = math.prod(op.result.shape) * op.operands[0].shape[1]
            seconds += size * _SECONDS_PER_ELEMENT * _WEIGHTS.get(op.name, 1)
    return seconds


def _copied_targets(plan: Plan, given: list[Any], arrays: list[Array]) -> list[tuple[Array, Array]]:
    """Checks what the kernel writes to. An array that had to be copied to be addressed is copied back afterwards."""
    copied = []
    for buffer, original, array in zip(plan.program.inputs, given, arrays, strict=True):
        if buffer.allocation.written and (original is not array or not array.flags.writeable):
            target = as_target(original, buffer.allocation.name)
            if not np.may_share_memory(target, array):
                copied.append((target, array))
    return copied


@overload
def kernel(body: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, checked: bool = True, flush_subnormals: bool = False, elastic: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    body: Callable[..., None] | None = None,
    /,
    *,
    checked: bool = True,
    flush_subnormals: bool = False,
    elastic: bool = False,
) -> Any:
    """Marks a function as a kernel.

    Arguments given by position are arrays and run-time numbers; those given by keyword are compile-time constants.
    `checked=False` drops the bounds checks from native code. `flush_subnormals` treats subnormal floats as zero.
    `elastic` promises that the kernel gives the same result with one worker along the grid's first axis, even after a
    run that was abandoned half way; a busy machine can then do without its barriers.
    """
    options = Options(checked or os.environ.get("TILESTEP_CHECKED") == "1", flush_subnormals, elastic)
    return Kernel(body, options) if body else lambda function: Kernel(function, options)

"""`@ts.kernel`: a function that can be launched on arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tilestep.backends.cpu.target import Target, host
from tilestep.ir.nodes import Function, Options
from tilestep.ir.printer import show
from tilestep.language.definition import Definition, constants_key, is_scalar, leaves, rebuilt, structure
from tilestep.runtime import compiled
from tilestep.runtime.arrays import Array, as_array, as_target, layout
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Program, as_grid


class Kernel:
    """`kernel[grid](*arrays_and_numbers, **constants)` runs the function once for each worker of the grid."""

    def __init__(self, body: Callable[..., None], options: Options) -> None:
        functools.update_wrapper(self, body)
        self.definition = Definition(body, options)
        self._plans: PlanCache[Plan] = PlanCache()

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, as_grid(grid))

    def __call__(self, *args: Any, **constants: Any) -> None:
        """Runs one worker."""
        self._launch((1, 1, 1), *args, **constants)

    def program(self, grid: Any, /, *args: Any, **constants: Any) -> Program:
        """One launch as a program, whose inputs are laid out like the arrays among `args`."""
        return self._program(grid, args, self._arrays(args), constants, aliased=False)

    def ir(self, *args: Any, **constants: Any) -> str:
        return show(self._function(args, constants))

    def assembly(self, *args: Any, cpu: str | None = None, **constants: Any) -> str:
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
        return program

    def _launch(self, grid: tuple[int, ...], /, *args: Any, **constants: Any) -> None:
        flat = self._arrays(args)
        arrays = [leaf for leaf in flat if type(leaf) is np.ndarray]
        layouts = [layout(leaf) if type(leaf) is np.ndarray else (type(leaf), repr(leaf)) for leaf in flat]
        key = (grid, structure(args), constants_key(constants), *layouts)
        for aliased in (False, True):
            plan = self._plans.get((aliased, key), lambda: Plan(self._program(grid, args, flat, constants, aliased)))  # noqa: B023
            given = [leaf for leaf in leaves(args) if not is_scalar(leaf)]
            copied = _copied_targets(plan, given, arrays)
            if (result := plan.entry(*arrays)) is not None:
                plan.finish(result)
                for target, copy in copied:
                    target[...] = copy
                return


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
    options = Options(checked, flush_subnormals, elastic)
    return Kernel(body, options) if body else lambda function: Kernel(function, options)

"""`@ts.cell`: a short function becomes an operator, which runs one layer on the caller's current weights."""

from __future__ import annotations

import operator
import pkgutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilestep.laziness import cached_property
from tilestep.ops.recurrent import (
    NOT_DIFFERENTIABLE,
    TORCH_NAMES,
    CellDefinition,
    Declared,
    gathered,
    initial_states,
    refuse_unknown,
)
from tilestep.ops.recurrent.results import Named, Result
from tilestep.recurrent.recurrence import Recurrence
from tilestep.runtime.arrays import Array, OnGpu, as_target
from tilestep.runtime.plan import Plan, run_into
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout, Program
from tilestep.runtime.recycling import recycled


def _build(inputs: Mapping[str, Layout], recurrence: Recurrence, phase: str, wanted: Sequence[str]) -> Program:
    return recurrence.add_phase(Program.taking(inputs), phase, wanted)


class Cell(CellDefinition):
    """Calling a cell runs it over a batch of sequences: one layer, one direction."""

    @cached_property
    def planner(self) -> Planner:
        return Planner(_build, varying=lambda inputs, recurrence, *_: recurrence.varying_axes(inputs))

    @cached_property
    def array_names(self) -> tuple[str, ...]:
        """Of a call's arguments, in the order that its plan takes them."""
        states, own = [f"{name}0" for name in self.states], [*self.params, *self.step_inputs, *self.sequence_inputs]
        return "x", *TORCH_NAMES, *states, *NOT_DIFFERENTIABLE, *own

    def request(
        self,
        x: Any,
        w_ih: Any = None,
        w_hh: Any = None,
        b_ih: Any = None,
        b_hh: Any = None,
        *,
        state: Any = None,
        lengths: Any = None,
        batch_sizes: Any = None,
        mask: Any = None,
        reset: Any = None,
        keep: Any = None,
        reverse: bool = False,
        save: Sequence[str] = (),
        out: Any = None,
        **extras: Any,
    ) -> Call:
        """`extras` are the cell's parameters and inputs, by name."""
        names = [*self.params, *self.step_inputs, *self.sequence_inputs]
        refuse_unknown(self, extras, names)
        states = initial_states(self, state).values() or [None] * len(self.states)
        given = x, w_ih, w_hh, b_ih, b_hh, *states, lengths, batch_sizes, mask, reset, keep, *map(extras.get, names)
        return Call(self, given, reverse, (save,) if isinstance(save, str) else tuple(save), out)

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Takes what `request` does."""
        return self.request(*args, **kwargs).run()

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self.request(*args, **kwargs).plan()

    def vjp(self, *args: Any, recompute: bool = False, **kwargs: Any) -> tuple[Result, Pullback]:
        """The result, and a function from its gradients to those of the arguments."""
        return self.request(*args, **kwargs).vjp(recompute)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is."""
        if self.options:
            return operator.methodcaller("with_options", **self.options), (self.root,)
        if "<locals>" in self.body.__qualname__:
            raise TypeError(f"{self.name} cannot be pickled: define it at the top level of a module")
        path = f"{self.body.__module__}:{self.body.__qualname__}".replace(f"{__package__}.cells:", "tilestep:cells.")
        if pkgutil.resolve_name(path) is not self:
            raise TypeError(f"{self.name} cannot be pickled: {path} is another object; use ts.cell as a decorator")
        return pkgutil.resolve_name, (path,)

    def __deepcopy__(self, memo: Any) -> Cell:
        return self


def cell(
    gates: int,
    *,
    hidden_gates: int | None = None,
    projected: bool = False,
    params: Mapping[str, Declared] | None = None,
    step_inputs: Mapping[str, Declared] | None = None,
    sequence_inputs: Mapping[str, Declared] | None = None,
    shapes: Mapping[str, Declared] | None = None,
    dtypes: Mapping[str, Any] | None = None,
) -> Callable[[Callable[..., Any]], Cell]:
    """Marks `def body(x, u, h, c, ..., **extras)` as a cell.

    `x` is a tuple of `gates` tiles, the input product with its bias, and `u` the same for the product with the first
    state, which has only the first `hidden_gates` gates. Each tile is (rows, H). With `gates=0`, `x` is the input's own
    tile. The body returns the new states, and then perhaps a dict of other values that callers may save. The first
    state is the output; if `projected`, it has a width "P" of its own.

    `params` gives the shapes of further weights, and `step_inputs` and `sequence_inputs` those of further inputs; the
    body takes them all by keyword. `shapes` gives others than "H" to states and to "x"; with one for "y", the output is
    that entry of the dict. A shape is made of ints and names, whose sizes the arrays give. `dtypes` names the inputs
    that are integers or bools.
    """
    return lambda body: Cell(body, gates, hidden_gates, projected, params, step_inputs, sequence_inputs, shapes, dtypes)


def _on_gpu() -> Any:
    from tilestep.recurrent import gpu_calls  # it needs PyTorch

    return gpu_calls


class Call:
    """A call's arguments, gathered but not yet acted on."""

    recompute = False

    def __init__(self, cell: Cell, values: Sequence[Any], reverse: bool, save: tuple[str, ...], out: Any) -> None:
        """`values` has an array or None for each of `cell.array_names`."""
        self.cell, self.values, self.reverse, self.save, self.out = cell, values, bool(reverse), save, out

    @property
    def given(self) -> dict[str, Any]:
        return {name: v for name, v in zip(self.cell.array_names, self.values, strict=True) if v is not None}

    def recurrence(self) -> Recurrence:
        return Recurrence(self.cell, reverse=self.reverse, save=self.save, recompute=self.recompute)

    def plan(self) -> Plan:
        try:
            return self._plan(gathered(self.given), "inference")
        except OnGpu:
            return _on_gpu().gpu_plan(self.recurrence(), self.given, "inference")[0]

    def _plan(self, arrays: dict[str, Array], phase: str, wanted: tuple[str, ...] = (), kind: Hashable = None) -> Plan:
        layouts = {name: Layout.of(array) for name, array in arrays.items()}
        return self.cell.planner.plan(layouts, self.recurrence().with_values(arrays), phase, wanted, kind=kind)

    def outputs(
        self, given: dict[str, Any], phase: str, wanted: tuple[str, ...] = (), out: Any = None, kind: Hashable = None
    ) -> Sequence[Any]:
        """A `kind` makes the plan one of the planner's recent ones."""
        try:
            arrays = gathered(given)
        except OnGpu:
            return _on_gpu().run(self.recurrence(), given, phase, wanted, out)
        if phase != "forward":
            return run_into(self._plan(arrays, phase, wanted, kind), list(arrays.values()), out)
        plan, targets = self._plan(arrays, phase), [*out] if isinstance(out, tuple | list) else [out]
        *results, tape = plan.outputs()
        self._refuse_overwriting(arrays, targets, len(results))
        if out is not None and not tape.size:  # the backward pass will start from the initial states again
            initial = {f"{name}0" for name in self.cell.states} & arrays.keys()
            named = zip(self.cell.array_names, self.values, strict=True)
            self.values = [arrays[name].copy() if name in initial else value for name, value in named]
        if (memory := recycled(tape.size * tape.dtype.itemsize)) is not None:
            targets += [*[None] * (len(results) - len(targets)), memory.view(tape.dtype)]
        return run_into(plan, list(arrays.values()), targets)

    def run(self) -> Result:
        # A stream repeats its shapes, and the recent plans check them in far less time than Python can.
        cell, values = self.cell, self.values
        kind = self.reverse, self.save, *map(type, values)
        outputs = cell.planner.recent[kind](*[v for v in values if v is not None]) if self.out is None else None
        if type(outputs) is not tuple:
            outputs = self.outputs(self.given, "inference", (), self.out, kind)
        return Result.split(outputs, cell.states, self.save)

    def vjp(self, recompute: bool) -> tuple[Result, Pullback]:
        self.recompute = bool(recompute)
        *outputs, tape = self.outputs(self.given, "forward", (), self.out)
        return Result.split(outputs, self.cell.states, self.save), Pullback(self, tape)

    def _refuse_overwriting(self, arrays: dict[str, Array], out: Sequence[Any], results: int) -> None:
        """The backward pass reads the arguments again, all but the initial states."""
        if len(out) > results:
            raise ValueError(f"out has {len(out)} arrays; expected at most {results}")
        targets = [as_target(target, "out") for target in out if target is not None]
        for name in arrays.keys() - {f"{state}0" for state in self.cell.states}:
            if any(np.shares_memory(arrays[name], target) for target in targets):
                raise ValueError(f"out shares memory with {name}, which the backward pass reads again")


class Pullback:
    """The backward pass of one call. It reads the call's arguments again, so they must not have changed."""

    def __init__(self, call: Call, tape: Array) -> None:
        self._call, self._tape = call, tape

    def __call__(self, *seeds: Any, gates: Mapping[str, Any] | None = None, wrt: Sequence[str] | None = None) -> Named:
        """From the gradients of y and of each final state (None for zeros), and of any saved `gates` by name, to the
        gradients of the arguments named in `wrt`: by default, all that have one."""
        call, states, results = self._call, self._call.cell.states, self._call.recurrence().results
        if len(seeds) > 1 + len(states):
            raise TypeError(f"{len(seeds)} gradients were given; expected those of y, {', '.join(states)}")
        named = dict(zip(results, seeds, strict=False)) | {f"gates.{k}": v for k, v in (gates or {}).items()}
        if unknown := [name for name in named if name not in results]:
            raise ValueError(f"{unknown[0]} has a gradient, but it was not saved")
        possible = [name for name in call.given if name not in (*NOT_DIFFERENTIABLE, *call.cell.dtypes)]
        wanted = tuple(dict.fromkeys(possible if wrt is None else [wrt] if isinstance(wrt, str) else wrt))
        if unknown := [name for name in wanted if name not in possible]:
            raise ValueError(f"wrt names {unknown[0]!r}; expected some of {', '.join(possible)}")
        given = call.given | {"tape": self._tape} | {f"d{k}": seed for k, seed in named.items() if seed is not None}
        return Named.of(call.outputs(given, "backward", wanted), wanted)

"""One layer as an operator, on the caller's current weights: its programs, and the call from NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilestep.ops.recurrent.arguments import (
    Batch,
    check_weights,
    described,
    expect,
    explain_failure,
    gathered,
    new_program,
    packed_batch,
    step_axes,
)
from tilestep.ops.recurrent.backward import Seeds
from tilestep.ops.recurrent.definition import CellDefinition
from tilestep.ops.recurrent.forward import Results
from tilestep.ops.recurrent.layer import Direction, Layer, add_layer
from tilestep.ops.recurrent.results import Named, Result
from tilestep.ops.recurrent.training import Gradients, Training
from tilestep.runtime.arrays import Array, OnGpu, as_array, as_target, is_on_gpu, layout
from tilestep.runtime.lengths import Described, Family, plan_for_length
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan, run_into
from tilestep.runtime.program import Buffer, Program

NOT_DIFFERENTIABLE = ("lengths", "batch_sizes", "mask", "reset", "keep")


class Form(NamedTuple):
    """What a layer's programs depend on besides their arrays.

    The arrays go by name: "x", "w_ih", "w_hh", "b_ih", "b_hh", the cell's parameters and inputs, a state's name and
    "0", and those in `NOT_DIFFERENTIABLE`. A second direction's weights end in "_reverse".
    """

    cell: CellDefinition
    reverse: bool = False
    save: tuple[str, ...] = ()
    directions: int | None = None  # if given, states and "keep" have a leading axis of this size
    batch_first: bool = False
    recompute: bool = False

    @property
    def results(self) -> list[str]:
        return ["y", *self.cell.states, *(f"gates.{name}" for name in self.save)]


class Operation:
    """Checks a layer's arguments, which are inputs of `program`, and then adds one of three things to it."""

    def __init__(self, program: Program, form: Form, packed: int | None = None) -> None:
        self.program, self.form, self.cell = program, form, form.cell
        self.buffers = {buffer.allocation.name: buffer for buffer in program.inputs}
        directions = self._directions(self.buffers)
        self.sizes = sizes = check_weights(self.cell, directions[0])
        if len(directions) > 1:
            check_weights(self.cell, directions[1], lambda part: f"{part}_reverse")
            for name, first, second in zip(Direction._fields[:4], *directions, strict=False):
                if (first is None) != (second is None):
                    raise ValueError(f"only one of {name} and {name}_reverse was given")
                if first:
                    expect(f"{name}_reverse", second, first.shape, f"as {name} has", first.dtype)
        self.layer = Layer(self.cell, sizes, directions, form.reverse)
        w_ih = directions[0].w_ih
        self.batch = batch = Batch(program, self.buffers, w_ih.shape[1], w_ih.dtype, packed, form.batch_first)
        self.states = dict(zip(self.cell.states, self.cell.widths(sizes), strict=True))
        self.initial = [batch.per_sequence(f"{name}0", form.directions, width) for name, width in self.states.items()]
        self.extras = batch.extras(self.cell, sizes, form.directions)
        self.exposed = self.cell.traits(sizes).exposed
        if unknown := [name for name in form.save if name not in self.exposed or form.save.count(name) > 1]:
            raise ValueError(f"save names {unknown[0]!r}; expected each at most once, out of {', '.join(self.exposed)}")

    def _directions(self, buffers: Mapping[str, Buffer]) -> list[Direction]:
        def direction(suffix: str) -> Direction:
            w_ih, w_hh, b_ih, b_hh = (buffers.get(name + suffix) for name in Direction._fields[:4])
            return Direction(w_ih, w_hh, b_ih, b_hh, {name: buffers.get(name + suffix) for name in self.cell.params})

        return [direction(suffix) for suffix in ("", "_reverse")[: self.form.directions or 1]]

    def _results(self) -> Results:
        batch, directions = self.batch, self.layer.directions
        return Results(
            batch.output("y", directions, self.sizes.output),
            [batch.state_output(name, self.form.directions, width) for name, width in self.states.items()],
            {name: batch.output(f"gates.{name}", directions, self.exposed[name]) for name in self.form.save},
        )

    def training(self) -> Training:
        batch = self.batch
        return Training(self.program, self.layer, batch.x, batch.rows, self.initial, self.extras, self.form.recompute)

    def add_inference(self) -> None:
        """The outputs are `form.results`."""
        add_layer(self.program, self.layer, self.batch.x, self.batch.rows, self.initial, self._results(), self.extras)

    def add_forward(self) -> None:
        """The outputs are `form.results`, and then "tape"."""
        results, training = self._results(), self.training()
        training.add_forward(results, self.program.output("tape", (training.tape_size,), training.dtype))

    def add_backward(self, wanted: Sequence[str]) -> None:
        """The inputs also hold "tape", and "d" and a result's name for each result that has a gradient.

        The outputs are the gradients of the arguments named in `wanted`.
        """
        batch, training, form, directions = self.batch, self.training(), self.form, self.layer.directions
        expect("tape", self.buffers["tape"], (training.tape_size,), "as the forward pass gave it", training.dtype)

        def seed(name: str, width: int) -> Buffer | None:
            return (
                batch.per_step(name, directions * width).split(2, directions, width) if name in self.buffers else None
            )

        seeds = Seeds(
            seed("dy", self.sizes.output),
            [batch.per_sequence(f"d{name}", form.directions, width) for name, width in self.states.items()],
            {name: seed(f"dgates.{name}", self.exposed[name]) for name in form.save},
        )
        out = {
            name: self.program.output(f"gradient of {name}", self.buffers[name].shape, batch.dtype) for name in wanted
        }
        initial = [out.get(f"{name}0") for name in self.states]
        gradients = Gradients(
            batch.arranged(out["x"]) if "x" in out else None,
            self._directions(out),
            [state and (state if form.directions else state.view(None)) for state in initial],
            {name: batch.arranged(out[name]) for name in self.cell.step_inputs if name in out},
            {name: out[name] for name in self.cell.sequence_inputs if name in out},
        )
        training.add_backward(self.buffers["tape"], seeds, gradients)


_plans: PlanCache[Plan] = PlanCache()
_families: PlanCache[Family] = PlanCache()
_recent: PlanCache[list[Any]] = PlanCache()  # for each kind of call, the entry point that served the last one


def _plan(form: Form, arrays: dict[str, Array], phase: str, *details: Any) -> Plan:
    def program(inputs: Mapping[str, Described]) -> Program:
        program = new_program(inputs)
        getattr(Operation(program, form, packed), f"add_{phase}")(*details)
        return program

    def build() -> Plan:
        inputs = described(arrays)
        axes = step_axes(form.cell, inputs, form.batch_first)
        return plan_for_length(_families, (form, phase, details, packed), inputs, axes, program)

    if "x" not in arrays:
        raise TypeError("x is None; expected an array")
    packed = packed_batch(arrays)
    plan = _plans.get((form, phase, details, packed, *arrays, *map(layout, arrays.values())), build)
    explain_failure(arrays, arrays["x"].shape[form.batch_first and arrays["x"].ndim == 3])
    return plan


def _gpu() -> Any:
    from tilestep.ops.recurrent.gpu import call

    return call


class Call:
    def __init__(
        self, cell: CellDefinition, given: dict[str, Any], reverse: bool, save: tuple[str, ...], out: Any
    ) -> None:
        self.cell, self.reverse, self.save, self.out = cell, bool(reverse), save, out
        self.given = {name: value for name, value in given.items() if value is not None}

    def plan(self) -> Plan:
        form = Form(self.cell, self.reverse, self.save)
        if any(map(is_on_gpu, self.given.values())):
            return _gpu().planned(form, self.given, "inference")[0]
        return _plan(form, gathered(self.given), "inference")

    def run(self) -> Result:
        recent = _recent.get((self.cell, self.reverse, self.save, *self.given), list)
        outputs = recent[0](*self.given.values()) if recent and self.out is None else None
        if type(outputs) is not tuple:
            form = Form(self.cell, self.reverse, self.save)
            if (arrays := self._on_cpu()) is None:
                outputs = _gpu().run(form, self.given, "inference", out=self.out)
            else:
                plan = _plan(form, arrays, "inference")
                outputs = run_into(plan, list(arrays.values()), self.out)
                recent[:] = [plan.entry]
        return Result.split(outputs, self.cell.states, self.save)

    def _on_cpu(self) -> dict[str, Array] | None:
        try:
            return gathered(self.given)
        except OnGpu:
            return None

    def vjp(self, recompute: bool) -> tuple[Result, Pullback]:
        form, arrays = Form(self.cell, self.reverse, self.save, recompute=bool(recompute)), self._on_cpu()
        if arrays is None:
            *outputs, tape = _gpu().run(form, self.given, "forward", out=self.out)
        else:
            self._refuse_overwriting(arrays, len(form.results))
            *outputs, tape = run_into(_plan(form, arrays, "forward"), list(arrays.values()), self.out)
        return Result.split(outputs, self.cell.states, self.save), Pullback(form, arrays or self.given, tape)

    def _refuse_overwriting(self, arrays: dict[str, Array], results: int) -> None:
        """The backward pass reads the arguments again, all but the initial states."""
        if self.out is None:
            return
        given = self.out if isinstance(self.out, tuple | list) else [self.out]
        if len(given) > results:
            raise ValueError(f"out has {len(given)} arrays; expected at most {results}")
        targets = [as_target(target, "out") for target in given if target is not None]
        for name in arrays.keys() - {f"{state}0" for state in self.cell.states}:
            if any(np.shares_memory(arrays[name], target) for target in targets):
                raise ValueError(f"out shares memory with {name}, which the backward pass reads again")


class Pullback:
    """The backward pass of one call. It reads the call's arguments again, so they must not have changed."""

    def __init__(self, form: Form, arrays: dict[str, Array], tape: Array) -> None:
        self._form, self._arrays, self._tape = form, arrays, tape

    def __call__(self, *seeds: Any, gates: Mapping[str, Any] | None = None, wrt: Sequence[str] | None = None) -> Named:
        """From the gradients of y and of each final state (None for zeros), and of any saved `gates` by name, to the
        gradients of the arguments named in `wrt`: by default, all that have one."""
        form, possible = self._form, [name for name in self._arrays if name not in NOT_DIFFERENTIABLE]
        if len(seeds) > 1 + len(form.cell.states):
            raise TypeError(f"{len(seeds)} gradients were given; expected those of y, {', '.join(form.cell.states)}")
        given = dict(zip(form.results, seeds, strict=False)) | {f"gates.{k}": v for k, v in (gates or {}).items()}
        if unknown := [name for name in given if name not in form.results]:
            raise ValueError(f"{unknown[0]} has a gradient, but it was not saved")
        wanted = tuple(dict.fromkeys(possible if wrt is None else [wrt] if isinstance(wrt, str) else wrt))
        if unknown := [name for name in wanted if name not in possible]:
            raise ValueError(f"wrt names {unknown[0]!r}; expected some of {', '.join(possible)}")
        arrays = self._arrays | {"tape": self._tape}
        if not isinstance(self._tape, np.ndarray):
            arrays |= {f"d{name}": seed for name, seed in given.items() if seed is not None}
            return Named.of(_gpu().run(form, arrays, "backward", wanted), wanted)
        arrays |= {f"d{name}": as_array(seed, f"d{name}") for name, seed in given.items() if seed is not None}
        return Named.of(run_into(_plan(form, arrays, "backward", wanted), list(arrays.values()), None), wanted)

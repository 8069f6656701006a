"""Recurrent nodes and the moves around them, run as one native call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tilestep.onnx.costs import Ledger
from tilestep.onnx.graph import Scope
from tilestep.onnx.layers import Recurrent
from tilestep.onnx.moves import Memory, Move, viewed_as
from tilestep.onnx.stage import Host
from tilestep.onnx.values import InvalidInput, Values, conformed
from tilestep.runtime.arrays import Array, layout
from tilestep.runtime.lengths import Described, Family, plan_for_length
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan, run_into
from tilestep.runtime.program import Buffer, Program


def _described(arrays: Mapping[str, Array]) -> dict[str, Described]:
    return {name: Described.of(array) for name, array in arrays.items()}


class Region:
    def __init__(
        self, host: Host, scope: Scope, parts: Sequence[Move | Recurrent], sources: list[str], outputs: list[str]
    ) -> None:
        self.host, self.scope, self.parts, self.outputs = host, scope, parts, outputs
        self.inputs = [name for name in sources if name not in scope.constants]
        self._constant_names = [name for name in sources if name in scope.constants]
        self._plans: PlanCache[Plan] = PlanCache()
        self._families: PlanCache[Family] = PlanCache()
        self._last_planned: Mapping[str, Described] = {}

    def run(self, values: Values, run_options: Any, ledger: Ledger | None) -> None:
        if run_options is not None and run_options.terminate:
            raise Fail("the run was stopped, as its options have terminate set")
        given = [values[name] for name in self.inputs]
        results = self._plans.recent(*given)
        if type(results) is not tuple or ledger:
            results = self._run_checked(given, results, ledger)
        values.update(zip(self.outputs, results, strict=True))

    def _run_checked(self, given: list[Any], results: Any, ledger: Ledger | None) -> tuple[Array, ...]:
        declared = self.host.declared
        arrays = [conformed(value, name, declared.get(name)) for name, value in zip(self.inputs, given, strict=True)]
        named = dict(zip(self.inputs, arrays, strict=True))
        plan = self._plans.get(tuple(map(layout, arrays)), lambda: self._plan(_described(named)))
        self._plans.recent = plan.entry
        if ledger:
            ledger.saved += self._trace(Memory(Program(threads=self.host.threads), {}, dry=False), _described(named))[1]
            names = ", ".join(part.output for part in self.parts if isinstance(part, Recurrent))
            ledger.notes.append(
                f"tilestep runs {names} as one call\n" + "\n".join(f"  {line}" for line in str(plan).split("\n"))
            )
        try:
            return results if type(results) is tuple else run_into(plan, arrays, None)
        except ValueError as error:
            raise InvalidInput(f"sequence_lens is out of range: {error}") from None

    @cached_property
    def _constants(self) -> Values:
        return self.host.evaluate(self.scope, self._constant_names)

    def _plan(self, inputs: Mapping[str, Described]) -> Plan:
        """An axis whose size has changed since the last plan is taken for a length that will change again."""
        last, self._last_planned = self._last_planned, inputs
        axes = {
            name: axis
            for name, before in last.items()
            for axis, (old, new) in enumerate(zip(before.shape, inputs[name].shape, strict=False))
            if old != new
        }
        return plan_for_length(self._families, None, inputs, axes, self._program)

    def _program(self, inputs: Mapping[str, Described]) -> Program:
        """A dry pass shows which results become outputs, so that the second can write them there."""
        draft = Memory(Program(), {}, dry=True)
        drafted, _ = self._trace(draft, inputs)
        program = Program(threads=self.host.threads)
        outputs = [program.output(name, drafted[name].shape, drafted[name].dtype) for name in self.outputs]
        homes = {}
        for name, output in zip(self.outputs, outputs, strict=True):
            made, whole = draft.allocated.get(drafted[name].allocation, ("", None))
            if made and whole and (home := _home(whole, drafted[name], output)):
                homes[made] = home
        memory = Memory(program, homes, dry=False)
        values, _ = self._trace(memory, inputs)
        for name, output in zip(self.outputs, outputs, strict=True):
            memory.copy(values[name], output)
        return program

    def _trace(self, memory: Memory, inputs: Mapping[str, Described]) -> tuple[Values, float]:
        values, saved = dict(self._constants), 0.0
        values |= {name: memory.program.input(name, i.shape, i.dtype, i.strides) for name, i in inputs.items()}
        for part in self.parts:
            try:
                saved += part(memory, values) or 0.0
            except (ValueError, IndexError) as error:
                raise InvalidInput(f"{part.output}: {error}") from None
        return values, saved


def _home(whole: Buffer, view: Buffer, output: Buffer) -> Buffer | None:
    """A view of `output` that can stand for the dense buffer `whole`, so that `view` of it is `output` itself."""
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    if view.size != whole.size or not view.transpose(*order).is_dense:
        return None
    return viewed_as(output.transpose(*order), whole.shape)

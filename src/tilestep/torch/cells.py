"""Each cell's plans, and a name for it, as an operator's arguments can hold a string but not a Python object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from weakref import WeakValueDictionary

from torch import Tensor

from tilestep.graph import Array
from tilestep.graph.cells.scanned import ScannedCall
from tilestep.migration import renamed_cell
from tilestep.ops.recurrent import CellDefinition, FrozenWeights
from tilestep.recurrent import Recurrence, cells
from tilestep.runtime.program import Layout, Program
from tilestep.torch.differentiable import Differentiable
from tilestep.torch.loop import run_loop
from tilestep.torch.plans import Runner

# Weak, so that a model with a cell of its own gives its memory back. A name is never given to a second cell.
_runners: WeakValueDictionary[str, CellRunner] = WeakValueDictionary()
_namesakes: Counter[str] = Counter()


class CellRunner(Runner):
    """A plan's details are a `Recurrence`, a phase ("inference", "forward" or "backward"), the gradients wanted,
    and a `Call`'s `has_steps_outermost`."""

    frozen_parameters: Sequence[Tensor] | None = None  # those of the module whose weights are `frozen`

    def __init__(self, cell: CellDefinition, name: str = "", frozen: FrozenWeights | None = None) -> None:
        super().__init__(partial(_build, frozen), lambda inputs, _, call, *rest: call.varying_axes(inputs, frozen))
        self.cell, self.name = cell, name
        self.scanned = Differentiable(_as_scans, _as_loops, lambda inputs, _, wanted, call: call.varying_axes(inputs))
        """Trains a cell that runs as a scan. Both passes are one program, so the forward one runs only once."""


def _as_scans(arrays: Mapping[str, Array], recurrence: Recurrence) -> list[Array]:
    return ScannedCall(recurrence.check(arrays), arrays, differentiated=True).results()


def _as_loops(tensors: Mapping[str, Tensor], recurrence: Recurrence) -> list[Tensor]:
    return run_loop(recurrence, tensors)


def _build(
    frozen: FrozenWeights | None,
    inputs: Mapping[str, Layout],
    threads: int,
    recurrence: Recurrence,
    phase: str,
    wanted: tuple[str, ...],
    has_steps_outermost: bool,
) -> Program:
    program = Program.taking(inputs, threads=threads)
    buffers = dict(zip(inputs, program.inputs, strict=True))
    if phase == "backward":
        recurrence.add_backward(program, buffers, wanted)
    elif has_steps_outermost:
        swapped = {"x": buffers["x"].transpose(1, 0, 2)}
        swapped |= {"reset": buffers["reset"].transpose(1, 0)} if "reset" in buffers else {}
        recurrence._replace(batch_first=False).add_forward(program, buffers | swapped, frozen=frozen)
        program.outputs[0] = program.outputs[0].transpose(1, 0, 2)
    else:
        recurrence.add_forward(program, buffers, frozen=frozen, taped=phase == "forward")
    return program


def runner_of(cell: CellDefinition) -> CellRunner:
    """Its name is the same in every process that defines the cell once, so that a saved graph finds it again."""
    if CellRunner not in cell.memo:
        stem = f"{cell.body.__module__}.{cell!r}".removeprefix(f"{cells.__name__}.")
        name = f"{stem}#{_namesakes[stem]}" if _namesakes[stem] else stem
        _namesakes[stem] += 1
        _runners[name] = cell.memo[CellRunner] = CellRunner(cell, name)
    return cell.memo[CellRunner]


@cache  # a graph that names a cell may outlive its module
def runner_named(name: str) -> CellRunner:
    if name in _runners:
        return _runners[name]
    if (cell := renamed_cell(name)) is None:
        raise ValueError(f"no cell is called {name!r} here; build a tilestep.torch.Recurrent of it first")
    return runner_of(cell)

"""A cell: one step of a recurrence, from gate pre-activations and state to new state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.nodes import Block
from tilestep.ir.source import Location
from tilestep.ir.table import OPS
from tilestep.ir.types import TileType
from tilestep.language.definition import constants_key
from tilestep.language.derivatives import pull_back
from tilestep.language.trace import Trace, current, tracing

Dimension = int | str  # a number, "H" (the hidden units) or "P" (the first state's width, if it is projected)
ARGUMENTS = ("x", "w_ih", "w_hh", "b_ih", "b_hh", "state", "lengths", "batch_sizes", "mask", "reset", "keep")
_RESERVED = {*ARGUMENTS, "y", "reverse", "save", "out", "recompute", "tape"}


class Sizes(NamedTuple):
    hidden: int
    output: int  # the width of the first state, which is also the output

    def of(self, dimension: Dimension) -> int:
        return self.hidden if dimension == "H" else self.output if dimension == "P" else int(dimension)


class Traits(NamedTuple):
    """What the schedules need to know about a cell's body."""

    coupled: bool  # a hidden unit depends on others, so a step cannot be divided among units
    has_product: bool
    summed: tuple[bool, ...]  # for each gate: its two pre-activations are used only through their sum
    exposed: dict[str, int]  # the width of each value that can be saved
    operations: int


class ParameterUse(NamedTuple):
    products: int  # whose gradients wait for many rows: it is their right-hand matrix, as it is or transposed
    otherwise: bool


class CellDefinition:
    """The declaration of a cell; `ts.cell` describes it."""

    def __init__(
        self,
        body: Callable[..., Any],
        gates: int,
        hidden_gates: int | None = None,
        projected: bool = False,
        params: Mapping[str, Sequence[Dimension]] | None = None,
        step_inputs: Mapping[str, Dimension] | None = None,
        sequence_inputs: Mapping[str, Dimension] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.body, self.gates, self.projected = body, gates, projected
        self.name = getattr(body, "__name__", "cell")
        self.hidden_gates = gates if hidden_gates is None else hidden_gates
        self.params = {
            name: tuple([shape] if isinstance(shape, Dimension) else shape) for name, shape in (params or {}).items()
        }
        self.step_inputs, self.sequence_inputs = dict(step_inputs or {}), dict(sequence_inputs or {})
        self.options = dict(options or {})
        parameters = inspect.signature(body).parameters.values()
        self.states = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))[2:]
        self.root = self
        self._check_declaration()
        self._traits: dict[Sizes, Traits] = {}
        self._uses: dict[Sizes, dict[str, ParameterUse]] = {}
        self._variants: dict[Any, Any] = {}

    def _check_declaration(self) -> None:
        if type(self.gates) is not int or self.gates < 1 or not 0 <= self.hidden_gates <= self.gates:
            raise ValueError(
                f"{self.name} has gates={self.gates}, hidden_gates={self.hidden_gates}; "
                "expected 0 <= hidden_gates <= gates, and gates >= 1"
            )
        if not self.states:
            raise TypeError(f"{self.name} must take the input's gates, the hidden gates, and then at least one state")
        names = [*self.params, *self.step_inputs, *self.sequence_inputs]
        if "y" in self.states:
            raise ValueError(f"{self.name} cannot have a state called 'y': the name is taken")
        # Initial states, the results' gradients and a second direction's weights go by name too.
        taken = _RESERVED | {f"{name}0" for name in self.states} | {f"d{name}" for name in ("y", *self.states)}
        taken |= {f"{name}_reverse" for name in (*ARGUMENTS, *self.params)}
        if clash := next((name for name in names if name in taken or names.count(name) > 1), None):
            raise ValueError(f"{self.name} cannot have a parameter or input called {clash!r}: the name is taken")
        shapes = [*self.params.values(), *((width,) for width in (self.step_inputs | self.sequence_inputs).values())]
        for name, shape in zip(names, shapes, strict=True):
            known = all(n in ("H", "P") or (type(n) is int and n > 0) for n in shape)
            if not known or len(shape) not in (1, 2):
                raise ValueError(f'{name} has shape {shape}; expected one or two of "H", "P" or a positive int')
        if self.projected and not self.hidden_gates and not any("P" in shape for shape in self.params.values()):
            raise ValueError(f'{self.name} is projected, but no weight has a dimension "P"')
        try:
            inspect.signature(self.body).bind((), (), *self.states, **dict.fromkeys(names), **self.options)
        except TypeError as error:
            raise TypeError(f"{self.name} does not take what it declares: {error}") from None

    def with_options(self, **options: Any) -> Any:
        """The same cell with compile-time values for some of its keyword arguments."""
        key = constants_key(options)
        if key not in self._variants:
            declared = (
                self.gates,
                self.hidden_gates,
                self.projected,
                self.params,
                self.step_inputs,
                self.sequence_inputs,
            )
            variant = type(self)(self.body, *declared, self.options | options)
            variant.root = self.root
            self._variants.setdefault(key, variant)
        return self._variants[key]

    def __repr__(self) -> str:
        return self.name + (f"({', '.join(f'{k}={v!r}' for k, v in self.options.items())})" if self.options else "")

    def widths(self, sizes: Sizes) -> list[int]:
        """Of each state."""
        return [sizes.output, *[sizes.hidden] * (len(self.states) - 1)]

    def step(
        self, x: Sequence[ts.Tile], u: Sequence[ts.Tile], states: Sequence[ts.Tile], extras: Mapping[str, ts.Tile]
    ) -> tuple[list[ts.Tile], dict[str, ts.Tile]]:
        """Traces the body. Gives the new states, and the values that it names for saving."""
        result = self.body(tuple(x), tuple(u), *states, **extras, **self.options)
        new = list(result) if isinstance(result, tuple | list) else [result]
        exposed = new.pop() if new and isinstance(new[-1], dict) else {}
        found = [
            getattr(value, "shape", type(value).__name__) if isinstance(value, ts.Tile) else value for value in new
        ]
        if found != [state.shape for state in states] or not all(isinstance(v, ts.Tile) for v in exposed.values()):
            code = getattr(self.body, "__code__", None)
            raise ts.KernelError(
                f"{self.name} must return a tile for each of {', '.join(self.states)}, shaped as it was given them "
                f"({[state.shape for state in states]}), and perhaps a dict of tiles; it returned {found}",
                Location(code.co_filename, code.co_firstlineno) if code else None,
            )
        return [value.astype(states[0].dtype) for value in new], exposed

    def traits(self, sizes: Sizes) -> Traits:
        if sizes not in self._traits:
            self._traits[sizes] = _analyse(self, sizes)
        return self._traits[sizes]

    def parameter_uses(self, sizes: Sizes) -> dict[str, ParameterUse]:
        """How the gradient of each parameter comes about."""
        if sizes not in self._uses:
            self._uses[sizes] = _parameter_uses(self, sizes) if self.params else {}
        return self._uses[sizes]


class _Sample:
    """The cell traced once, on whole tiles."""

    def __init__(self, cell: CellDefinition, sizes: Sizes) -> None:
        inputs = cell.step_inputs | cell.sequence_inputs
        fixed = [*sizes, *(n for shape in cell.params.values() for n in shape), *inputs.values()]
        # A number of rows that no other axis has, so that any mixing of rows shows.
        self.rows = rows = next(n for n in range(13, 1 << 30) if n not in fixed)
        self.block = current().builder.block

        def given(*shape: Dimension) -> ts.Tile:
            return ts.Tile(self.block.add_arg(TileType(ts.float32, tuple(map(sizes.of, shape)))))

        self.x, self.u = ([given(rows, "H") for _ in range(count)] for count in (cell.gates, cell.hidden_gates))
        self.extras = {name: given(*shape) for name, shape in cell.params.items()}
        self.extras |= {name: given(rows, width) for name, width in inputs.items()}
        states = [given(rows, width) for width in cell.widths(sizes)]
        self.new, self.exposed = cell.step(self.x, self.u, states, self.extras)


def _parameter_uses(cell: CellDefinition, sizes: Sizes) -> dict[str, ParameterUse]:
    with tracing(Trace()):
        sample = _Sample(cell, sizes)
        params = [sample.extras[name] for name in cell.params]
        always, at_most = (
            pull_back([(tile, tile) for tile in outputs], params, params)
            for outputs in (sample.new, [*sample.new, *sample.exposed.values()])
        )
    uses = {}
    for name, least, most in zip(cell.params, always, at_most, strict=True):
        # The factors are kept by row, in the same places whichever saved values have gradients.
        waits = len(least.outers) == len(most.outers) and all(left.shape[0] == sample.rows for left, _ in most.outers)
        products = len(most.outers) if waits else 0
        uses[name] = ParameterUse(products, bool(most.parts()) or not products)
    return uses


def _reads_its_width(cell: CellDefinition, sizes: Sizes, block: Block) -> bool:
    """Whether the body computes something else on tiles of another width, as `x / h.shape[1]` does."""
    try:
        with tracing(Trace()):
            wider = _Sample(cell, Sizes(2 * sizes.hidden, 2 * sizes.output)).block
    except ts.KernelError:
        return True
    first, second = ([(op.name, repr(op.attrs.get("value"))) for op in each.ops] for each in (block, wider))
    return first != second


def _analyse(cell: CellDefinition, sizes: Sizes) -> Traits:
    with tracing(Trace()):
        sample = _Sample(cell, sizes)
    block, rows, x, u, new, exposed = sample.block, sample.rows, sample.x, sample.u, sample.new, sample.exposed
    _refuse_what_no_schedule_runs(cell, block, rows)
    results = {tile.value for tile in (*new, *exposed.values())}

    def summed(a: ts.Tile, b: ts.Tile) -> bool:
        pair = {a.value, b.value}
        users = [op for op in block.ops if not pair.isdisjoint(op.operands)]
        return results.isdisjoint(pair) and all(op.name == "add" and set(op.operands) == pair for op in users)

    for name, tile in exposed.items():
        if tile.ndim != 2 or tile.shape[0] != rows:
            raise ValueError(f"{cell.name} names {name!r} for saving, but it is not of shape (rows, width)")
    widths = {name: tile.shape[1] for name, tile in exposed.items()}
    declared = [shape[-1] for shape in cell.params.values()] + [*(cell.step_inputs | cell.sequence_inputs).values()]
    coupled = (
        cell.projected
        or any(map(_mixes_units, block.ops))
        or any(width != "H" for width in declared)
        or any(shape[0] in ("H", "P") for shape in cell.params.values() if len(shape) == 2)
        or any(width != sizes.hidden for width in widths.values())
        or _reads_its_width(cell, sizes, block)
    )
    return Traits(
        coupled,
        any(op.name == "dot" for op in block.ops),
        tuple(gate < len(u) and summed(x[gate], u[gate]) for gate in range(cell.gates)),
        widths | dict(zip(cell.states, cell.widths(sizes), strict=True)),
        sum(12 if op.name in ("exp", "log", "tanh", "sigmoid") else op.name != "const" for op in block.ops),
    )


def _mixes_units(op: Any) -> bool:
    if op.name in ("slice", "reshape"):
        return op.operands[0].shape[-1:] != op.result.shape[-1:]
    return not OPS[op.name].accepts and op.name != "const"


def _refuse_what_no_schedule_runs(cell: CellDefinition, block: Block, rows: int) -> None:
    for op in block.ops:
        if not OPS[op.name].meaning:
            raise ts.KernelError("a cell is a formula: it cannot use memory, the grid, ts.range or ts.when", op.where)
        takes_rows = [value.shape[:1] == (rows,) for value in op.operands]
        along_rows = op.name in ("reduce", "cumsum") and op.attrs["axis"] == 0
        if any(takes_rows) and (along_rows or op.result.shape[:1] != (rows,)):
            raise ts.KernelError(
                f"{cell.name} mixes the rows of the batch, which are separate sequences; reduce with "
                "`axis=-1, keepdims=True`",
                op.where,
            )

"""A cell: one step of a recurrence, from gate pre-activations and state to new state."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast
from weakref import WeakValueDictionary

import tilestep.language as ts
from tilestep.laziness import cached_property
from tilestep.runtime.kernel import Kernel

Dimension = int | str  # a number, "H" (the hidden units) or "P" (the first state's width, if it is projected)
_ARGUMENTS = ("x", "w_ih", "w_hh", "b_ih", "b_hh", "state", "lengths", "batch_sizes", "mask", "reset", "keep")
_RESERVED = {*_ARGUMENTS, "y", "reverse", "save", "out", "recompute", "tape"}
_MOST_VARIANTS, _MOST_SIZES = 32, 256  # that a cell keeps
_COSTLY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "arctan2", "power")


class Sizes(NamedTuple):
    hidden: int
    output: int  # the width of the first state, which is also the output

    def of(self, dimension: Dimension) -> int:
        return self.hidden if dimension == "H" else self.output if dimension == "P" else int(dimension)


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
        self.states = self._state_names()
        self._check_declaration()
        self.root = self
        """The same cell with no options."""
        self.memo: dict[Hashable, Any] = {}
        """Plans are kept here, and not in a global, so that they go when the cell does."""
        self._sized: dict[Sizes, SizedCell] = {}
        self._variants: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._recent_variants: deque[CellDefinition] = deque(maxlen=_MOST_VARIANTS)

    def _state_names(self) -> tuple[str, ...]:
        parameters = inspect.signature(self.body).parameters.values()
        if starred := [p.name for p in parameters if p.kind is p.VAR_POSITIONAL]:
            raise TypeError(f"{self.name} takes *{starred[0]}, which does not say how many states it has; name each")
        states = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))[2:]
        if not states:
            raise TypeError(f"{self.name} must take the input's gates, the hidden gates, and then at least one state")
        if "y" in states:
            raise ValueError(f"{self.name} cannot have a state called 'y': the name is taken")
        return states

    def _check_declaration(self) -> None:
        if type(self.gates) is not int or self.gates < 1 or not 0 <= self.hidden_gates <= self.gates:
            raise ValueError(
                f"{self.name} has gates={self.gates}, hidden_gates={self.hidden_gates}; "
                "expected 0 <= hidden_gates <= gates, and gates >= 1"
            )
        names = [*self.params, *self.step_inputs, *self.sequence_inputs]
        # Initial states, the results' gradients and a second direction's weights go by name too.
        taken = _RESERVED | {f"{name}0" for name in self.states} | {f"d{name}" for name in ("y", *self.states)}
        taken |= {f"{name}_reverse" for name in (*_ARGUMENTS, *self.params)}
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

    def with_options(self, **options: Any) -> Self:
        """The same cell with compile-time values for some of its keyword arguments."""
        root, options = cast(Self, self.root), self.options | options
        if not options:
            return root
        key = ts.constants_key(options)
        if (variant := root._variants.get(key)) is None:
            shapes = self.params, self.step_inputs, self.sequence_inputs
            variant = type(self)(self.body, self.gates, self.hidden_gates, self.projected, *shapes, options)
            variant.root = root
            variant = root._variants.setdefault(key, variant)
            root._recent_variants.append(variant)
        return variant

    def sized(self, sizes: Sizes) -> SizedCell:
        if (found := self._sized.get(sizes)) is None:
            if len(self._sized) >= _MOST_SIZES:
                self._sized = {}
            found = self._sized.setdefault(sizes, SizedCell(self, sizes))
        return found

    def __repr__(self) -> str:
        return self.name + (f"({', '.join(f'{k}={v!r}' for k, v in self.options.items())})" if self.options else "")


class ParameterUse(NamedTuple):
    """How the gradient of one of a cell's parameters comes about."""

    products: int  # whose gradients wait for many rows: it is their right-hand matrix, as it is or transposed
    otherwise: bool


class Sample(NamedTuple):
    """A cell's arguments and results, as it was traced on whole tiles."""

    x: Sequence[ts.Tile]
    u: Sequence[ts.Tile]
    states: Sequence[ts.Tile]
    extras: dict[str, ts.Tile]
    named: dict[str, ts.Tile]


class SizedCell:
    """A cell with a number for each dimension, and what the schedules need to know about its body."""

    def __init__(self, definition: CellDefinition, sizes: Sizes) -> None:
        self.definition, self.name, self.sizes = definition, definition.name, sizes
        self.gates, self.hidden_gates = definition.gates, definition.hidden_gates
        self.hidden, self.output = sizes
        self.states = {name: sizes.hidden if i else sizes.output for i, name in enumerate(definition.states)}
        self.params = {name: tuple(map(sizes.of, shape)) for name, shape in definition.params.items()}
        self.step_inputs = {name: sizes.of(width) for name, width in definition.step_inputs.items()}
        self.sequence_inputs = {name: sizes.of(width) for name, width in definition.sequence_inputs.items()}
        self.extra_widths = {name: shape[-1] for name, shape in self.params.items()}
        self.extra_widths |= self.step_inputs | self.sequence_inputs
        taken = {*sizes, *self.extra_widths.values(), *(shape[0] for shape in self.params.values())}
        self.sample_rows = next(rows for rows in range(13, 1 << 30) if rows not in taken)
        """A number of rows that no other axis has, so that any mixing of rows shows in a trace."""
        self.memo: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return repr(self.definition)

    def own(self, kernel: Kernel) -> Kernel:
        """A copy of a kernel that takes this cell as a constant. The original's traces would keep the cell alive."""
        if kernel not in self.memo:
            self.memo[kernel] = Kernel(kernel.definition.body, kernel.definition.options)
        return self.memo[kernel]

    def apply(
        self, x: Sequence[ts.Tile], u: Sequence[ts.Tile], states: Sequence[ts.Tile], extras: Mapping[str, ts.Tile]
    ) -> dict[str, ts.Tile]:
        """Traces the body. Gives the new states, and the values that it names for saving."""
        body = self.definition.body
        result = body(tuple(x), tuple(u), *states, **extras, **self.definition.options)
        new = list(result) if isinstance(result, tuple | list) else [result]
        exposed = new.pop() if new and isinstance(new[-1], dict) else {}
        found = [value.shape if isinstance(value, ts.Tile) else value for value in new]
        if found != [state.shape for state in states] or not all(isinstance(v, ts.Tile) for v in exposed.values()):
            code = getattr(body, "__code__", None)
            raise ts.KernelError(
                f"{self.name} must return a tile for each of {', '.join(self.states)}, shaped as it was given them "
                f"({[state.shape for state in states]}), and perhaps a dict of tiles; it returned {found}",
                ts.Location(code.co_filename, code.co_firstlineno) if code else None,
            )
        return exposed | {name: value.astype(states[0].dtype) for name, value in zip(self.states, new, strict=True)}

    def sample(self, dtype: ts.DType = ts.float32) -> Sample:
        """For `ts.Formula`. Its inputs are x, u, the states and the extras, in that order."""

        def by_row(width: int) -> ts.Tile:
            return ts.sample((self.sample_rows, width), dtype)

        x = [by_row(self.hidden) for _ in range(self.gates)]
        u = [by_row(self.hidden) for _ in range(self.hidden_gates)]
        states = [by_row(width) for width in self.states.values()]
        extras = {name: ts.sample(shape, dtype) for name, shape in self.params.items()}
        extras |= {name: by_row(width) for name, width in (self.step_inputs | self.sequence_inputs).items()}
        return Sample(x, u, states, extras, self.apply(x, u, states, extras))

    @cached_property
    def _formula(self) -> ts.Formula:
        formula = ts.Formula(self.sample)
        for op in formula.operations:
            self._refuse_what_no_schedule_runs(op)
        for name, tile in formula.result.named.items():
            if tile.ndim != 2 or tile.shape[0] != self.sample_rows:
                raise ValueError(f"{self.name} names {name!r} for saving, but it is not of shape (rows, width)")
        return formula

    def _refuse_what_no_schedule_runs(self, op: ts.Op) -> None:
        if not op.is_formula:
            raise ts.KernelError("a cell is a formula: it cannot use memory, the grid, ts.range or ts.when", op.where)
        rows = (self.sample_rows,)
        along_rows = op.name in ("reduce", "cumsum") and op.attrs["axis"] == 0
        if any(value.shape[:1] == rows for value in op.operands) and (along_rows or op.result.shape[:1] != rows):
            raise ts.KernelError(
                f"{self.name} mixes the rows of the batch, which are separate sequences; reduce with "
                "`axis=-1, keepdims=True`",
                op.where,
            )

    @cached_property
    def widths(self) -> dict[str, int]:
        """Of each state, and each other value that can be saved."""
        return {name: tile.shape[1] for name, tile in self._formula.result.named.items()}

    @cached_property
    def has_product(self) -> bool:
        return any(op.name in ("dot", "batched_dot") for op in self._formula.operations)

    @cached_property
    def operations(self) -> int:
        """Roughly, the instructions for a vector of hidden units."""
        return sum(12 if op.name in _COSTLY else op.name != "const" for op in self._formula.operations)

    @cached_property
    def summed(self) -> tuple[bool, ...]:
        """For each hidden gate: its two pre-activations are used only through their sum."""
        sample: Sample = self._formula.result
        results = {tile.value for tile in sample.named.values()}

        def only_added(pair: set[ts.Value]) -> bool:
            users = [op for op in self._formula.operations if not pair.isdisjoint(op.operands)]
            return results.isdisjoint(pair) and all(op.name == "add" and set(op.operands) == pair for op in users)

        return tuple(only_added({x.value, u.value}) for x, u in zip(sample.x, sample.u, strict=False))

    @cached_property
    def coupled(self) -> bool:
        """A hidden unit depends on others, so a step cannot be divided among units."""
        declared = self.definition
        last_axes = [shape[-1] for shape in declared.params.values()]
        last_axes += (declared.step_inputs | declared.sequence_inputs).values()
        return (
            declared.projected
            or any(map(_mixes_units, self._formula.operations))
            or any(width != "H" for width in last_axes)
            or any(shape[0] in ("H", "P") for shape in declared.params.values() if len(shape) == 2)
            or any(width != self.hidden for width in self.widths.values())
            or self._reads_its_width()
        )

    def _reads_its_width(self) -> bool:
        """Whether the body computes something else on tiles of another width, as `x / h.shape[1]` does."""

        def outline(formula: ts.Formula) -> list[tuple[str, str]]:
            return [(op.name, repr(op.attrs.get("value"))) for op in formula.operations]

        wider = SizedCell(self.definition, Sizes(2 * self.hidden, 2 * self.output))
        try:
            return outline(self._formula) != outline(ts.Formula(wider.sample))
        except ts.KernelError:
            return True

    @cached_property
    def parameter_uses(self) -> dict[str, ParameterUse]:
        def gradients() -> list[list[ts.Gradient]]:
            sample = self.sample()
            params = [sample.extras[name] for name in self.params]
            choices = [sample.named[name] for name in self.states], list(sample.named.values())
            return [ts.gradients([(tile, tile) for tile in outputs], params, params) for outputs in choices]

        uses = {}
        for name, least, most in zip(self.params, *ts.Formula(gradients).result, strict=True) if self.params else ():
            # The factors are kept by row, in the same places whichever saved values have gradients.
            by_row = all(left.shape[0] == self.sample_rows for left, _ in most.outers)
            products = len(most.outers) if by_row and len(least.outers) == len(most.outers) else 0
            uses[name] = ParameterUse(products, bool(most.parts()) or not products)
        return uses


def traced_rule(op: ts.Op) -> ts.Formula:
    """Of a custom gradient: from the result's gradient, the result and the arguments, to the arguments' gradients."""
    return ts.Formula(lambda: op.attrs["rule"](*(ts.sample(v.shape, v.dtype) for v in (op.result, *op.operands))))


def _mixes_units(op: ts.Op) -> bool:
    if op.name in ("slice", "reshape"):
        return op.operands[0].shape[-1:] != op.result.shape[-1:]
    if op.name == "custom_gradient":
        return any(map(_mixes_units, traced_rule(op).operations))
    return not op.is_elementwise and op.name != "const"

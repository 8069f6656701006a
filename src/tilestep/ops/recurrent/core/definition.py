"""A cell: one step of a recurrence, from gate pre-activations and state to new state."""

from __future__ import annotations

import inspect
import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Self, cast
from weakref import WeakValueDictionary

import numpy as np

import tilestep.language as ts
from tilestep.laziness import cached_property
from tilestep.ops.recurrent.core.by_row import refuse_partial_tiles, traced_rule
from tilestep.ops.recurrent.core.sizes import Declared, Dimension, Dimensions, Sizes, dimensions
from tilestep.runtime.kernel import Kernel

_ARGUMENTS = ("x", "w_ih", "w_hh", "b_ih", "b_hh", "state", "lengths", "batch_sizes", "mask", "reset", "keep")
_RESERVED = {*_ARGUMENTS, "y", "reverse", "save", "out", "recompute", "tape"}
_MOST_VARIANTS, _MOST_SIZES = 32, 256  # that a cell keeps
_COSTLY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "arctan2", "power")


class CellDefinition:
    """The declaration of a cell; `ts.cell` describes it."""

    def __init__(
        self,
        body: Callable[..., Any],
        gates: int,
        hidden_gates: int | None = None,
        projected: bool = False,
        params: Mapping[str, Declared] | None = None,
        step_inputs: Mapping[str, Declared] | None = None,
        sequence_inputs: Mapping[str, Declared] | None = None,
        shapes: Mapping[str, Declared] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.body, self.gates, self.projected = body, gates, projected
        self.name = getattr(body, "__name__", "cell")
        self.hidden_gates = gates if hidden_gates is None else hidden_gates
        self.params = {name: dimensions(name, shape) for name, shape in (params or {}).items()}
        self.step_inputs, self.sequence_inputs = dict(step_inputs or {}), dict(sequence_inputs or {})
        self._own_shapes = dict(shapes or {})
        self.dtypes = {name: np.dtype(dtype) for name, dtype in (dtypes or {}).items()}
        self.options = dict(options or {})
        self.states = self._state_names()
        self.output = "y" if "y" in self._own_shapes else self.states[0]
        self.shapes = self._shapes()
        """For one sequence: of the states, the cell's inputs, x if it has no gates, and y if that is not a state."""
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
        if clash := [name for name in states if name == "y" or (name == "x" and not self.gates)]:
            raise ValueError(f"{self.name} cannot have a state called {clash[0]!r}: the name is taken")
        return states

    def _shapes(self) -> dict[str, Dimensions]:
        usual: dict[str, Declared] = {} if self.gates else {"x": "H"}
        usual |= {name: "H" if i or not self.projected else "P" for i, name in enumerate(self.states)}
        free = [name for name in (*usual, "y") if name != self.states[0] or not self.hidden_gates]
        if wrong := [name for name in self._own_shapes if name not in free]:
            why = {"x": ", which has gates", self.states[0]: ", which feeds the hidden product"}.get(wrong[0], "")
            raise ValueError(f"shapes names {wrong[0]!r}{why}; expected some of {', '.join(free)}")
        declared = usual | self._own_shapes | self.step_inputs | self.sequence_inputs
        return {name: dimensions(name, shape) for name, shape in declared.items()}

    @property
    def x_rank(self) -> int:
        """The axes of x for one step of one sequence."""
        return 1 if self.gates else len(self.shapes["x"])

    @property
    def layer_inputs(self) -> list[str]:
        # A stack takes one of each for every layer and direction.
        return ["keep", *[f"{name}0" for name in self.states]]

    @property
    def has_weights(self) -> bool:
        return bool(self.gates or self.hidden_gates or self.params)

    def _check_declaration(self) -> None:
        if any(type(count) is not int or count < 0 for count in (self.gates, self.hidden_gates)):
            raise ValueError(
                f"{self.name} has gates={self.gates}, hidden_gates={self.hidden_gates}; expected ints, 0 or more"
            )
        names = [*self.params, *self.step_inputs, *self.sequence_inputs]
        # Initial states, the results' gradients and a second direction's weights go by name too.
        taken = _RESERVED | {f"{name}0" for name in self.states} | {f"d{name}" for name in ("y", *self.states)}
        taken |= {f"{name}_reverse" for name in (*_ARGUMENTS, *self.params)}
        if clash := next((name for name in names if name in taken or names.count(name) > 1), None):
            raise ValueError(f"{self.name} cannot have a parameter or input called {clash!r}: the name is taken")
        inputs = self.step_inputs | self.sequence_inputs
        if bare := [name for name, shape in (self.params | self.shapes).items() if not shape and name not in inputs]:
            raise ValueError(f"{bare[0]} has shape (); expected at least one axis")
        for name, dtype in self.dtypes.items():
            if name not in inputs or dtype.kind not in "biu":
                raise ValueError(f"dtypes has {name}: {dtype}; expected the cell's inputs, with integer types or bool")
        self._check_sizes_are_given()
        try:
            inspect.signature(self.body).bind((), (), *self.states, **dict.fromkeys(names), **self.options)
        except TypeError as error:
            raise TypeError(f"{self.name} does not take what it declares: {error}") from None

    def _check_sizes_are_given(self) -> None:
        def alias(n: Dimension) -> Dimension:
            return "H" if n == "P" and not self.projected else n

        results = {name: self.shapes[name] for name in (*self.states, self.output)}
        given = [shape for name, shape in (self.params | self.shapes).items() if name not in results]
        given += [("H",)] * bool(self.gates) + [("H", "P")] * bool(self.hidden_gates)
        known = {alias(n) for shape in given for n in shape}
        for name, shape in results.items():
            if unknown := [n for n in shape if isinstance(n, str) and alias(n) not in known]:
                raise ValueError(f"{name} has shape {shape}, but no weight or input has a dimension {unknown[0]!r}")

    def with_options(self, **options: Any) -> Self:
        """The same cell with compile-time values for some of its keyword arguments."""
        root, options = cast(Self, self.root), self.options | options
        if not options:
            return root
        key = ts.constants_key(options)
        if (variant := root._variants.get(key)) is None:
            shapes = self.params, self.step_inputs, self.sequence_inputs, self._own_shapes, self.dtypes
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
        self.hidden, self.output, self.dtypes = sizes.hidden, sizes.output, definition.dtypes
        self.params = {name: sizes.of(shape) for name, shape in definition.params.items()}
        self.shapes = {name: sizes.of(shape) for name, shape in definition.shapes.items()}
        self.states, self.step_inputs, self.sequence_inputs = (
            {name: math.prod(self.shapes[name]) for name in names}
            for names in (definition.states, definition.step_inputs, definition.sequence_inputs)
        )
        self.extra_widths = {name: shape[-1] for name, shape in self.params.items()}
        self.extra_widths |= self.step_inputs | self.sequence_inputs
        taken = [self.hidden or 1, *ts.leaves([self.params, self.shapes])]
        # Few, where the states may be large: a tile's size has a limit.
        choices = count(13 if self._declares_gates else 3, 2)
        self.sample_rows = next(rows for rows in choices if all(math.gcd(rows, size) == 1 for size in taken))
        """A number of rows that no other axis has a factor of, so that any mixing of rows shows in a trace."""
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
        declared, dtype = self.definition, states[0].dtype
        result = declared.body(tuple(x) if self.gates else x[0], tuple(u), *states, **extras, **declared.options)
        new = list(result) if isinstance(result, tuple | list) else [result]
        exposed = new.pop() if new and isinstance(new[-1], dict) else {}
        found = [value.shape if isinstance(value, ts.Tile) else value for value in new]
        if found != [state.shape for state in states] or not all(isinstance(v, ts.Tile) for v in exposed.values()):
            raise self._mistake(
                f"must return a tile for each of {', '.join(self.states)}, shaped as it was given them "
                f"({[state.shape for state in states]}), and perhaps a dict of tiles; it returned {found}"
            )
        if declared.output == "y":
            expected, given = (states[0].shape[0], *self.shapes["y"]), exposed["y"].shape if "y" in exposed else "none"
            if given != expected:
                raise self._mistake(f'must return a dict whose "y" has shape {expected}; it returned {given}')
        return exposed | {name: value.astype(dtype) for name, value in zip(self.states, new, strict=True)}

    def _mistake(self, message: str) -> ts.KernelError:
        code = getattr(self.definition.body, "__code__", None)
        return ts.KernelError(f"{self.name} {message}", code and ts.Location(code.co_filename, code.co_firstlineno))

    def sample(self, dtype: ts.DType = ts.float32, rows: int = 0) -> Sample:
        """For `ts.Formula`. Its inputs are x, u, the states, the cell's inputs and its parameters, in that order."""

        def by_row(name: str) -> ts.Tile:
            shape = self.shapes[name] if name else (self.hidden,)
            return ts.sample((rows or self.sample_rows, *shape), self.dtypes.get(name, dtype))

        x = [by_row("") for _ in range(self.gates)] or [by_row("x")]
        u = [by_row("") for _ in range(self.hidden_gates)]
        states = list(map(by_row, self.states))
        extras = {name: by_row(name) for name in self.step_inputs | self.sequence_inputs}
        extras |= {name: ts.sample(shape, dtype) for name, shape in self.params.items()}
        return Sample(x, u, states, extras, self.apply(x, u, states, extras))

    def for_one_row(self, dtype: ts.DType) -> ts.Formula:
        """Its result is the named values."""
        if dtype not in self.memo:
            self.saved_shapes  # noqa: B018 (one row cannot show that rows are mixed)
            refuse_partial_tiles(formula := ts.Formula(lambda: self.sample(dtype, 1).named))
            self.memo[dtype] = formula
        return self.memo[dtype]

    @cached_property
    def _formula(self) -> ts.Formula:
        formula = ts.Formula(self.sample)
        by_row = set(formula.inputs[: len(formula.inputs) - len(self.params)])
        for op in formula.operations:
            if not op.is_formula:
                message = "a cell is a formula: it cannot use memory, the grid, ts.range or ts.when"
                raise ts.KernelError(message, op.where)
            if not by_row.isdisjoint(op.operands):
                self._refuse_mixing(op, by_row)
                by_row.add(op.result)
        for name, tile in formula.result.named.items():
            if tile.ndim < 2 or tile.shape[0] != self.sample_rows:
                raise ValueError(f"{self.name} names {name!r} for saving, but it is not of shape (rows, width)")
        return formula

    def _refuse_mixing(self, op: ts.Op, by_row: set[ts.Value]) -> None:
        """The rows stay outermost. A reshape may merge them with what follows, as a product of stacks does."""
        first = (*op.result.shape, 1)[0]
        is_kept = all(value.shape[0] == first for value in by_row.intersection(op.operands))
        is_moved = op.attrs.get("axis") == 0 or op.attrs.get("axes", (0,))[0] != 0
        is_summed = op.name == "dot" and op.operands[1] in by_row
        if is_moved or is_summed or (first % self.sample_rows if op.name == "reshape" else not is_kept):
            raise ts.KernelError(
                f"{self.name} mixes the rows of the batch, which are separate sequences; keep them on axis 0, and "
                "reduce with `axis=-1, keepdims=True`",
                op.where,
            )

    @cached_property
    def saved_shapes(self) -> dict[str, ts.Shape]:
        """For one sequence: of each state, and each other value that can be saved."""
        return {name: tile.shape[1:] for name, tile in self._formula.result.named.items()}

    @cached_property
    def widths(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.saved_shapes.items()}

    @property
    def _declares_gates(self) -> bool:
        declared = self.definition
        has_usual_states = not declared._own_shapes and self.hidden_gates <= self.gates > 0
        has_flat_inputs = all(len(shape) == 1 for shape in self.shapes.values()) and not self.dtypes
        return has_usual_states and has_flat_inputs and all(len(shape) < 3 for shape in self.params.values())

    @cached_property
    def is_gated(self) -> bool:
        """Whether the step is an input product, perhaps a hidden one, and work on rows. Any other runs as a scan."""
        shapes = [op.result.shape for op in self._formula.operations if op.result.shape]
        merges_rows = any(shape[0] > self.sample_rows and not shape[0] % self.sample_rows for shape in shapes)
        return self._declares_gates and not merges_rows and all(len(s) == 1 for s in self.saved_shapes.values())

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
        last_axes = [shape[-1] for shape in (declared.params | declared.shapes).values()]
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

        wider = SizedCell(self.definition, self.sizes._replace(hidden=2 * self.hidden, output=2 * self.output))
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


def _mixes_units(op: ts.Op) -> bool:
    if op.name in ("slice", "reshape"):
        return op.operands[0].shape[-1:] != op.result.shape[-1:]
    if op.name == "custom_gradient":
        return any(map(_mixes_units, traced_rule(op).operations))
    return not op.is_elementwise and op.name != "const"

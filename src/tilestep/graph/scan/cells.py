"""A step that has a cell's form becomes a cell, and so runs on the schedules that are tuned for those.

The form: states of one width, products of one state and of one input with weights, and elementwise work on their gates.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.graph.arithmetic import Map, Product
from tilestep.graph.array import Array
from tilestep.graph.blocks import Replay, bound, depending_on, readers_in
from tilestep.graph.functions import broadcast_to, concatenate, zeros
from tilestep.graph.gated import gated
from tilestep.graph.index_map import Step
from tilestep.graph.linear import distinct
from tilestep.graph.nodes import Node, Value
from tilestep.graph.scan.body import Body
from tilestep.graph.views import unviewed
from tilestep.ops.recurrent import MAX_FEATURES, CellDefinition, Description
from tilestep.runtime.sizes import is_symbol

_MOST_NODES = 200
OverTime = Callable[[Sequence[Value]], list[Array]]  # gives, for all steps, values that do not depend on the carry


class _Argument(NamedTuple):
    kind: str  # "x", "u", "state", "row" (a parameter), "input" or "number"
    key: Any
    dtype: ts.DType


@dataclass(frozen=True)
class _Applied:
    operator: Map
    operands: tuple[int, ...]


class _OtherForm(Exception):
    pass


def as_cell(body: Body, inputs: Sequence[Array], reverse: bool, over_time: OverTime) -> list[Array] | None:
    """The outputs of a scan of the body; None if it has another form."""
    try:
        form = _Form(body, inputs)
    except _OtherForm:
        return None
    return form.outputs(reverse, over_time)


class _Form:
    def __init__(self, body: Body, inputs: Sequence[Array]) -> None:
        self.body, block = body, body.block
        self.first, _, fixed = body.split(inputs)
        kinds = [(state.dtype, state.shape) for state in (*body.carry, *body.ys)]
        _require(len(block.nodes) <= _MOST_NODES)
        _require(body.carried and not body.stops and all(kind == kinds[0] for kind in kinds))
        self.dtype, self.shape = kinds[0]
        _require(self.dtype in (ts.float32, ts.float64) and len(self.shape) == 2 and _is_width(self.shape[1]))
        self.width, self.on_carry = self.shape[1], depending_on(block, body.carry)
        self.outside = Replay(block, bound(block, [*map(Array, body.carry + body.xs), *fixed]))
        self.sources: dict[str, Value] = {}  # of the products, "x" and "u"
        self.weights: dict[str, list[Array]] = {"x": [], "u": []}
        self.biases: dict[str, list[Array]] = {"x": [], "u": []}
        self.gates: dict[Value, tuple[str, int]] = {}  # each product, with its kind and its first gate
        self.counts = {"x": 0, "u": 0}
        for node in filter(body.uses_weights, block.nodes):
            self._add_product(node)
        _require(0 < self.counts["u"] <= self.counts["x"] and self.sources["u"] in body.carry)
        self.states = sorted(body.carry, key=lambda state: state is not self.sources["u"])
        self.rows: list[Array] = []
        self.step_inputs: list[tuple[Value, int]] = []
        self.terms: list[_Argument | _Applied] = []
        self._known: dict[tuple[Value, int], int] = {}
        self.following = [body.following[body.carry.index(state)] for state in self.states]
        self.saved = [y for y in dict.fromkeys(body.ys) if y is not self.following[0]]
        self.results = tuple([self._term(value, 0) for value in (*self.following, *self.saved)])

    def _add_product(self, node: Node) -> None:
        (value,), (moving, weights) = node.outputs, sorted(node.inputs, key=lambda x: x not in self.body.changing)
        _require(node.operator == Product(1) and len(value.shape) == 2 and moving.dtype == self.dtype)
        (source, index), (batch, columns, depth) = unviewed(moving), moving.shape
        _require(source.shape == (batch, depth) and batch == self.shape[0] and _is_width(depth))
        _require(index.steps == (None if batch == 1 else Step(0), None, Step(1)) and index.start == (0, 0))
        _require(not is_symbol(columns) and not columns % self.width and distinct(self.outside[weights]).shape[0] == 1)
        kind = "u" if source in self.on_carry else "x"
        _require(self.sources.setdefault(kind, source) is source)
        bias = zeros(columns, self.dtype)
        match readers_in(self.body.block)[value]:
            case [Node(Map(operator.add), (a, b), outputs=(biased,))] if a is value and self._is_row(b):
                bias, value = self.outside[b][0], biased
        self.gates[value] = kind, self.counts[kind]
        self.counts[kind] += columns // self.width
        self.weights[kind].append(self.outside[weights][0])
        self.biases[kind].append(bias)

    def _is_row(self, value: Value) -> bool:
        return value not in self.body.changing and distinct(self.outside[value]).shape[0] == 1

    def _term(self, value: Value, column: int) -> int:
        """For a gate's width of the value, from this column."""
        if (value, column) not in self._known:
            term = self._new_term(value, column)
            self._known[value, column] = term if isinstance(term, int) else len(self.terms)
            self.terms += [] if isinstance(term, int) else [term]
        return self._known[value, column]

    def _new_term(self, value: Value, column: int) -> _Argument | _Applied | int:
        (source, index), columns = unviewed(value), slice(column, column + self.width)
        _require(len(value.shape) == 2 and value.shape[0] == self.shape[0])
        if value in self.gates:
            _require(not column % self.width)
            return _Argument(self.gates[value][0], self.gates[value][1] + column // self.width, value.dtype)
        if value in self.states:
            return _Argument("state", self.states.index(value), value.dtype)
        if value not in self.body.changing:
            own = distinct(self.outside[value])
            if own.size == 1 and own.constant is not None and own.constant.dtype != object:
                return _Argument("number", own.constant.tobytes(), value.dtype)
            _require(self._is_row(value) and value.dtype == self.dtype)
            self.rows.append(self.outside[value][0, columns])
            return _Argument("row", len(self.rows) - 1, value.dtype)
        if source in self.body.xs:
            _require(value.dtype in (self.dtype, ts.bool_))
            self.step_inputs.append((value, column))
            return _Argument("input", len(self.step_inputs) - 1, value.dtype)
        if source is not value:
            is_columns = len(source.shape) == 2 and index.steps == (None if value.shape[0] == 1 else Step(0), Step(1))
            _require(is_columns and source.shape[0] == value.shape[0])
            return self._term(source, int(index.start[1] + column))
        if not isinstance(value.operator, Map):
            raise _OtherForm
        return _Applied(value.operator, tuple([self._term(each, column) for each in value.inputs]))

    def outputs(self, reverse: bool, over_time: OverTime) -> list[Array]:
        counts = self.counts["x"], self.counts["u"], len(self.states), len(self.rows), len(self.step_inputs)
        cell = _cell(tuple(self.terms), self.results, *counts)
        x, *step_inputs = over_time([self.sources["x"], *[value for value, _ in self.step_inputs]])
        arrays = {"x": x} | {f"row{number}": row for number, row in enumerate(self.rows)}
        for number, (whole, (_, column)) in enumerate(zip(step_inputs, self.step_inputs, strict=True)):
            part = whole[..., column : column + self.width]
            arrays[f"input{number}"] = broadcast_to(distinct(part).astype(self.dtype), part.shape)
        for kind, name in (("x", "ih"), ("u", "hh")):
            arrays[f"w_{name}"], arrays[f"b_{name}"] = concatenate(self.weights[kind]), concatenate(self.biases[kind])
        for name, state in zip(cell.states, self.states, strict=True):
            arrays[f"{name}0"] = self.first[self.body.carry.index(state)]
        call = Description(cell, reverse=reverse, save=tuple([f"y{number}" for number in range(len(self.saved))]))
        y, *others = gated(call, arrays)
        stacks = dict(zip([self.following[0], *self.saved], [y, *others[len(self.states) :]], strict=True))
        return [
            *[others[self.states.index(state)] for state in self.body.carry],
            *map(stacks.__getitem__, self.body.ys),
        ]


def _require(holds: Any) -> None:
    if not holds:
        raise _OtherForm


def _is_width(size: int) -> bool:
    return not is_symbol(size) and 1 < size <= MAX_FEATURES


@functools.lru_cache(64)
def _cell(
    terms: Sequence[_Argument | _Applied],
    results: Sequence[int],
    gates: int,
    hidden_gates: int,
    states: int,
    rows: int,
    step_inputs: int,
) -> CellDefinition:
    def step(x: Sequence[ts.Tile], u: Sequence[ts.Tile], *old: ts.Tile, **extras: ts.Tile) -> tuple[Any, ...]:
        tiles: list[ts.Tile] = []
        for term in terms:
            match term:
                case _Applied(own, operands):
                    tiles.append(own.function(*[tiles[number] for number in operands], *own.options))
                case _Argument("number", bits, dtype):
                    tiles.append(ts.full((), np.frombuffer(bits, dtype)[0], dtype))
                case _Argument("row" | "input" as kind, number, dtype):
                    tiles.append(extras[f"{kind}{number}"].astype(dtype))
                case _Argument(kind, number):
                    tiles.append({"x": x, "u": u, "state": old}[kind][number])
        new = [ts.broadcast_to(tiles[number], old[0].shape) for number in results]
        return *new[:states], {f"y{number}": tile for number, tile in enumerate(new[states:])}

    names = ["x", "u", *[f"state{number}_" for number in range(states)]]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    extras = inspect.Parameter("extras", inspect.Parameter.VAR_KEYWORD)
    step.__signature__ = inspect.Signature([*parameters, extras])  # type: ignore[attr-defined]
    params = {f"row{number}": ("H",) for number in range(rows)}
    inputs = {f"input{number}": "H" for number in range(step_inputs)}
    return CellDefinition(step, gates, hidden_gates, params=params, step_inputs=inputs)

"""A cell's formula on another library's arrays. It is traced for one sequence, and applied to each of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tilestep.language as ts

Meanings = Mapping[str, Callable[..., Any]]
_PRODUCTS = ("dot", "batched_dot")


class ByRow:
    """One evaluation of a formula.

    `meanings` has the library's function for each row of the op table; that of "custom_gradient" gets a `rule` on the
    library's own arrays. A value that differs between the sequences is [rows, *shape], less a first size of 1.

    What rows that are not `used` give may be NaN, and a gradient of zero would not cancel that. So every way back from
    them to an argument passes a selection.
    """

    def __init__(self, meanings: Meanings, rows: int, used: Any = None) -> None:
        self.meanings, self.rows, self.used = meanings, rows, used
        self._arrays: dict[ts.Value, Any] = {}
        self._differing: set[ts.Value] = set()
        self._weights: set[ts.Value] = set()  # the others that come from an argument

    def __call__(self, formula: ts.Formula, by_row: Sequence[Any], weights: Sequence[Any] = ()) -> Any:
        """The formula's results for each row. Its last inputs are the weights, which have no axis for the rows."""
        arrays = [*map(self._only_used, by_row, formula.inputs), *weights]
        self._arrays = dict(zip(formula.inputs, arrays, strict=True))
        self._differing, self._weights = set(formula.inputs[: len(by_row)]), set(formula.inputs[len(by_row) :])
        for op in formula.operations:
            self._arrays[op.result] = self._result(op)
        return ts.rebuilt(formula.result, [self._for_each_row(tile.value) for tile in ts.leaves(formula.result)])

    def _stored_shape(self, value: ts.Value) -> ts.Shape:
        return self.rows, *value.shape[value.shape[:1] == (1,) :]

    def _reshaped(self, array: Any, shape: ts.Shape) -> Any:
        """Only sizes of 1 come or go."""
        return array if len(array.shape) == len(shape) else self.meanings["reshape"](array, shape=shape)

    def _for_each_row(self, value: ts.Value) -> Any:
        array = self._arrays[value]
        if value in self._differing:
            return array
        spread = self.meanings["broadcast"](array, shape=self._stored_shape(value))
        return self._only_used(spread, value) if value in self._weights else spread

    def _only_used(self, array: Any, value: ts.Value) -> Any:
        if self.used is None or value.dtype not in ts.FLOATS:
            return array
        used = self._reshaped(self.used, (self.rows, *[1] * (len(array.shape) - 1)))
        return self.meanings["select"](used, array, 0)

    def _result(self, op: ts.Op) -> Any:
        if not self._differing.isdisjoint(op.operands):
            self._differing.add(op.result)
            array = self._custom(op) if op.name == "custom_gradient" else self._on_rows(op)
            return self._reshaped(array, self._stored_shape(op.result))
        if not self._weights.isdisjoint(op.operands):
            self._weights.add(op.result)
        attrs = {"rule": partial(traced_rule(op).evaluate, self.meanings)} if "rule" in op.attrs else op.attrs
        return self.meanings[op.name](*[self._arrays[value] for value in op.operands], **attrs)

    def _on_rows(self, op: ts.Op) -> Any:
        is_product, broadcasts = op.name in _PRODUCTS, op.is_elementwise or op.name == "broadcast"
        # Where the rows can stand in for a first size of 1, the arrays serve as they are.
        is_plain = op.is_elementwise or (op.name == "dot" and op.operands[1] not in self._differing)
        dropped = is_plain and op.result.shape[:1] == (1,)

        def operand(value: ts.Value) -> Any:
            is_guarded = self.used is not None and op.is_elementwise and value in self._weights
            if value not in self._differing and not is_guarded and op.name != "concatenate":
                return self._arrays[value]
            shape = (1,) * (len(op.result.shape) - len(value.shape)) * broadcasts + value.shape
            array = self._reshaped(self._for_each_row(value), (self.rows, *shape[dropped:]))
            return self._only_used(array, value) if is_product else array

        result = self.meanings[op.name](*map(operand, op.operands), **self._after_rows(op.attrs))
        return self._only_used(result, op.result) if is_product or op.name == "take" else result

    def _after_rows(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        changes: dict[str, Callable[[Any], Any]] = {
            "shape": lambda shape: (self.rows, *shape),
            "start": lambda start: (0, *start),
            "axis": lambda axis: axis + 1,
            "axes": lambda axes: (0, *[axis + 1 for axis in axes]),
        }
        return {name: changes[name](value) if name in changes else value for name, value in attrs.items()}

    def _custom(self, op: ts.Op) -> Any:
        """Every row gets a copy of each operand, so the library adds up the gradients of those that they share."""

        def rule(*arrays: Any) -> Sequence[Any]:
            return ByRow(self.meanings, self.rows)(traced_rule(op), arrays)

        return self.meanings[op.name](*map(self._for_each_row, op.operands), rule=rule)


def refuse_partial_tiles(formula: ts.Formula) -> None:
    """Arrays have no valid region."""
    for op in formula.operations:
        if op.name in (*_PRODUCTS, "reduce", "fill"):
            x, other, *rest = op.operands
            if op.name == "reduce":
                valid, whole = [other], x.shape[op.attrs["axis"] :][:1]
            else:
                valid, whole = rest, x.shape if op.name == "fill" else (*x.shape[-2:], other.shape[-1])
            if tuple(extent.constant for extent in valid) != whole:
                raise ts.KernelError("only the gated schedules can run a cell that uses with_valid; slice", op.where)


def traced_rule(op: ts.Op) -> ts.Formula:
    """Of a custom gradient: from the result's gradient, the result and the arguments, to the arguments' gradients."""

    def gradients() -> list[ts.Tile]:
        seed, result, *arguments = (ts.sample(value.shape, value.dtype) for value in (op.result, *op.operands))
        shares = op.attrs["rule"](seed, result, *arguments)
        return [_as_gradient(share, argument) for share, argument in zip(shares, arguments, strict=True)]

    return ts.Formula(gradients)


def _as_gradient(share: ts.Tile | None, of: ts.Tile) -> ts.Tile:
    """Summed along the axes that `of` was broadcast along."""
    if share is None or of.dtype not in ts.FLOATS:
        return ts.zeros(of.shape, of.dtype)
    spread = of + ts.zeros(share.shape, of.dtype)
    return ts.gradients([(spread, ts.broadcast_to(share, spread.shape).astype(of.dtype))], [of])[0].dense(of)

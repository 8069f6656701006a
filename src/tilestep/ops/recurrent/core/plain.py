"""What a call computes, in the operations of an array library: NumPy's, PyTorch's or the graph's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tilestep.language as ts
from tilestep.ops.recurrent.core.by_row import ByRow, Meanings
from tilestep.ops.recurrent.core.layer import ALL
from tilestep.ops.recurrent.core.signature import INDICES, Signature
from tilestep.ops.recurrent.core.step import after_reset, both, fed, only_where, settled
from tilestep.ops.recurrent.core.weights import direction_of

Arrays = dict[str, Any]
StepFunction = Callable[[list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]]


class PlainCall:
    """A library derives from this, and gives its `meanings`, as `ByRow` takes them.

    If the call is `differentiated`, nothing that a skipped step is given or gives can reach a gradient.
    """

    meanings: Meanings
    hoists = False  # its `scan` takes the input product out of the loop itself, a few steps at a time

    def __init__(self, signature: Signature, arrays: Mapping[str, Any], differentiated: bool) -> None:
        self.signature, self.call, self.cell = signature, signature.call, signature.cell
        self.arrays, self.differentiated = arrays, differentiated
        self.dtype = ts.arithmetic_type(signature.dtype)

    def live_rows(self) -> Any:
        """[steps, batch]: whether each sequence has yet to end, given the "lengths" or the "batch_sizes"."""
        raise NotImplementedError

    def padded(self, rows: Any) -> Any:
        """From packed rows to [steps, batch, ...]."""
        raise NotImplementedError

    def packed(self, array: Any) -> Any:
        raise NotImplementedError

    def linear(self, x: Any, weights: Any, bias: Any) -> Any:
        product = self.meanings["dot"](x, self.meanings["transpose"](weights, axes=(1, 0)))
        return product if bias is None else product + bias

    def gates(self, array: Any, count: int) -> Sequence[Any]:
        hidden = self.cell.hidden
        return [array[:, gate * hidden : (gate + 1) * hidden] for gate in range(count)]

    def unstacked(self, array: Any) -> Sequence[Any]:
        return list(array)

    def scan(self, step: StepFunction, carry: list[Any], xs: list[Any], reverse: bool) -> tuple[list[Any], list[Any]]:
        """As `graph.scan`, for at least one step."""
        history, order = [], slice(None, None, -1 if reverse else 1)
        for x in list(zip(*map(self.unstacked, xs), strict=True))[order]:
            following, ys = step(carry, list(x))
            carry = list(following)
            history.append([y[None] for y in ys])
        return carry, [self._joined(rows, 0) for rows in zip(*history[order], strict=True)]

    def _joined(self, parts: Sequence[Any], axis: int) -> Any:
        return parts[0] if len(parts) == 1 else self.meanings["concatenate"](*parts, axis=axis % len(parts[0].shape))

    def _converted(self, array: Any, dtype: ts.DType) -> Any:
        return self.meanings["convert"](array, dtype=dtype)

    def _zeros(self, *shape: int) -> Any:
        return self.meanings["broadcast"](self.meanings["const"](value=self.dtype.type(0)), shape=shape)

    def _where(self, flags: Any, a: Any, b: Any) -> Any:
        """The flags stand for the leading axes. One of the others may be 0."""
        rank = len((b if isinstance(a, int) else a).shape)
        return self.meanings["select"](flags[(..., *[None] * (rank - len(flags.shape)))], a, b)

    def _used(self, taken: Any) -> Any:
        """The rows in which any unit is taken, if the gradients need that."""
        if taken is None or not self.differentiated:
            return None
        if not self.signature.masks_units:
            return taken
        return self.meanings["reduce"](taken, self.cell.hidden, combine="maximum", axis=len(taken.shape) - 1)

    def _swapped(self, array: Any) -> Any:
        return self.meanings["transpose"](array, axes=(1, 0, *range(2, len(array.shape))))

    def _by_step(self, name: str, dtype: ts.DType) -> Any:
        """As [steps, batch, ...]; None if it was not given."""
        if name not in self.arrays:
            return None
        array, axes = self._converted(self.arrays[name], dtype), self.signature.axes
        if axes == ("rows",):
            return self.padded(array)
        return self._swapped(array) if axes == ("batch", "steps") else self.signature.by_step(array)

    def _flags(self) -> Arrays:
        """Those of "mask" and "reset" that there are, each [steps, batch, 1 or hidden], with the lengths in them."""
        live = self.live_rows()[..., None] if self.arrays.keys() & INDICES else None
        given = [self._by_step(name, ts.bool_) for name in ("mask", "reset")]
        mask, reset = (x if x is None or len(x.shape) == 3 else x[..., None] for x in given)
        flags = {"mask": both(live, mask), "reset": None if reset is None else both(live, reset)}
        return {name: flag for name, flag in flags.items() if flag is not None}

    def results(self) -> list[Any]:
        """In the order of `Description.results`."""
        signature, call, cell = self.signature, self.call, self.cell
        inputs = {name: self._by_step(name, cell.dtypes.get(name, self.dtype)) for name in cell.step_inputs}
        x, inputs, runs = self._by_step("x", signature.dtype), inputs | self._flags(), list[Arrays]()
        for layer in range(call.layers):
            runs += [self._direction(self._converted(x, self.dtype), inputs, layer, d) for d in range(call.directions)]
            x = self._converted(self._joined([run["y"] for run in runs[-call.directions :]], -1), signature.dtype)
        batch = ALL if signature.is_batched else 0
        results = {
            name: self._joined([run[name][None] for run in runs], 0)[ALL if call.form == "stack" else 0, batch]
            for name in cell.states
        }
        by_step = {"y": x} | {f"gates.{k}": self._joined([run[f"gates.{k}"] for run in runs], -1) for k in call.save}
        for name, array in by_step.items():
            as_given = {("rows",): self.packed, ("batch", "steps"): self._swapped}.get(signature.axes)
            results[name] = as_given(array) if as_given else array[0 if call.form == "step" else ALL, batch]
        return [self._converted(results[name], signature.dtype) for name in call.results]

    def _direction(self, x: Any, inputs: Arrays, layer: int, d: int) -> Arrays:
        """Its final states, "y" and saved values."""
        signature, call, cell, rows = self.signature, self.call, self.cell, x.shape[1]
        weights = direction_of(call.cell, self.arrays, partial(call.weight_name, layer=layer, direction=d))
        widened = [self._converted(each, self.dtype) for each in ts.leaves(weights)]
        w_ih, w_hh, b_ih, b_hh, params = ts.rebuilt(weights, widened)
        own = {
            name: self._converted(signature.by_layer(self.arrays[name])[layer * call.directions + d], self.dtype)
            for name in call.cell.layer_inputs
            if name in self.arrays
        }
        fixed = params | {
            name: self._converted(signature.by_sequence(self.arrays[name]), cell.dtypes.get(name, self.dtype))
            for name in cell.sequence_inputs
        }
        keep = self.meanings["stop_gradient"](own["keep"]) if "keep" in own else None
        first = [own[f"{k}0"] if f"{k}0" in own else self._zeros(rows, *cell.shapes[k]) for k in cell.states]
        shown = {"y": call.cell.output} | {f"gates.{name}": name for name in call.save}
        formula = cell.for_one_row(self.dtype)

        def from_input(x: Any, taken: Any) -> Any:
            return self.linear(only_where(self._used(taken), x, 0, self._where), w_ih, b_ih) if cell.gates else x

        def step(states: list[Any], at_step: list[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
            given = dict(zip(["x", *inputs], at_step, strict=True)) | fixed
            old, taken = after_reset(given.get("reset"), states, self._where), given.get("mask")
            own_x, used = from_input(given["x"], taken) if self.hoists else given["x"], self._used(taken)
            by_row = [*self.gates(own_x, cell.gates)] if cell.gates else [own_x]
            if cell.hidden_gates:
                h = only_where(used, fed(old[0], keep), 0, self._where)
                by_row += self.gates(self.linear(h, w_hh, b_hh), cell.hidden_gates)
            by_row += [*old, *[given[name] for name in cell.step_inputs | cell.sequence_inputs]]
            named = ByRow(self.meanings, rows, used)(formula, by_row, [*params.values()])
            new, values = settled(cell, named, old, taken, shown.values(), self._where)
            return new, [values[name] for name in shown.values()]

        if not self.hoists:
            x = from_input(x, inputs.get("mask"))
        if signature.steps == 0:
            last, ys = first, [self._zeros(0, rows, *cell.saved_shapes[name]) for name in shown.values()]
        else:
            last, ys = self.scan(step, first, [x, *inputs.values()], call.reverse or d == 1)
        return dict(zip([*cell.states, *shown], [*last, *ys], strict=True))

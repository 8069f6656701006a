"""The Python loop that a scan stands for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep.torch.internals import flatten, map_tensors, unflatten

Step = Callable[[Any, Any], tuple[Any, Any]]


class Loop:
    """It can be run a step at a time, and its steps so far joined with the results of the rest."""

    def __init__(self, step: Step, carry: Any, xs: Any, length: int, reverse: bool, until: Any) -> None:
        self.step, self.carry, self.xs, self.length, self.reverse, self.until = step, carry, xs, length, reverse, until
        self.ys: list[Any] = []
        self.has_stopped = False

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ys) == self.length

    def next_x(self) -> Any:
        return map_tensors(lambda x: x[-1 - len(self.ys) if self.reverse else len(self.ys)], self.xs)

    def call(self, carry: Any, x: Any) -> tuple[Any, Any, Any]:
        """The next carry, y, and whether to stop."""
        result = self.step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"step must return (carry, y), not a {type(result).__name__}; y may be None")
        return *result, self.until and self.until(result[0])

    def accept(self, carry: Any, y: Any, stop: Any) -> None:
        self.carry, self.has_stopped = carry, stop is not None and bool(stop)
        self.ys.append(y)

    def rest(self) -> Loop:
        made = len(self.ys)
        xs = map_tensors(lambda x: x[: self.length - made] if self.reverse else x[made:], self.xs)
        return Loop(self.step, self.carry, xs, self.length - made, self.reverse, self.until)

    def finish(self) -> tuple[Any, Any]:
        if not self.length:  # only a step can tell the shapes of ys
            _, y, _ = self.call(self.carry, map_tensors(lambda x: x.new_zeros(x.shape[1:]), self.xs))
            return self.carry, map_tensors(lambda y: y[None][:0], y)
        leaves, structure = flatten(self.xs)
        steps = [x if x is None else x.unbind() for x in leaves]
        while not self.is_done:
            time = -1 - len(self.ys) if self.reverse else len(self.ys)
            self.accept(*self.call(self.carry, unflatten([x and x[time] for x in steps], structure)))
        return self.carry, self._stacked()

    def joined(self, carry: Any, ys: Any) -> tuple[Any, Any]:
        """The results, given those of the rest."""
        return carry, _combined(torch.cat, [ys, self._stacked()] if self.reverse else [self._stacked(), ys])

    def _stacked(self) -> Any:
        return _combined(torch.stack, self.ys[::-1] if self.reverse else self.ys)


def _combined(join: Callable[[Any], Tensor], nests: Sequence[Any]) -> Any:
    leaves, structures = zip(*map(flatten, nests), strict=True)
    if any(structure != structures[0] for structure in structures):
        raise ValueError("step must give a y of the same structure each time")
    if strangers := [y for y in leaves[0] if not isinstance(y, Tensor | None)]:
        raise TypeError(f"y holds a {type(strangers[0]).__name__}; expected tensors or None")
    return unflatten([None if ys[0] is None else join(ys) for ys in zip(*leaves, strict=True)], structures[0])


def with_rows(step: Step, xs: Any, length: int, lengths: Any, reset: Tensor | None) -> tuple[Step, Any]:
    """A step and xs that skip the steps past each row's length, and zero its carry where it is reset."""
    if reset is not None and (not isinstance(reset, Tensor) or reset.dim() != 2):
        raise ValueError("reset must be a tensor of shape [steps, batch]")
    taken = None
    if lengths is not None:
        lengths = torch.as_tensor(lengths, device=next((x.device for x in flatten(xs)[0] if x is not None), None))
        if lengths.dim() != 1 or lengths.is_floating_point():
            raise ValueError(f"lengths is {lengths.dtype}{list(lengths.shape)}; expected an integer for each row")
        if not torch.compiler.is_compiling() and ((lengths < 0) | (lengths > length)).any():
            raise ValueError(f"lengths run from {lengths.min()} to {lengths.max()}; expected 0 to {length}")
        taken = torch.arange(length, device=lengths.device)[:, None] < lengths
    return functools.partial(_step_by_rows, step), (xs, taken, reset if reset is None else reset != 0)


def _step_by_rows(step: Step, carry: Any, given: tuple[Any, Tensor | None, Tensor | None]) -> tuple[Any, Any]:
    x, taken, reset = given
    fresh = carry if reset is None else map_tensors(lambda old: _chosen(~reset, old, 0), carry)
    if taken is None:
        return step(fresh, x)
    # Padding may hold anything, and a NaN that came of it would reach the gradients. Few steps make one of a 1.
    new, y = step(fresh, map_tensors(lambda x: _chosen(taken, x, int(x.is_floating_point())), x))
    leaves, structure = flatten(new)
    pairs = zip(leaves, flatten(carry)[0], strict=True)
    kept = [_chosen(taken, new, old) if isinstance(new, Tensor) else new for new, old in pairs]
    return unflatten(kept, structure), map_tensors(lambda y: _chosen(taken, y, 0), y)


def _chosen(rows: Tensor, x: Tensor, otherwise: Any) -> Tensor:
    if x.shape[:1] != rows.shape:
        raise ValueError(
            f"lengths and reset are for {len(rows)} rows, so each tensor in the carry, x and y must have that many"
            f" along its first axis; one has shape {list(x.shape)}"
        )
    other = otherwise if isinstance(otherwise, Tensor) else x.new_full((), otherwise)
    return torch.where(rows[(..., *[None] * (x.dim() - 1))], x, other)

"""The Python loop that a scan stands for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep.torch.routes import DIRECT, route_of
from tilestep.torch.scan.nests import flatten, mapped, others, unflatten

Step = Callable[[Any, Any], tuple[Any, Any]]


class Loop:
    """It can be run a step at a time, and its steps so far joined with the results of the rest."""

    def __init__(self, step: Step, carry: Any, xs: Any, length: int | None, reverse: bool, until: Any) -> None:
        self.step, self.carry, self.reverse, self.until = step, carry, reverse, until
        self.xs, self.structure = flatten(xs)
        self.length = _length(self.xs, self.structure, length)
        self.ys: list[Any] = []
        self.has_stopped = False

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ys) == self.length

    def next_x(self, xs: Sequence[Any] = ()) -> Any:
        time = -1 - len(self.ys) if self.reverse else len(self.ys)
        return unflatten([x[time] for x in xs or self.xs], self.structure)

    def call(self, carry: Any, x: Any) -> tuple[Any, Any, Any]:
        """The next carry, y, and whether to stop."""
        result = self.step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"step must return (carry, y), not a {type(result).__name__}; y may be None")
        return *result, self.until and self.until(result[0])

    def accept(self, carry: Any, y: Any, stop: Any) -> None:
        self.carry, self.has_stopped = carry, stop is not None and bool(stop)
        self.ys.append(y)

    def advance(self, steps: int, xs: Sequence[Any] = ()) -> None:
        """Until it has made this many."""
        while not self.is_done and len(self.ys) < steps:
            self.accept(*self.call(self.carry, self.next_x(xs)))

    def rest(self) -> Loop:
        made = len(self.ys)
        xs = unflatten([x[: self.length - made] if self.reverse else x[made:] for x in self.xs], self.structure)
        return Loop(self.step, self.carry, xs, self.length - made, self.reverse, self.until)

    def finish(self) -> tuple[Any, Any]:
        if not self.length:  # only a step can tell the shapes of ys
            _, y, _ = self.call(self.carry, self.next_x([x.new_zeros(1, *x.shape[1:]) for x in self.xs]))
            return self.carry, mapped(lambda y: y[None][:0], y)
        self.advance(self.length, [x.unbind() for x in self.xs])  # the gradient of each x[t] would be as large as x
        return self.carry, self._stacked()

    def joined(self, carry: Any, ys: Any) -> tuple[Any, Any]:
        """The results, given those of the rest."""
        return carry, _combined(torch.cat, [ys, self._stacked()] if self.reverse else [self._stacked(), ys])

    def _stacked(self) -> Any:
        return _combined(torch.stack, self.ys[::-1] if self.reverse else self.ys)


def _length(xs: Sequence[Tensor], structure: Any, length: int | None) -> int:
    if strangers := others(structure):
        raise TypeError(f"xs holds a {type(strangers[0]).__name__}; expected tensors with time on axis 0")
    found = [x.shape[0] if x.dim() else None for x in xs] + ([] if length is None else [length])
    if not found:
        raise ValueError("give xs, or the number of steps as length")
    steps = found[-1]
    if not isinstance(steps, (int, torch.SymInt)) or steps < 0 or any([each != steps for each in found]):
        raise ValueError(f"xs and length must agree on a number of steps, but they give {found}")
    return steps


def _combined(join: Callable[[Any], Tensor], nests: Sequence[Any]) -> Any:
    tensors, structures = zip(*[flatten(nest) for nest in nests], strict=True)
    if strangers := others(structures[0]):
        raise TypeError(f"y holds a {type(strangers[0]).__name__}; expected tensors or None")
    if any(structure != structures[0] for structure in structures):
        raise ValueError("step must give a y of the same structure each time")
    return unflatten([join(ys) for ys in zip(*tensors, strict=True)], structures[0])


def with_rows(step: Step, xs: Any, length: int | None, lengths: Any, reset: Tensor | None) -> tuple[Step, Any]:
    """A step and xs that skip the steps past each row's length, and zero its carry where it is reset."""
    tensors, structure = flatten(xs)
    length, taken = _length(tensors, structure, length), None
    if reset is not None and (not isinstance(reset, Tensor) or reset.dim() != 2 or reset.shape[0] != length):
        raise ValueError(f"reset must be a tensor of shape [{length}, batch]")
    if lengths is not None:
        lengths = torch.as_tensor(lengths, device=tensors[0].device if tensors else None)
        if lengths.dim() != 1 or lengths.is_floating_point():
            raise ValueError(f"lengths is {lengths.dtype}{list(lengths.shape)}; expected an integer for each row")
        if route_of([lengths]) == DIRECT and ((lengths < 0) | (lengths > length)).any():
            raise ValueError(f"lengths run from {lengths.min()} to {lengths.max()}; expected 0 to {length}")
        taken = torch.arange(length, device=lengths.device)[:, None] < lengths
    return functools.partial(_step_by_rows, step), (xs, taken, reset if reset is None else reset != 0)


def _step_by_rows(step: Step, carry: Any, given: tuple[Any, Tensor | None, Tensor | None]) -> tuple[Any, Any]:
    x, taken, reset = given
    fresh = carry if reset is None else mapped(lambda old: _chosen(~reset, old, 0), carry)
    if taken is None:
        return step(fresh, x)
    # Padding may hold anything, and a NaN that came of it would reach the gradients. Few steps make one of a 1.
    new, y = step(fresh, mapped(lambda x: _chosen(taken, x, int(x.is_floating_point())), x))
    tensors, structure = flatten(new)
    kept = [_chosen(taken, new, old) for new, old in zip(tensors, flatten(carry)[0], strict=True)]
    return unflatten(kept, structure), mapped(lambda y: _chosen(taken, y, 0), y)


def _chosen(rows: Tensor, x: Tensor, otherwise: Any) -> Tensor:
    if x.shape[:1] != rows.shape:
        raise ValueError(
            f"lengths and reset are for {len(rows)} rows, so each tensor in the carry, x and y must have that many"
            f" along its first axis; one has shape {list(x.shape)}"
        )
    other = otherwise if isinstance(otherwise, Tensor) else x.new_full((), otherwise)
    return torch.where(rows[(..., *[None] * (x.dim() - 1))], x, other)

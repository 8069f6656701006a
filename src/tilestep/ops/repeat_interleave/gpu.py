"""`repeat_interleave` and its gradient, on tensors that are on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tilestep.language as ts
from tilestep.ops.repeat_interleave.arguments import Repeats, checked_shape
from tilestep.ops.repeat_interleave.cuda.schedule import add_gradient, add_repeat
from tilestep.ops.repeat_interleave.shapes import folded
from tilestep.runtime.arrays import is_on_gpu
from tilestep.runtime.cuda import CudaPlan, CudaProgram
from tilestep.runtime.cuda.device import OUR_TYPES, Device, declare, fill, layout, on_one_device, tensor_on
from tilestep.runtime.memo import PlanCache

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Unread(Repeats):
    """Counts that stay on the GPU, since their sum is given. Only their shape and type are looked at here."""

    def __init__(self, counts: Tensor, *rest: Any) -> None:
        dtype = OUR_TYPES.get(counts.dtype, np.complex64)
        super().__init__(np.empty(counts.shape, dtype), *rest)

    def exact_total(self) -> int:
        single = self.arrays[0].size == 1
        if self.total < 0 or (self.total and (not self.rows or (single and self.total % self.rows))):
            raise ValueError(f"output_size is {self.total}; no counts of this shape give that from {self.rows} rows")
        return self.total


class _Counts:
    """The repeats of a call, checked and on the device."""

    def __init__(self, device: Device, repeats: Any, shape: ts.Shape | None, axis: Any, total: Any) -> None:
        given = tensor_on(device, "repeats", repeats) if is_on_gpu(repeats) else None
        if given is not None and total is not None:
            self.repeats: Repeats = _Unread(given, shape, axis, total)
        else:  # the result's size is in the counts, so any that are on the GPU must be waited for
            self.repeats = Repeats(repeats if given is None else given.cpu().numpy(), shape, axis, total)
        self.repeats.explain()
        self.device = device
        self.tensors = [*map(device.upload, self.repeats.arrays)] if given is None else [given.reshape(-1)]

    def run(self, add: Callable[..., None], source: Tensor | None, result: Tensor) -> None:
        """`source` and `result` are [outer, rows, width]."""
        inputs = self.tensors if source is None else [source, *self.tensors]
        count, rows = self.repeats.count, self.repeats.rows

        def build() -> CudaPlan:
            program = CudaProgram(gpu=self.device.gpu)
            x = None if source is None else declare(program, "x", source)
            counts = declare(program, "repeats", self.tensors[0]) if count is None else count * bool(rows)
            add(program, x, counts, rows, program.output("y", result.shape, OUR_TYPES[result.dtype]))
            return CudaPlan(program, self.device)

        key = self.device, add, count, rows, layout(result), *map(layout, inputs)
        _plans.get(key, build).run(inputs, [result])


_plans: PlanCache[CudaPlan] = PlanCache()


def _folded(tensor: Tensor, axis: int | None) -> Tensor:
    """As real [outer, rows, width]. It is copied only if its strides allow no such view."""
    outer, rows, width = folded(tuple(tensor.shape), axis)
    if tensor.is_complex():
        return torch.view_as_real(tensor).reshape(outer, rows, 2 * width)
    return tensor.reshape(outer, rows, width)


def repeat_interleave(x: Any, repeats: Any, axis: Any, output_size: Any, out: Any = None) -> Any:
    device, tensors = on_one_device({"x": x})
    original, x = x, tensors["x"]
    if repeats is None:
        counts = _Counts(device, original, None, axis, output_size)
        narrow = x.dtype == torch.int32 and x.numel() <= 1 << 31
        result = device.empty(counts.repeats.shape, torch.int32 if narrow else torch.int64)
        counts.run(add_repeat, None, _folded(result, None))
    else:
        counts = _Counts(device, repeats, tuple(x.shape), axis, output_size)
        result = device.empty(counts.repeats.shape, x.dtype)
        source, target = (_folded(tensor, counts.repeats.axis) for tensor in (x, result))
        counts.run(add_repeat, source.view(_BITS[source.itemsize]), target.view(_BITS[source.itemsize]))
    return fill(device, out, (result,))[0]


class Gradient:
    """A call of `repeat_interleave_gradient`."""

    def __init__(self, grad: Any, repeats: Any, shape: Any, axis: Any, out: Any = None) -> None:
        device, tensors = on_one_device({"grad": grad})
        grad, self.shape, self.out = tensors["grad"], checked_shape(shape), out
        if OUR_TYPES.get(grad.dtype.to_real(), ts.bool_) not in ts.FLOATS:
            raise TypeError(f"grad has type {grad.dtype}; expected floats or complex numbers")
        along = Repeats(0, self.shape, axis, None).axis or 0
        total = grad.shape[along] if is_on_gpu(repeats) and along < grad.ndim else None
        self.grad, self.counts = grad, _Counts(device, repeats, self.shape, axis, total)
        if grad.shape != (expected := self.counts.repeats.shape):
            raise ValueError(f"grad has shape {tuple(grad.shape)}; expected {expected}, that of the result")

    def plan(self) -> Any:
        raise ValueError("grad is on a GPU; a plan of repeat_interleave can be held only for the CPU")

    def run(self) -> Any:
        device, axis = self.counts.device, self.counts.repeats.axis
        result = device.empty(self.shape, self.grad.dtype)
        self.counts.run(add_gradient, _folded(self.grad, axis), _folded(result, axis))
        return fill(device, self.out, (result,))[0]

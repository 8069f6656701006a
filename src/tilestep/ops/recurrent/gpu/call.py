"""One layer as an operator on a GPU's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

import tilestep.language as ts
from tilestep.ops.gpu_products import add_offsets
from tilestep.ops.recurrent.arguments import INDICES, explain_failure, gathered, packed_batch
from tilestep.ops.recurrent.call import Form, Operation
from tilestep.ops.recurrent.gpu.layer import Passes
from tilestep.ops.recurrent.rows import Rows
from tilestep.runtime.arrays import is_on_gpu
from tilestep.runtime.cuda import CudaPlan, CudaProgram
from tilestep.runtime.cuda_device import declare, fill, layout, on_one_device, overlap, tensor_on
from tilestep.runtime.kernel import kernel
from tilestep.runtime.memo import PlanCache

_CHECKED_AT_ONCE = 256


class GpuOperation(Operation):
    program: CudaProgram

    def __init__(self, program: CudaProgram, form: Form, packed: int | None = None) -> None:
        if form.recompute:
            raise ValueError("recompute is set; a GPU always keeps the whole tape")
        before = len(program.launches)
        super().__init__(program, form, packed)
        del program.launches[before:]  # the CPU's serial sort by length: here, each sequence keeps its place
        steps, batch = self.batch.rows[:2]
        lengths, offsets = self.buffers.get("lengths"), None
        if lengths:
            if lengths.dtype.kind not in "iu":
                raise TypeError(f"lengths has type {lengths.dtype}; expected integers")
            program.launch(_check_lengths, ts.cdiv(batch, _CHECKED_AT_ONCE), lengths, steps)
        if packed is not None:
            complaint = "batch_sizes must add up to the number of rows of x"
            offsets = add_offsets(program, self.buffers["batch_sizes"], self.buffers["x"].shape[0], complaint)
        self.batch.rows = Rows(steps, batch, lengths, None, offsets)

    def training(self) -> Passes:
        return Passes(self.program, self.layer, self.batch.x, self.batch.rows, self.initial, self.extras, False)

    def add_inference(self) -> None:
        self.training().add_forward(self._results(), None)


@kernel(checked=False)
def _check_lengths(lengths: ts.Tensor, steps: ts.Tile) -> None:
    own = lengths[ts.span(ts.worker() * _CHECKED_AT_ONCE, _CHECKED_AT_ONCE)].astype(ts.int64)
    ts.check((own >= 0) & (own <= steps), "lengths must lie between 0 and the number of steps", ValueError)


_plans: PlanCache[CudaPlan] = PlanCache()


def planned(
    form: Form, given: Mapping[str, Any], phase: str, *details: Any, tf32: bool = False
) -> tuple[CudaPlan, list[Tensor]]:
    """The plan for `Operation.add_<phase>`, and its inputs. Lengths and batch sizes on the CPU are checked at once."""
    if "x" not in given:
        raise TypeError("x is None; expected an array")
    if is_on_gpu(given.get("batch_sizes")):
        raise ValueError("batch_sizes is on a GPU; expected it on the CPU, where a PackedSequence keeps it")
    host = gathered({name: given[name] for name in INDICES if name in given and not is_on_gpu(given[name])})
    device, tensors = on_one_device({name: value for name, value in given.items() if name not in host})
    shape = tensors["x"].shape
    packed = packed_batch(host | {"x": np.broadcast_to(0, shape)})
    tensors = {name: device.upload(host[name]) if name in host else tensors[name] for name in given}

    def build() -> CudaPlan:
        program = CudaProgram(gpu=device.gpu._replace(tf32=tf32))
        for name, tensor in tensors.items():
            declare(program, name, tensor)
        operation = GpuOperation(program, form, packed)
        if phase == "backward":  # PyTorch's compiler sizes the tape by a formula, with room to spare
            operation.buffers["tape"] = operation.buffers["tape"].view(slice(operation.training().tape_size))
        getattr(operation, f"add_{phase}")(*details)
        return CudaPlan(program, device)

    plan = _plans.get((device, tf32, form, phase, details, packed, *tensors, *map(layout, tensors.values())), build)
    explain_failure(host, shape[form.batch_first and len(shape) == 3])
    return plan, list(tensors.values())


def run(form: Form, given: Mapping[str, Any], phase: str, *details: Any, out: Any = None) -> tuple[Any, ...]:
    """`out` is None, a tensor for the first result, or a tuple for the leading ones."""
    plan, inputs = planned(form, given, phase, *details)
    if phase != "forward" or out is None:
        return fill(plan.device, out, plan.run(inputs))
    initial = {f"{state}0" for state in form.cell.states}
    for target in out if isinstance(out, tuple | list) else [out]:
        for name, tensor in zip(given, inputs, strict=True):
            if target is not None and name not in initial and overlap(tensor_on(plan.device, "out", target), tensor):
                raise ValueError(f"out may share memory with {name}, which the backward pass reads again")
    *results, tape = plan.run(inputs)
    return *fill(plan.device, out, tuple(results)), tape

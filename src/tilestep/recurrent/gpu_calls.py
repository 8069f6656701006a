"""A recurrence on a GPU's tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import tilestep.language as ts
from tilestep.ops.recurrent import INDICES, UnsupportedOnGpu, gathered
from tilestep.ops.recurrent.cuda.schedule import Choice
from tilestep.recurrent.recurrence import Recurrence, refusal_off_cpu
from tilestep.runtime.arrays import is_on_gpu
from tilestep.runtime.cuda import CudaPlan, CudaProgram
from tilestep.runtime.cuda.device import Device, declare, fill, layout, on_one_device, overlap, tensor_on
from tilestep.runtime.memo import PlanCache

_KEEPS_THE_TAPE = "recompute is set; a GPU always keeps the whole tape"


def gpu_plan(
    recurrence: Recurrence, given: Mapping[str, Any], phase: str, wanted: tuple[str, ...] = (), tf32: bool = False
) -> tuple[CudaPlan, list[Tensor]]:
    """The plan for `Recurrence.add_phase`, and its inputs. Lengths and batch sizes on the CPU are checked at once."""
    if recurrence.recompute:
        raise UnsupportedOnGpu(_KEEPS_THE_TAPE)
    if is_on_gpu(given.get("batch_sizes")):
        raise ValueError("batch_sizes is on a GPU; expected it on the CPU, where a PackedSequence keeps it")
    host = gathered({name: given[name] for name in INDICES if name in given and not is_on_gpu(given[name])})
    device, tensors = on_one_device({name: value for name, value in given.items() if name not in host})
    recurrence = recurrence.with_indices(tensors["x"].shape if "x" in tensors else (), **host)
    tensors = {name: device.upload(host[name]) if name in host else tensors[name] for name in given}

    def program_for(shared_bytes: int) -> CudaProgram:
        program = CudaProgram(gpu=device.gpu._replace(shared_bytes=shared_bytes, tf32=tf32))
        for name, tensor in tensors.items():
            declare(program, name, tensor)
        recurrence.add_phase(program, phase, wanted)
        return program

    memo = recurrence.cell.memo
    plans: PlanCache[CudaPlan | str] = memo[CudaPlan] if CudaPlan in memo else memo.setdefault(CudaPlan, PlanCache())
    key = device, tf32, recurrence, phase, wanted, *tensors, *map(layout, tensors.values())
    plan = plans.get(key, lambda: first_that_fits(device, program_for))
    if isinstance(plan, str):
        raise UnsupportedOnGpu(plan)
    return plan, list(tensors.values())


def first_that_fits(device: Device, program_for: Callable[[int], CudaProgram]) -> CudaPlan | str:
    """A plan whose kernels all compile, or else the reason why there is none.

    A schedule only estimates the shared memory that Triton will take. If that is too much, it is offered less.
    """
    for divisor in (1, 2, 4):
        program = program_for(device.gpu.shared_bytes // divisor)
        aligned = [0] * (2 + len(program.inputs + program.outputs))  # as PyTorch allocates
        try:
            plan = CudaPlan(program, device)
            with device.current():
                for step in plan.steps:
                    device.launcher(step.kernel, step.divisors(aligned), step.blocks)
        except ts.KernelError as error:
            reason = str(error)
        else:
            return plan
    return reason


def gpu_refusal(recurrence: Recurrence, tensors: Mapping[str, Tensor], tf32: bool = False) -> str | None:
    """Why the forward or the backward pass cannot run where these tensors are, if so. This compiles nothing."""
    if recurrence.recompute:
        return _KEEPS_THE_TAPE
    try:
        gpu = on_one_device({"x": tensors["x"]})[0].gpu._replace(tf32=tf32)
    except ValueError as error:  # not NVIDIA's, or too old
        return str(error)
    program = CudaProgram()
    recurrence = recurrence.with_indices(tensors["x"].shape, batch_sizes=tensors.get("batch_sizes"))
    signature = recurrence.check({name: declare(program, name, tensor) for name, tensor in tensors.items()})
    if reason := refusal_off_cpu(signature):
        return reason
    try:
        for backward in (False, True)[: 1 + torch.is_grad_enabled()]:
            Choice(
                gpu, signature.cell, signature.dtype, max(1, signature.batch), recurrence.directions, backward
            ).best()
    except UnsupportedOnGpu as error:
        return str(error)
    return None


def run(
    recurrence: Recurrence, given: Mapping[str, Any], phase: str, wanted: tuple[str, ...] = (), out: Any = None
) -> tuple[Any, ...]:
    """`out` is None, a tensor for the first result, or a tuple for the leading ones."""
    plan, inputs = gpu_plan(recurrence, given, phase, wanted)
    if phase != "forward" or out is None:
        return fill(plan.device, out, plan.run(inputs))
    initial = {f"{state}0" for state in recurrence.cell.states}
    for target in out if isinstance(out, tuple | list) else [out]:
        for name, tensor in zip(given, inputs, strict=True):
            if target is not None and name not in initial and overlap(tensor_on(plan.device, "out", target), tensor):
                raise ValueError(f"out may share memory with {name}, which the backward pass reads again")
    *results, tape = plan.run(inputs)
    return *fill(plan.device, out, tuple(results)), tape

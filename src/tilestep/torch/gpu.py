"""CUDA tensors. The operators choose their own schedules for a GPU, so whole calls are handed to them."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep import recurrent
from tilestep.ops.recurrent import UnsupportedOnGpu
from tilestep.recurrent import Recurrence
from tilestep.runtime.cuda import device as cuda_device
from tilestep.torch import internals
from tilestep.torch.plans import TORCH_TYPES, refuse_freed
from tilestep.torch.tapes import Allocate

forced = False


def force_gpu_kernels(enabled: bool = True) -> None:
    """Runs recurrent layers and `repeat_interleave` on tilestep's kernels for CUDA tensors too, where they can.

    By default these are left to PyTorch and cuDNN, as tilestep's kernels have not been run on a GPU.
    """
    global forced
    if enabled and (torch.version.hip or not importlib.util.find_spec("triton")):
        raise ModuleNotFoundError("tilestep's GPU kernels need Triton and an NVIDIA GPU; install tilestep[cuda]")
    forced = bool(enabled)


@internals.constant_to_dynamo
def _has_back_end(place: torch.device) -> bool:
    try:
        cuda_device.device_at(place)
    except ValueError:  # it is too old
        return False
    return True


def is_left_to_pytorch(x: Tensor) -> bool:
    return x.is_cuda and not (forced and _has_back_end(x.device))


def refuses(recurrence: Recurrence, given: Mapping[str, Tensor], tf32_switch: str) -> bool:
    """Whether these are CUDA tensors that the back end is known, before any compiling, not to run."""
    x = given["x"]
    return x.is_cuda and recurrent.gpu_refusal(recurrence, given, tf32=_allows_tf32(tf32_switch, x)) is not None


def _allows_tf32(switch: str, x: Tensor) -> bool:
    switches: dict[str, Any] = {"cudnn": torch.backends.cudnn.rnn, "matmul": torch.backends.cuda.matmul}
    return x.dtype == torch.float32 and (switch == "autocast" or switches[switch].fp32_precision == "tf32")


def run_phase(
    recurrence: Recurrence,
    phase: str,
    names: tuple[str, ...],
    wanted: tuple[str, ...],
    tf32_switch: str,
    new_tape: Allocate,
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    if is_left_to_pytorch(tensors[0]):
        raise UnsupportedOnGpu("its kernels are not forced, or it is too old")
    refuse_freed(given := dict(zip(names, tensors, strict=True)))
    plan, inputs = recurrent.gpu_plan(recurrence, given, phase, wanted, tf32=_allows_tf32(tf32_switch, given["x"]))
    outputs: list[Tensor | None] = [None] * len(plan.program.outputs)
    if phase == "forward":
        tape = plan.program.outputs[-1]
        outputs[-1] = new_tape(tape.size, dtype=TORCH_TYPES[tape.dtype], device=plan.device.place)
    return list(plan.run(inputs, outputs))


def repeat_rows(x: Tensor, counts: Tensor | None, axis: int, size: Any, summed: bool) -> Tensor:
    from tilestep.ops.repeat_interleave import gpu

    refuse_freed({"input": x})
    few, many = (size, x.shape[axis]) if summed else (x.shape[axis], size)
    repeats = many // max(1, few) if counts is None else counts
    if summed:
        return gpu.Gradient(x, repeats, (*x.shape[:axis], size, *x.shape[axis + 1 :]), axis).run()
    return gpu.repeat_interleave(x, repeats, axis, size)

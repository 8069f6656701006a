"""CUDA tensors. The operators choose their own schedules for a GPU, so whole calls are handed to them."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilestep.ops.recurrent import Form

AVAILABLE = torch.version.hip is None and importlib.util.find_spec("triton") is not None
forced = False


def force_gpu_kernels(enabled: bool = True) -> None:
    """Runs the built-in layers and `repeat_interleave` on tilestep's kernels for CUDA tensors too.

    By default these are left to PyTorch and cuDNN, as tilestep's have not been measured against them.
    """
    global forced
    if enabled and not AVAILABLE:
        raise ModuleNotFoundError("tilestep's GPU kernels need Triton and an NVIDIA GPU; install tilestep[cuda]")
    forced = bool(enabled)


def run_phase(
    phase: str, form: Form, given: Mapping[str, Tensor], details: tuple[Any, ...], new_tape: Callable[..., Tensor]
) -> list[Tensor]:
    from tilestep.ops.recurrent.gpu.call import planned
    from tilestep.runtime.cuda.device import TORCH_TYPES

    switch: Any = torch.backends.cudnn.rnn
    tf32 = given["x"].dtype == torch.float32 and switch.fp32_precision == "tf32"
    plan, inputs = planned(form, given, phase, *details, tf32=tf32)
    outputs: list[Tensor | None] = [None] * len(plan.program.outputs)
    if phase == "forward":
        tape = plan.program.outputs[-1]
        outputs[-1] = new_tape(tape.size, TORCH_TYPES[tape.dtype], plan.device.place)
    return list(plan.run(inputs, outputs))


def repeat_rows(x: Tensor, counts: Tensor | None, axis: int, size: Any, summed: bool) -> Tensor:
    from tilestep.ops.repeat_interleave import gpu

    few, many = (size, x.shape[axis]) if summed else (x.shape[axis], size)
    repeats = many // max(1, few) if counts is None else counts
    if summed:
        return gpu.Gradient(x, repeats, (*x.shape[:axis], size, *x.shape[axis + 1 :]), axis).run()
    return gpu.repeat_interleave(x, repeats, axis, size)

"""Where a program is planned and run for a device. A GPU has schedules of its own, and goes through `gpu`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep.runtime.arrays import view_of
from tilestep.runtime.memo import is_interpreting
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Program
from tilestep.runtime.threads import borrow_openmp, get_num_threads

Runner = Callable[[Sequence[Tensor]], object]
"""Takes a program's inputs and then its outputs, which are known to have the layouts that it declares."""


class BackEnd(NamedTuple):
    new_program: Callable[[torch.device], Program]
    runner: Callable[[Program, torch.device], Runner]


def _cpu_program(device: torch.device) -> Program:
    return Program(threads=min(get_num_threads(), torch.get_num_threads()))


def _cpu_runner(program: Program, device: torch.device) -> Runner:
    plan = Plan(program, hosted=True)
    if is_interpreting():
        return lambda tensors: plan.entry(*[view_of(tensor, "a tensor") for tensor in tensors])

    def run(tensors: Sequence[Tensor]) -> object:
        addresses = [*map(Tensor.data_ptr, tensors)]
        if 0 in addresses and any(t.numel() and not t.data_ptr() for t in tensors):
            raise RuntimeError("a tensor has elements but no memory: its storage was freed")
        return plan.finish(plan.entry(*addresses))

    return run


BACK_ENDS = {"cpu": BackEnd(_cpu_program, _cpu_runner)}

# A look-up in PyTorch's extension reaches the libraries that it links. Not every build links GNU's OpenMP interface.
if hasattr(_extension := ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
    borrow_openmp(_extension)

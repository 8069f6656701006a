"""A program made ready to run on a GPU. A run only queues work on the current stream, so a graph can capture it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from tilestep.backends.cuda.emit import Word
from tilestep.backends.cuda.lower import COUNTER_WORDS, Lowered, lower
from tilestep.backends.cuda.memory import ALIGNMENT
from tilestep.backends.cuda.target import H100, Gpu
from tilestep.runtime.arrays import Array
from tilestep.runtime.cuda.device import (
    CODE_BITS,
    TORCH_TYPES,
    Device,
    Launcher,
    layout,
    tensor_on,
)
from tilestep.runtime.encoding import bits_of
from tilestep.runtime.memo import is_interpreting
from tilestep.runtime.placement import place
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Buffer, Launch, Program

MAX_BLOCKS = (1 << 31) - 1
_LINE = 8 * COUNTER_WORDS
_NOTHING, _WORKSPACE, _FIRST_TENSOR = range(3)  # what a word is an offset from
_lowered = lru_cache(256)(lower)


@dataclass(eq=False)
class CudaProgram(Program):
    device = "cuda"
    gpu: Gpu = H100  # steers the choice of schedules


class Step(NamedTuple):
    kernel: Lowered
    blocks: int
    words: list[tuple[int, int]]  # (base, offset)

    def divisors(self, bases: Sequence[int]) -> tuple[int, ...]:
        """What lets Triton use wide accesses: the alignment of addresses, strides and extents."""
        return tuple(
            math.gcd(bases[base] + offset, ALIGNMENT) if word.hints_alignment else 1
            for word, (base, offset) in zip(self.kernel.words, self.words, strict=True)
        )


class CudaPlan:
    """Call it with the program's inputs, in order, to get its outputs. Printing it says why it was chosen.

    The workspace holds the temporaries, the blocks' scratch, and then what must start as zero: the status of the run
    and the counters of the barriers.
    """

    def __init__(self, program: CudaProgram, device: Device) -> None:
        if program.jumps:
            raise ValueError("a program for a GPU cannot branch or loop between its launches")
        self.program, self.device, self._placement = program, device, place(program)
        self._buffers = program.inputs + program.outputs
        self._bases = {buffer.allocation: _FIRST_TENSOR + i for i, buffer in enumerate(self._buffers)}
        kernels, guarded = [], False
        for launch in program.launches:
            kernels.append(_lowered(launch.function, program.gpu, guarded))
            guarded |= bool(kernels[-1].fallible)
        arenas = [k.arena_bytes * math.prod(launch.grid) for k, launch in zip(kernels, program.launches, strict=True)]
        self._zeroed_from = self._placement.nbytes + -(-max(arenas, default=0) // _LINE) * _LINE
        has_status = any(word.role == "status" for kernel in kernels for word in kernel.words)
        self.workspace_bytes = self._zeroed_from + _LINE * has_status
        self.steps = [self._step(i + 1, *pair) for i, pair in enumerate(zip(program.launches, kernels, strict=True))]
        self._launchers: dict[tuple[int, ...], list[Launcher]] = {}

    def _step(self, number: int, launch: Launch, kernel: Lowered) -> Step:
        blocks, name, processors = math.prod(launch.grid), launch.function.name, self.program.gpu.processors
        if blocks > MAX_BLOCKS:
            raise ValueError(f"{name} has {blocks:,} workers; the limit on a GPU is {MAX_BLOCKS:,}")
        if kernel.cooperative and blocks > processors:
            raise ValueError(
                f"{name} has barriers and {blocks} workers, which must all run at once; this GPU is sure to hold "
                f"{processors}"
            )
        of_launch = {
            "arena": (_WORKSPACE, self._placement.nbytes),
            "status": (_WORKSPACE, self._zeroed_from),
            "counters": (_WORKSPACE, self.workspace_bytes),
            "report": (_NOTHING, self.device.report.data_ptr()),
            "code": (_NOTHING, (number << CODE_BITS) + self.device.failure_codes(kernel)),
        }
        self.workspace_bytes += kernel.cooperative * blocks // launch.gang * _LINE
        return Step(kernel, blocks, [of_launch.get(word.role) or self._word(word, launch) for word in kernel.words])

    def _word(self, word: Word, launch: Launch) -> tuple[int, int]:
        if word.role == "grid":
            return _NOTHING, launch.grid[word.axis]
        arg = launch.args[word.argument]
        if word.role == "bits":
            return _NOTHING, bits_of(arg)
        if word.role != "address":
            return _NOTHING, (arg.strides if word.role == "stride" else arg.shape)[word.axis]
        if arg.allocation.kind == "constant":
            raise ValueError("a program for a GPU cannot hold a constant array; make it an input")
        return self._bases.get(arg.allocation, _WORKSPACE), self._placement.starts.get(arg.allocation, 0) + arg.offset

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        names = [buffer.allocation.name for buffer in self.program.inputs]
        if len(inputs) != len(names):
            raise TypeError(f"the plan takes ({', '.join(names)}), but {len(inputs)} tensors were given")
        tensors = [tensor_on(self.device, *pair) for pair in zip(names, inputs, strict=True)]
        for name, tensor, buffer in zip(names, tensors, self.program.inputs, strict=True):
            if layout(tensor) != (wanted := (TORCH_TYPES[buffer.dtype], buffer.shape, buffer.strides)):
                raise ValueError(f"{name} has type, shape and strides {layout(tensor)}; the plan was made for {wanted}")
        return self.run(tensors)

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None] = ()) -> tuple[Tensor, ...]:
        """Takes the tensors' layouts on trust. Outputs that are not given are allocated."""
        device, declared = self.device, self.program.outputs
        device.raise_failure()
        results = [
            device.empty(buffer.shape, TORCH_TYPES[buffer.dtype]) if given is None else given
            for buffer, given in zip(declared, [*outputs, *[None] * len(declared)], strict=False)
        ]
        tensors = [*inputs, *results]
        if is_interpreting():
            self._interpret(tensors)
            return tuple(results)
        addresses = [tensor.data_ptr() for tensor in tensors]
        for address, buffer in zip(addresses, self._buffers, strict=True):
            if (not address or address % buffer.dtype.itemsize) and buffer.size:
                raise ValueError(f"{buffer.allocation.name} is at address {address:#x}, where no {buffer.dtype} can be")
        with device.current() as stream:
            # PyTorch gives this memory out again only to later work on the same stream.
            workspace = device.empty((self.workspace_bytes,), torch.uint8)
            if self.workspace_bytes > self._zeroed_from:
                workspace[self._zeroed_from :].zero_()
            bases = [0, workspace.data_ptr(), *addresses]
            for step, launcher in zip(self.steps, self._ready(bases), strict=True):
                launcher(*[bases[base] + offset for base, offset in step.words], stream=stream)
        return tuple(results)

    def _ready(self, bases: list[int]) -> list[Launcher]:
        key = tuple([base % ALIGNMENT for base in bases])
        if key not in self._launchers:
            self._launchers[key] = [self.device.launcher(s.kernel, s.divisors(key), s.blocks) for s in self.steps]
        return self._launchers[key]

    def _interpret(self, tensors: list[Tensor]) -> None:
        """On our own interpreter, over a copy of each storage."""
        storages = [tensor.untyped_storage() for tensor in tensors]
        copies = {storage.data_ptr(): storage.cpu() for storage in storages}

        def array(tensor: Tensor, buffer: Buffer) -> Array:
            copy = torch.empty(0, dtype=torch.uint8, device="cpu").set_(copies[tensor.untyped_storage().data_ptr()])
            start = copy.numpy()[tensor.storage_offset() * tensor.element_size() :][: buffer.dtype.itemsize]
            strides = [stride * buffer.dtype.itemsize for stride in buffer.strides]
            return as_strided(start.view(buffer.dtype), buffer.shape, strides).view(buffer.dtype)

        arrays, count = list(map(array, tensors, self._buffers)), len(self.program.inputs)
        Plan(self.program)(*arrays[:count], out=arrays[count:])
        for storage, buffer in zip(storages, self._buffers, strict=True):
            if buffer.allocation.written:
                storage.copy_(copies[storage.data_ptr()])

    def __str__(self) -> str:
        lines = [f"{b.allocation.kind} {b.allocation.name}: {b.dtype}{list(b.shape)}" for b in self._buffers]
        summary = f"workspace: {self.workspace_bytes:,} bytes on {self.device.place} in {len(self.steps)} launch(es)"
        return "\n".join([*lines, summary, *self.program.notes])

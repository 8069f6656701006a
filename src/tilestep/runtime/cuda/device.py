"""A GPU and its tensors. PyTorch provides the memory and the current stream, and Triton the launcher."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilestep.backends.cuda.lower import Lowered
from tilestep.backends.cuda.target import Gpu
from tilestep.backends.interpreter.run import failure
from tilestep.ir import types as t
from tilestep.ir.nodes import Op
from tilestep.ir.source import KernelError
from tilestep.runtime.arrays import Array, check_storage, is_on_gpu
from tilestep.runtime.program import Buffer, Program

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in t.DTYPES}
OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
CODE_BITS = 32  # a failure's code is its launch's number, from 1, and then so many bits that say what failed
_UPLOADS_KEPT, _UPLOAD_BYTES_KEPT = 1024, 64 << 20  # for a capture to use, besides the latest

Launcher = Callable[..., None]
"""Takes the words of a launch, and `stream=`."""


class Device:
    def __init__(self, place: torch.device) -> None:
        self.place, self.gpu = place, self._describe(place)
        self.report = self._pinned(np.zeros(1, np.int64))
        """Where kernels say that they have failed. It is host memory, so reading it waits for nothing."""
        self._reported = self.report.numpy()
        self._fallible: list[Op] = []
        self._first_codes: dict[Op, int] = {}
        self._lock = threading.Lock()
        self._compiled: dict[Any, Any] = {}
        self._uploads: OrderedDict[Any, Tensor] = OrderedDict()
        self._upload_bytes = 0
        self._captured: list[Tensor] = []
        _devices.add(self)

    def _describe(self, place: torch.device) -> Gpu:
        if torch.version.hip:
            raise ValueError(f"{place} is an AMD GPU; expected one of NVIDIA's")
        found: Any = torch.cuda.get_device_properties(place)
        if found.major < 8:
            raise ValueError(f"{found.name} has compute capability {found.major}.{found.minor}; expected 8.0 or later")
        return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)

    def _pinned(self, array: Array) -> Tensor:
        return torch.from_numpy(array).pin_memory()

    def _capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @contextmanager
    def current(self) -> Iterator[int]:
        """Makes this the current device, which is where Triton loads and launches. Gives its current stream."""
        with torch.cuda.device(self.place):
            yield torch.cuda.current_stream().cuda_stream

    def wait(self) -> None:
        torch.cuda.synchronize(self.place)

    def empty(self, shape: t.Shape, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def launcher(self, kernel: Lowered, divisors: tuple[int, ...], blocks: int) -> Launcher:
        from tilestep.backends.cuda import machine  # here, so that a missing Triton is an error only when it is needed

        key = kernel.source, kernel.words, kernel.warps, kernel.flush_subnormals, divisors  # types are in the words
        if key not in self._compiled:
            self._compiled[key] = machine.compiled(kernel, divisors, self.gpu.capability)
        needed = self._compiled[key].metadata.shared
        if needed > self.gpu.shared_bytes:
            raise KernelError(
                f"{kernel.name} needs {needed:,} bytes of shared memory, and a block has {self.gpu.shared_bytes:,}; "
                "use smaller tiles"
            )
        return self._compiled[key][blocks, 1, 1]

    def upload(self, array: Array) -> Tensor:
        """A copy of a small array, queued on the current stream. A graph gets the copy that its warm-up run made."""
        array = np.array(array, order="C")
        key = array.dtype, array.shape, array.tobytes()
        with self.current(), self._lock:
            if not self._capturing():
                self._keep(key, self._pinned(array).to(self.place, non_blocking=True))
            elif key in self._uploads:
                self._captured.append(self._uploads[key])
            else:
                raise RuntimeError("lengths or counts on the CPU are new to this capture; run the same call before it")
            return self._uploads[key]

    def _keep(self, key: Any, copy: Tensor) -> None:
        while len(self._uploads) > _UPLOADS_KEPT or self._upload_bytes > _UPLOAD_BYTES_KEPT:
            self._upload_bytes -= self._uploads.popitem(last=False)[1].nbytes
        if self._uploads.pop(key, None) is None:
            self._upload_bytes += copy.nbytes
        self._uploads[key] = copy

    def failure_codes(self, kernel: Lowered) -> int:
        """The number from which the kernel's failures are counted."""
        with self._lock:
            if kernel.fallible and kernel.fallible[0] not in self._first_codes:
                self._first_codes[kernel.fallible[0]] = len(self._fallible)
                self._fallible += kernel.fallible
        return self._first_codes[kernel.fallible[0]] if kernel.fallible else 0

    def raise_failure(self) -> None:
        """Raises the error of a launch that has failed since this was last called, if one has."""
        if code := int(self._reported[0]):
            with self.current():
                if not self._capturing():
                    self.wait()  # or blocks that are still running would report it again
            self._reported[0] = 0
            error = failure(self._fallible[code % (1 << CODE_BITS) - 1])
            error.add_note(f"This comes from an earlier call on {self.place}, whose results are undefined.")
            raise error


_devices: weakref.WeakSet[Device] = weakref.WeakSet()


@cache
def device_at(place: torch.device) -> Device:
    return Device(place)


def synchronize() -> None:
    """Waits for each GPU that tilestep has used, and raises the error of any check that failed on it."""
    for device in list(_devices):
        device.wait()
        device.raise_failure()


def as_tensor(value: Any) -> Tensor:
    """Shares the memory. Another library's tensor is handed over to PyTorch's current stream."""
    return value.detach().resolve_conj().resolve_neg() if isinstance(value, Tensor) else torch.from_dlpack(value)


def tensor_on(device: Device, name: str, value: Any) -> Tensor:
    tensor = as_tensor(value) if is_on_gpu(value) else None
    if tensor is None or tensor.device != device.place:
        found = getattr(value, "device", "the CPU")
        raise ValueError(f"{name} is on {found}; expected {device.place}, where the call runs")
    check_storage(tensor, name)
    return tensor


def on_one_device(given: Mapping[str, Any]) -> tuple[Device, dict[str, Tensor]]:
    """The GPU of the first of `given` that is on one, where all must be."""
    first = next(filter(is_on_gpu, given.values()), None)
    if first is None:
        raise ValueError(f"{next(iter(given))} is on the CPU, but another argument is on a GPU")
    device = device_at((first if isinstance(first, Tensor) else as_tensor(first)).device)
    return device, {name: tensor_on(device, name, value) for name, value in given.items()}


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the stretches of memory that they span meet."""

    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return a.numel() > 0 and b.numel() > 0 and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """What a plan is specific to."""
    return tensor.dtype, tensor.shape, tensor.stride()


def declare(program: Program, name: str, tensor: Tensor) -> Buffer:
    if tensor.dtype not in OUR_TYPES:
        raise TypeError(f"{name} has type {tensor.dtype}; expected bools, integers or floats")
    return program.input(name, tensor.shape, OUR_TYPES[tensor.dtype], tensor.stride())


def fill(device: Device, out: Any, results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Copies an operator's leading results to `out`, which may therefore have any strides and overlap the inputs."""
    given = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if len(given) > len(results):
        raise ValueError(f"out has {len(given)} arrays; expected at most {len(results)}")
    pairs = [(target, result) for target, result in zip(given, results, strict=False) if target is not None]
    for target, result in pairs:
        if layout(found := tensor_on(device, "out", target))[:2] != layout(result)[:2]:
            raise ValueError(f"out is {found.dtype}{list(found.shape)}; expected {result.dtype}{list(result.shape)}")
    for target, result in pairs:
        (target.detach() if isinstance(target, Tensor) else as_tensor(target)).copy_(result)
    return tuple(r if t is None else t for r, t in zip(results, [*given, *[None] * len(results)], strict=False))

"""A GPU made of Triton's interpreter. Its tensors are PyTorch's on the CPU, which say that they are on a GPU.

The interpreter runs blocks one after another, so a barrier could never complete. Here a kernel is made a generator
that yields where it spins, and the blocks take turns: the barrier's own code runs too.
"""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
import triton.language as tl
from language.programs import Generator, kernel_of
from triton.runtime import interpreter

import tilestep as ts
from tilestep.backends.cuda import machine
from tilestep.backends.cuda.lower import SPIN
from tilestep.backends.cuda.target import H100
from tilestep.ir import types as t
from tilestep.runtime.cuda import CudaProgram
from tilestep.runtime.cuda.device import Device


class Pretended(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __dlpack_device__(self):
        return 2, 0


class _Mended(interpreter.InterpreterBuilder):
    """Where the interpreter departs from what Triton compiles."""

    def binary_op(self, left, right, op):
        """It labels a comparison with its operands' type, and then broadcasts it as that."""
        result = super().binary_op(left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def cast_impl(self, source, type):
        """It keeps bfloat16 as bits, which it rounds wrongly and multiplies as integers."""
        if type.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(t.bfloat16).view(np.uint16), tl.bfloat16)
        return super().cast_impl(self._widened(source), type)

    def create_dot(self, a, b, total, precision, *rest):
        """It multiplies all of float32's bits, where a tensor core ignores the low 13."""
        if precision.name == "TF32":
            a, b = (interpreter.TensorHandle((x.data.view(np.int32) & -8192).view(np.float32), x.dtype) for x in (a, b))
        return super().create_dot(self._widened(a), self._widened(b), total, precision, *rest)

    def create_atomic_rmw(self, operation, *rest):
        """That of Triton 3.7 takes each array's memory for its elements in order, whatever its strides."""
        *arrays, semantics, scope = rest
        dense = [interpreter.TensorHandle(np.array(x.data, order="C"), x.dtype) for x in arrays]
        return super().create_atomic_rmw(operation, *dense, semantics, scope)

    def _widened(self, x):
        wide = x.dtype.scalar == tl.bfloat16
        return interpreter.TensorHandle(x.data.view(t.bfloat16).astype(np.float32), tl.float32) if wide else x


interpreter.interpreter_builder.__class__ = _Mended


@cache
def _generator(name, source):
    return machine.python_function(name, source.replace(SPIN, "yield arrivals") + "    yield\n")


def interpret(kernel, divisors, blocks, words):
    assert all(word % divisor == 0 for word, divisor in zip(words, divisors, strict=True))
    types = [tl.str_to_ty(machine.type_name(word), None) for word in kernel.words]
    arrays = [
        np.array([word], np.uint64 if type.is_ptr() else np.int64) for word, type in zip(words, types, strict=True)
    ]
    args = [tl.tensor(interpreter.TensorHandle(array, type), type) for array, type in zip(arrays, types, strict=True)]
    waiting, started = {}, []

    def advance(run):
        """Whether it got anywhere."""
        before, goal = waiting.pop(run, None), next(run, None)
        if goal is not None:
            waiting[run] = goal.handle.data.item()
        return goal is None or waiting[run] != before

    def block():
        started.append(_generator(kernel.name, kernel.source)(*args))
        advance(started[-1])
        while len(started) == blocks and waiting:
            assert any([advance(run) for run in list(waiting)]), "deadlock"

    with np.errstate(all="ignore"):
        interpreter.GridExecutor(block, [], (blocks,))()


class Emulated(Device):
    def __init__(self, gpu=H100):
        self._given, self.capturing, self.launched = gpu, False, []
        super().__init__(torch.device("cpu"))

    def _describe(self, place):
        return self._given

    def _pinned(self, array):
        return torch.from_numpy(array)

    def _capturing(self):
        return self.capturing

    @contextmanager
    def current(self):
        yield 0

    def wait(self):
        pass

    def empty(self, shape, dtype):
        """Full of NaN, as far as types allow."""
        tensor = super().empty(shape, dtype)
        tensor.untyped_storage().fill_(0xFF if dtype != torch.bool else 1)
        return tensor.as_subclass(Pretended)

    def launcher(self, kernel, divisors, blocks):
        def launch(*words, stream):
            self.launched.append((kernel, divisors))
            interpret(kernel, divisors, blocks, words)

        return launch


def tensor_of(array):
    """Shares the memory."""
    if array.dtype == t.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def array_of(tensor):
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(t.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def generated(seed):
    """A program of one launch, the memory that it works on, and each argument as (which memory, a view of it)."""
    source = Generator(seed)
    memory = [array.copy() for array, _ in source.memory] + [np.array(source.run_time)]
    views = [(-1, memory[-1]), *((base, view(memory[base])) for base, view in source.views.values())]
    program = CudaProgram(aliased=len(views) > len(memory))
    buffers = [program.input_like(f"t{i}", view) for i, (_, view) in enumerate(views)]
    program.launch(kernel_of(source, seed), 1, *buffers)
    return program, memory, views, source.source


@contextmanager
def within_limits():
    """Skips a generated program that is past one of a GPU's stated limits."""
    try:
        yield
    except ts.KernelError as error:
        assert any(limit in error.message for limit in ("no atomic addition", "a tile holds", "of shared memory"))
        pytest.skip(error.message)

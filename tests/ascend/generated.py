"""The language's random kernels, made small enough for the chip's buffers."""

import linecache
import math

import numpy as np
from language import programs

import tilestep as ts
from tilestep.ir.types import DTYPES
from tilestep.runtime.program import element_strides

TYPES = [dtype for dtype in DTYPES if dtype != ts.float64]


class Generator(programs.Generator):
    """Without what an NPU refuses: float64, and products of integers."""

    def __setattr__(self, name, value):
        if name == "dtypes":
            value = [dtype if dtype in TYPES else ts.float16 for dtype in value]
        super().__setattr__(name, value)

    def size(self, beside=()):
        return self.choice([n for n in (1, 2, 3, 8, 16, 17, 32, 40) if n * math.prod(beside) <= 520] or [1])

    def product(self):
        self.dtypes = [ts.float32, ts.float16, ts.int32]
        self.store(0, self.dot((self.size(), self.size([16])), ts.float32, 1))

    def dot(self, shape, dtype, depth):
        return (super().dot if dtype == ts.float32 else self.load)(shape, dtype, depth)

    packed_dot = dot


def generate(seed):
    """A program, its inputs, what the interpreter leaves in them, and its source."""
    generator, names = Generator(seed), {"ts": ts, "reshaped": programs.reshaped, "key": np.s_}
    file = f"generated kernel {seed}"
    linecache.cache[file] = len(generator.source), None, generator.source.splitlines(True), file
    exec(compile(generator.source, file, "exec"), names)
    kernel = ts.kernel(checked=seed % 3 > 0)(names["generated"])
    inputs = [np.array(generator.run_time), *(np.array(array) for array, _ in generator.memory)]
    program = ts.Program()
    buffers = [program.input_like(f"memory{n}", array) for n, array in enumerate(inputs)]
    views = []
    for base, view in generator.views.values():
        seen = view(inputs[base + 1])
        offset = seen.ctypes.data - inputs[base + 1].ctypes.data
        views.append(buffers[base + 1]._replace(shape=seen.shape, strides=element_strides(seen), offset=offset))
    program.launch(kernel, 1, buffers[0], *views)
    expected = [array.copy() for array in inputs]
    with ts.interpreted():
        kernel(expected[0], *(view(expected[base + 1]) for base, view in generator.views.values()))
    return program, inputs, expected, generator.source

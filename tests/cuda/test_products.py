"""The plain products and sums around a recurrence, against NumPy."""

import itertools

import numpy as np
import pytest
from emulated_gpu import array_of

from tilestep.ops.gpu_products import add_column_sums, add_product
from tilestep.runtime.cuda import CudaPlan, CudaProgram


def integers(*shape):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)


@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize(("height", "depth", "width", "launches"), [(70, 20, 67, 1), (3, 600, 5, 2)])
def test_products(gpu, turned, height, depth, width, launches):
    program, factors = CudaProgram(), (integers(height, depth), integers(depth, width))
    stored = [np.ascontiguousarray(factor.T if turn else factor) for factor, turn in zip(factors, turned, strict=True)]
    buffers = [program.input_like("factor", array) for array in stored]
    a, b = (buffer.transpose(1, 0) if turn else buffer for buffer, turn in zip(buffers, turned, strict=True))
    add_product(program, a, b, program.output("out", (height, width), np.float32))
    assert len(program.launches) == launches
    np.testing.assert_array_equal(array_of(*CudaPlan(program, gpu.device)(*map(gpu, stored))), np.matmul(*factors))


def test_a_long_column_sum_is_divided(gpu):
    program, matrix = CudaProgram(), integers(1100, 130)
    add_column_sums(program, program.input_like("matrix", matrix), program.output("out", (130,), np.float32))
    assert len(program.launches) == 2
    np.testing.assert_array_equal(array_of(*CudaPlan(program, gpu.device)(gpu(matrix))), matrix.sum(0))

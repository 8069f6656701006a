"""`repeat_interleave` and its gradient on a GPU, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from emulated_gpu import array_of

import tilestep as ts
from tilestep.ops import gpu_products
from tilestep.runtime.cuda import synchronize


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(gpu, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([0, 1, 2, 3, 7, 40], rng.integers(0, 4), p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]))
    dtype = [np.bool_, np.uint8, np.float16, np.float32, np.int64, np.complex64, np.complex128][seed % 7]
    x = np.asarray(rng.integers(-9, 9, shape).astype(dtype))
    axis = int(rng.integers(-len(shape), len(shape))) if shape and seed % 4 else None
    rows = x.size if axis is None else shape[axis]
    counts = [int(rng.integers(4)), rng.integers(0, 4, 1), rng.integers(0, 5, rows).astype(np.int32)][min(2, seed % 5)]
    expected = np.repeat(x, counts, axis)
    repeats, total = gpu(counts) if seed % 3 else counts, expected.shape[axis or 0] if seed % 2 else None
    found = ts.repeat_interleave(gpu(x), repeats, axis, output_size=total)
    np.testing.assert_array_equal(array_of(found), expected, strict=True)
    if x.dtype.kind in "fc":
        source = torch.tensor(x, requires_grad=True)
        source.repeat_interleave(torch.tensor(counts), axis).backward(torch.tensor(expected))
        gradient = ts.repeat_interleave_gradient(gpu(expected), repeats, shape, axis)
        np.testing.assert_array_equal(array_of(gradient), source.grad.numpy(), strict=True)


def test_indices_from_more_counts_than_one_block_sums(gpu):
    counts = np.random.default_rng(0).integers(0, 3, 2 * gpu_products._SCAN + 5).astype(np.int32)
    found = ts.repeat_interleave(gpu(counts), output_size=int(counts.sum()))
    np.testing.assert_array_equal(
        array_of(found), np.repeat(np.arange(len(counts), dtype=np.int32), counts), strict=True
    )


def test_strided_input_and_out(gpu):
    x, out = torch.arange(24.0).reshape(4, 6), gpu(torch.zeros(8, 3))
    view = gpu(out.T)
    assert ts.repeat_interleave(gpu(gpu(x).T[::2]), 2, 1, out=view) is view
    np.testing.assert_array_equal(array_of(out.T), x.T[::2].repeat_interleave(2, 1))


def test_a_long_run_is_summed_accurately(gpu):
    gradient = ts.repeat_interleave_gradient(gpu(np.full(301, 0.1, np.float16)), [300, 0, 1], (3,))
    np.testing.assert_allclose(array_of(gradient), [30, 0, 0.1], rtol=1e-3)


@pytest.mark.parametrize(
    ("counts", "total"),
    [([-1, -1, 2], 0), ([2**62] * 4, 0), ([2**63 - 1, 2**63 - 1, 7], 5), ([2, 3, 5], 9), ([2, 3, 5], 11), ([4], 9)],
)
def test_bad_counts_stop_the_run_before_any_write(gpu, counts, total):
    x = gpu(np.ones(max(3, len(counts)), np.int8))
    found = ts.repeat_interleave(x, gpu(np.array(counts)), output_size=total)
    with pytest.raises(ValueError, match="repeats must not be negative, and must add up"):
        synchronize()
    assert gpu.real or (found == -1).all()  # as it was allocated
    with pytest.raises(ValueError, match=r"expected|no array"):
        ts.repeat_interleave(x, counts, output_size=total)


def test_counts_on_the_gpu_are_not_read_when_their_sum_is_given(gpu, monkeypatch):
    x, counts = gpu(np.arange(3)), gpu(np.array([2, 3, 5]))
    with monkeypatch.context() as patch:
        for name in ("cpu", "item", "tolist", "numpy"):
            patch.setattr(torch.Tensor, name, None)
        found = ts.repeat_interleave(x, counts, output_size=10)
    assert found.tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 2, 2]

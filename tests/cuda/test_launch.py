"""From a call to the driver: arguments, streams and graphs."""

import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from emulated_gpu import array_of
from torch_loops import random_arguments

import tilestep as ts
from tilestep.runtime.cuda import device as cuda_device
from tilestep.runtime.cuda import synchronize

HERE = Path(__file__).parent
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def arguments(gpu):
    return gpu(random_arguments(ts.cells.gru, 3, 2, 4, 8, dtype=np.float32))


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("gcc"), reason="needs gcc, and stands in for a GPU")
def test_the_driver_is_asked_for_the_right_launches(tmp_path):
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(HERE.parent), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, HERE / "on_stub_driver.py", tmp_path], env=os.environ | paths, check=True)


def test_the_cpu_paths_import_nothing_for_the_gpu():
    """But for the record that describes one."""
    names = "set(sys.modules) - {'tilestep.backends.cuda', 'tilestep.backends.cuda.target'}"
    found = f"any('cuda' in name or '.gpu' in name or name in ('torch', 'triton') for name in {names})"
    subprocess.run([sys.executable, "-c", f"import sys, tilestep; sys.exit({found})"], check=True)


def test_weights_are_read_again_and_at_any_alignment(gpu, arguments):
    first = ts.gru(**arguments).y
    shifted = gpu(torch.zeros(arguments["w_hh"].numel() + 1))[1:].view_as(arguments["w_hh"]).copy_(arguments["w_hh"])
    arguments["w_hh"].data[...] = 0
    assert not torch.allclose(ts.gru(**arguments).y, first)
    torch.testing.assert_close(ts.gru(**arguments | {"w_hh": gpu(shifted)}).y, first)


def test_a_held_plan_and_out(gpu, arguments):
    plan, expected = ts.gru.plan(**arguments), ts.gru(**arguments)
    inputs = [arguments[buffer.allocation.name] for buffer in plan.program.inputs]
    assert torch.equal(plan(*inputs)[0], expected.y)
    with pytest.raises(ValueError, match=r"x has type, shape and strides .* the plan was made for"):
        plan(gpu(inputs[0][:2]), *inputs[1:])
    assert ts.gru(**arguments, out=(None, arguments["h0"])).h is arguments["h0"]
    assert torch.equal(arguments["h0"], expected.h)


def test_another_librarys_tensor_comes_through_dlpack(gpu, arguments):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__ = lambda stream=None, **_: torch.utils.dlpack.to_dlpack(tensor)
            self.__dlpack_device__ = tensor.__dlpack_device__

    with pytest.MonkeyPatch.context() as patch:
        if not gpu.real:
            patch.setattr(torch.cuda, "current_stream", lambda *_: type("Stream", (), {"cuda_stream": 0}))
        found = ts.gru(**{name: Foreign(tensor) for name, tensor in arguments.items()})
    assert torch.equal(found.y, ts.gru(**arguments).y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"h0": [[0.0] * 8] * 2}, ValueError, "h0 is on the CPU"),
        ({"h0": np.zeros((3, 8), np.float32)}, ValueError, r"h0 has shape \(3, 8\); expected \(2, 8\)"),
        ({"b_ih": np.zeros(24)}, TypeError, "b_ih has type float64"),
        ({"lengths": [1, 4]}, ValueError, r"lengths\[1\] is 4"),
        ({"lengths": np.ones(2)}, TypeError, "lengths has type float64"),
        ({"batch_sizes": np.ones(2, int)}, ValueError, "batch_sizes is on a GPU"),
        ({"out": np.zeros((3, 2, 7), np.float32)}, ValueError, "out is"),
        ({"recompute": True}, ValueError, "a GPU always keeps the whole tape"),
    ],
)
def test_mistakes(gpu, arguments, change, error, message):
    with pytest.raises(error, match=message):
        ts.gru.vjp(**arguments | gpu(change))


def test_out_cannot_overwrite_what_the_backward_pass_reads(gpu):
    arguments = gpu(random_arguments(ts.cells.gru, 3, 2, 4, 4))
    with pytest.raises(ValueError, match="out may share memory with x"):
        ts.gru.vjp(**arguments, out=arguments["x"])
    assert ts.gru.vjp(**arguments, out=(None, arguments["h0"]))[0].h is arguments["h0"]


def test_bad_lengths_on_the_gpu_are_reported_later(gpu, arguments):
    ts.gru(**arguments, lengths=gpu(np.array([1, -2])))
    with pytest.raises(ValueError, match="lengths must lie between"):
        synchronize()


def test_a_capture_uses_the_lengths_that_its_warm_up_copied(gpu, arguments, monkeypatch):
    expected = ts.gru(**arguments, lengths=[1, 2])
    monkeypatch.setattr(gpu.device, "_capturing", lambda: True)
    assert torch.equal(ts.gru(**arguments, lengths=[1, 2]).y, expected.y)
    with pytest.raises(RuntimeError, match="run the same call before it"):
        ts.gru(**arguments, lengths=[2, 2])


def test_old_copies_of_counts_are_let_go_unless_a_graph_reads_them(gpu, monkeypatch):
    monkeypatch.setattr(cuda_device, "_UPLOAD_BYTES_KEPT", 2000)
    copies = [weakref.ref(gpu.device.upload(np.arange(100)))]
    with monkeypatch.context() as patch:
        patch.setattr(gpu.device, "_capturing", lambda: True)
        gpu.device.upload(np.arange(100))
    copies += [weakref.ref(gpu.device.upload(np.full(100, n))) for n in (1, 2, 3, 4, 4, 4, 5)]
    assert [i for i, copy in enumerate(copies) if copy() is not None] == [0, 3, 6, 7]


def test_a_failure_is_raised_once_though_its_launch_is_still_running(gpu, arguments, monkeypatch):
    ts.gru(**arguments, lengths=gpu(np.array([1, -2])))
    gpu.device.wait()
    late = [gpu.device.report.item()]  # what another block has yet to store
    monkeypatch.setattr(gpu.device, "wait", lambda: late and gpu.device.report.fill_(late.pop()))
    with pytest.raises(ValueError, match="lengths must lie between"):
        ts.gru(**arguments)
    synchronize()


@needs_a_gpu
@pytest.mark.parametrize(("batch", "hidden"), [(5, 100), (16, 768), (200, 1024), (600, 1024)])
def test_real_sizes_in_a_graph_against_pytorch(gpu, batch, hidden):
    arrays = random_arguments(ts.cells.lstm, 40, batch, 32, hidden, dtype=np.float16)
    arguments, module = gpu(arrays), torch.nn.LSTM(32, hidden, device="cuda", dtype=torch.float64)
    names = ["w_ih", "w_hh", "b_ih", "b_hh"]

    def train():
        result, pullback = ts.lstm.vjp(**arguments)
        return result.y, *pullback(result.y, wrt=names)

    eager, graph = train(), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        replayed = train()
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, eager, replayed))
    for parameter, name in zip(module.parameters(), names, strict=True):
        parameter.data.copy_(arguments[name])
    y = module(arguments["x"].double(), (arguments["h0"][None].double(), arguments["c0"][None].double()))[0]
    for found, expected in zip(eager, (y, *torch.autograd.grad(y, list(module.parameters()), y)), strict=True):
        np.testing.assert_allclose(array_of(found), array_of(expected), atol=5e-3 * expected.abs().max().item())


@needs_a_gpu
def test_work_goes_on_the_current_stream(gpu):
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        ts.repeat_interleave(x.add_(0), 2)  # loading a kernel may wait for the GPU
        torch.cuda._sleep(1_000_000_000)
        y = ts.repeat_interleave(x.add_(1), 2)
        assert not side.query()
        assert y.sum().item() == 2000

"""`tilestep.torch` on CUDA tensors, against PyTorch on the CPU."""

import contextlib
import copy
import time
from functools import partial

import emulated_gpu
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

import tilestep as ts
import tilestep.torch
from tilestep.bench import gpu as bench
from tilestep.bench import race
from tilestep.bench.workloads import Repeat
from tilestep.runtime.cuda import device as cuda_device
from tilestep.runtime.memo import forget_plans


@pytest.fixture
def place(gpu, monkeypatch):
    """Without a GPU, plain float32 tensors say that they are on one; float64 stays on the CPU for reference."""
    if not gpu.real:
        monkeypatch.setattr(emulated_gpu, "Pretended", torch.Tensor)
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.dtype == torch.float32))
        monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda tensor: (1 + tensor.is_cuda, 0))
        forget_plans()  # or other tests' shortcuts would take these tensors
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    torch.manual_seed(0)
    yield gpu.device.place
    tilestep.torch.force_gpu_kernels(False)


@pytest.fixture
def launched(gpu, monkeypatch):
    """The kernels that plans have been made ready with."""
    kernels, launcher = [], gpu.device.launcher
    monkeypatch.setattr(gpu.device, "launcher", lambda kernel, *rest: kernels.append(kernel) or launcher(kernel, *rest))
    return kernels


def assert_trains_alike(ours, reference, x, place, call=lambda module, x: module(x)[0]):
    found = []
    for module, input in ((ours.to(place), x.to(place)), (reference.double(), x.double())):
        y = call(module, input.requires_grad_())
        gradients = torch.autograd.grad(y.square().sum(), [input, *module.parameters()])
        with torch.no_grad():
            found.append([tensor.cpu().double() for tensor in (y, call(module, input), *gradients)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_everything_is_left_to_pytorch_by_default(place, launched):
    x = torch.randn(3, 2, 4, device=place)
    tilestep.torch.LSTM(4, 5, device=place)(x)
    tilestep.torch.GRUCell(4, 5, device=place)(x[0])
    tilestep.torch.repeat_interleave(x, 2)
    tilestep.torch.Recurrent(ts.cells.peephole_lstm, 4, 5, device=place)(x)[0].sum().backward()
    assert not launched


def test_a_forced_stack_on_packed_input(place, launched):
    def call(module, x):
        y, (h, c) = module(pack_padded_sequence(x, [1, 3, 2], enforce_sorted=False))
        return torch.cat([part.flatten() for part in (y.data, h, c)])

    tilestep.torch.force_gpu_kernels()
    reference = torch.nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3)
    ours = tilestep.torch.accelerate(copy.deepcopy(reference))
    assert_trains_alike(ours, reference, torch.randn(3, 3, 4), place, call)
    assert launched and tilestep.torch.report(ours)[0].reason == "it runs on tilestep"


def test_a_forced_step(place, launched):
    tilestep.torch.force_gpu_kernels()
    reference = torch.nn.LSTMCell(4, 6)
    assert_trains_alike(tilestep.torch.accelerate(copy.deepcopy(reference)), reference, torch.randn(2, 4), place)
    assert launched


@pytest.mark.parametrize(("compiled", "forced"), [(False, True), (True, True), (True, False)])
def test_a_users_cell(place, launched, compiled, forced):
    torch._dynamo.reset()
    tilestep.torch.force_gpu_kernels(forced)
    ours = tilestep.torch.Recurrent(ts.cells.gru, 3, 5, batch_first=True)
    reference = torch.nn.GRU(3, 5, batch_first=True)
    reference.load_state_dict(ours.state_dict())
    if compiled:
        ours.compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(ours, reference, torch.randn(2, 3, 3), place)
    assert bool(launched) == forced


@pytest.mark.parametrize("obstacle", ["an old GPU", "recompute"])
def test_what_the_back_end_cannot_run_goes_to_ordinary_operations(place, launched, obstacle, monkeypatch):
    def too_old(place):
        raise ValueError("Tesla T4 has compute capability 7.5; expected 8.0 or later")

    tilestep.torch.force_gpu_kernels()
    ours, reference = (
        tilestep.torch.Recurrent(ts.cells.gru, 3, 5, recompute=obstacle == "recompute"),
        torch.nn.GRU(3, 5),
    )
    reference.load_state_dict(ours.state_dict())
    if obstacle == "an old GPU":
        monkeypatch.setattr(cuda_device, "device_at", too_old)
        assert tilestep.torch.repeat_interleave(torch.ones(2, device=place), 2).shape == (4,)
    assert_trains_alike(ours, reference, torch.randn(2, 3, 3), place)
    if obstacle != "recompute":
        tilestep.torch.accelerate(reference).float().to(place)(torch.randn(2, 3, 3, device=place))
    assert not launched


@pytest.mark.parametrize("forced", [False, True])
def test_a_list_of_lengths_is_not_copied_to_the_device_by_pytorch(place, gpu, forced):
    """Such a copy waits for the device, and fails in a graph capture. Without a GPU, a meta tensor stands in."""

    class NoCopies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function in (torch.tensor, torch.Tensor.to) and result.dtype == torch.int64:
                assert result.is_cpu or getattr(args[0], "device", None) == result.device
            return result

    if forced and not gpu.real:
        pytest.skip("the back end's own upload is tested with its launches")
    tilestep.torch.force_gpu_kernels(forced)
    device = place if gpu.real else "meta"
    module, x = tilestep.torch.Recurrent(ts.cells.gru, 3, 5, device=device), torch.ones(4, 2, 3, device=device)
    with torch.no_grad():
        with NoCopies() if not forced else contextlib.nullcontext():
            expected = module(x, lengths=[4, 2])[0]
        assert expected.shape == (4, 2, 5)
        if gpu.real:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                found = module(x, lengths=[4, 2])[0]
            graph.replay()
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("switch", ["cudnn", "matmul", "autocast"])
def test_tf32_follows_the_switch_that_the_original_would(place, gpu, launched, request, switch):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    tilestep.torch.force_gpu_kernels()
    module = tilestep.torch.GRU(16, 16) if switch == "cudnn" else tilestep.torch.Recurrent(ts.cells.gru, 16, 16)
    x = torch.randn(1, 1, 16, device=place)
    for precision in ("ieee", "tf32"):
        if switch != "autocast":
            (torch.backends.cudnn.rnn if switch == "cudnn" else matmul).fp32_precision = precision
        with torch.autocast(place.type, enabled=switch == "autocast" and precision == "tf32"):
            module.to(place)(x)
        assert f"input_precision='{precision}'" in launched[-1].source


@pytest.mark.parametrize("repeats", [3, torch.tensor([2, 0, 1])], ids=["one", "each"])
def test_forced_repeat(place, launched, repeats):
    tilestep.torch.force_gpu_kernels()
    x, found = torch.randn(2, 3, 4), []
    for function, input in ((tilestep.torch.repeat_interleave, x.to(place)), (torch.repeat_interleave, x.double())):
        y = function(input.requires_grad_(), repeats, 1)
        found.append([tensor.cpu().float() for tensor in (y, *torch.autograd.grad(y, input, y))])
    torch.testing.assert_close(*found)
    assert len(launched) >= 2


def test_the_benchmark_checks_and_times(place, monkeypatch):
    monkeypatch.setattr(race, "FINAL_ROUNDS", 0)
    tilestep.torch.force_gpu_kernels()
    cases = [
        bench.Layer("gru", "float32", 4, 2, True, packed=True, steps=2),
        bench.Layer(bench.USERS_CELL, "float32", 8, 1, False, steps=2),
        bench.Repeat(Repeat("repeat", "small", "float32", (3, 4), 0, (1, 3))),
    ]
    results = [bench.measure(case, place) for case in cases]
    assert [result.ours.failure for result in results] == [None] * 3
    assert all(result.ratio > 0 for result in results)
    assert {case.regime for case in bench.cases()} == set(bench.TARGETS)
    assert [bench.Layer("lstm", "float16", n, 16, False).regime for n in (128, 256)] == list(bench.TARGETS)[1:3]


def test_the_benchmark_outlives_a_crash_and_a_hang():
    crash = partial(eval, "open(f'/absent/{__import__(\"os\").getpid()}')")
    first, second = bench.in_turn([crash, crash], time.monotonic() + 600)
    assert "/absent/" in first.ours.failure != second.ours.failure  # each names its process
    hung, skipped = bench.in_turn([partial(time.sleep, 600), dict], time.monotonic() + 0.5)
    assert (hung.ours.failure, skipped.ours.failure) == ("no answer in time", "out of time")

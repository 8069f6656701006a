"""The same tests run on a real GPU where there is one, and elsewhere on Triton's interpreter."""

import importlib.util

import numpy as np
import pytest
import torch

from tilestep.runtime import memo
from tilestep.runtime.cuda import device as cuda_device

if not importlib.util.find_spec("triton"):  # it has no wheels for macOS or Windows
    collect_ignore_glob = ["*"]


class Place:
    """Where the tests' tensors go."""

    def __init__(self, device):
        self.device, self.real = device, device.place.type == "cuda"

    def __call__(self, value):
        import emulated_gpu as emulated

        if isinstance(value, dict):
            return {name: self(item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self, value))
        if isinstance(value, np.ndarray):
            value = emulated.tensor_of(value.copy())
        if not isinstance(value, torch.Tensor):
            return value
        return value.cuda() if self.real else value.as_subclass(emulated.Pretended)

    def shrink(self, **limits):
        """Lets small problems reach the schedules of large ones."""
        self.device.gpu = self.device.gpu._replace(**limits)


@pytest.fixture
def gpu(monkeypatch):
    from emulated_gpu import Emulated

    device = cuda_device.Device(torch.device("cuda", 0)) if torch.cuda.is_available() else Emulated()
    monkeypatch.setattr(cuda_device, "device_at", lambda place: device)
    yield Place(device)
    device.wait()
    device.raise_failure()
    memo.forget_plans()

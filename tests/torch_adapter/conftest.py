import pytest
import torch

from tilestep.torch.plans import TensorPlan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The phases of the programs that have run: a right answer alone might be PyTorch's own."""
    seen, run = [], TensorPlan.__call__

    def counted(plan, tensors, allocators=()):
        if results := run(plan, tensors, allocators):
            seen.append("backward" if "tape" in plan._names else "forward" if allocators else "inference")
        return results

    monkeypatch.setattr(TensorPlan, "__call__", counted)
    return seen

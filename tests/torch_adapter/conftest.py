import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The names of the programs that have run: a right answer alone might be PyTorch's own."""
    from tilestep.torch import programs

    seen, run = [], programs.run

    def counted(add, details, *rest, **named):
        seen.append(details[0] if details[0] in ("forward", "backward") else "inference")
        return run(add, details, *rest, **named)

    monkeypatch.setattr(programs, "run", counted)
    programs._shortcuts.clear()
    return seen

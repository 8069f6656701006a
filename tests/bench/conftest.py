import pytest

from tilestep.bench import limits, race


@pytest.fixture
def hurried(monkeypatch):
    """No pauses and no measured peak: these tests are about what is run and reported, not how fast."""
    monkeypatch.setattr(race, "settle", lambda: None)
    monkeypatch.setattr(limits, "flop_rate", lambda threads: 1e11)

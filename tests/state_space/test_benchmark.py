"""The benchmark's suite, on small shapes."""

from importlib.util import find_spec

import pytest

from tilestep.bench import state_space
from tilestep.bench.rows import Settings
from tilestep.bench.state_space import Shape

OPTIONAL = [way for way, module in (("mambapy", "mambapy"), ("scan", "jax")) if find_spec(module)]


@pytest.mark.parametrize(
    ("shape", "group", "ways"),
    [
        (Shape("a", 5, 2, 6, 3), "selective-train", {"transformers", *OPTIONAL}),
        (Shape("a", 34, 1, 4, 5, 2), "attention", {"transformers", "own", "own bound", "standard", "standard bound"}),
    ],
)
def test_every_contestant_gives_the_defined_answer(monkeypatch, shape, group, ways):
    monkeypatch.setattr(state_space, "NAMED", [shape])
    monkeypatch.setattr(state_space, "weigh_fields", lambda *_: None)  # which starts processes
    (row,) = [row for row in state_space.state_space(Settings(1, budget=1e-3)) if row.group == group]
    result = row.measure()
    assert [score.failure for score in (result.ours, *result.peers) if score.failure] == []
    assert {score.way for score in result.peers} == ways


def test_a_sweep_draws_each_class():
    groups = [row.group for row in state_space.state_space(Settings(1, sweep=1))]
    assert groups == ["selective", "attention", "attention-step", "selective-train", "attention-train"]

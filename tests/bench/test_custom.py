import platform

from tilestep.bench import custom, peers, workloads
from tilestep.bench.rows import Settings


def test_all_three_compute_the_same_cell(hurried, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))  # leaves out the processes that measure memory
    monkeypatch.setattr(workloads, "RECURRENT", [workloads.StackShape("batch", "small", "gru", 6, 3, 4, 5, 2)])
    rows = list(custom.custom(Settings(1, budget=0.002)))
    assert [row.group for row in rows] == ["batch-custom", "batch-custom-train"]
    for result in (row.measure() for row in rows):
        assert {peer.library for peer in result.peers} == set(filter(peers.is_installed, ["pytorch", "jax"]))
        assert all(score.error < 1e-5 and score.rounds for score in (result.ours, *result.peers))

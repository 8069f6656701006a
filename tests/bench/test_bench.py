import json
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilestep as ts
from tilestep.bench import interfaces, peers, race, report, startup, suites, torch_calls, training, workloads
from tilestep.bench.problem import Problem
from tilestep.bench.race import Contestant, Prepared, Score, relative_error
from tilestep.bench.rows import Result, Row
from tilestep.bench.workloads import Recurrent, Repeat
from tilestep.cli import main
from tilestep.files import replacing

pytestmark = pytest.mark.usefixtures("hurried")

SMALL = (
    Recurrent("stream", "lstm-step", "lstm", 1, 2, 5, 7),
    Recurrent("stream", "gru-steps", "gru", 1, 1, 5, 7, 2),
    Recurrent("single", "both-ways", "gru", 6, 1, 3, 4, 2, 2),
    Recurrent("batch", "ragged", "lstm", 6, 5, 3, 9, 2, 2, shortest=1),
)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setattr(workloads, "RECURRENT", SMALL)
    monkeypatch.setattr(workloads, "REPEAT", (Repeat("repeat", "counts", "float16", (3, 5), 1, (0, 3)),))

    def run(*arguments, status=0):
        path = tmp_path / "figures.json"
        assert main(["bench", "--budget", "0.002", "--threads", "1", "--json", str(path), *arguments]) == status
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize("shape", SMALL, ids=lambda shape: shape.name)
def test_the_judge_agrees_with_pytorch_in_float64(shape):
    problem = Problem.draw(shape)
    prepared = torch_calls.layer(problem.astype(np.float64), 1)
    assert relative_error(prepared.answer(prepared.call()), problem.expected()) < 1e-14


@pytest.mark.parametrize("interface", ["stack", "operator", "torch", "cell", "onnx"])
def test_every_interface_and_peer_is_right_and_timed(stand_in, bench, interface):
    rows = bench("--suite", "inference", "--interface", interface)["rows"]
    assert len(rows) == (1 if interface == "cell" else len(SMALL))
    for row in rows:
        assert {peer["library"] for peer in row["peers"]} == set(filter(peers.is_installed, peers.MODULES))
        assert [score["failure"] for score in (row["ours"], *row["peers"]) if score["failure"]] == []
        assert row["ratio"] == min(peer["seconds"] for peer in row["peers"]) / row["ours"]["seconds"]
        assert (row["baseline"] or {}).get("library") == interfaces.INTERFACES[interface].host


def test_half_and_integer_rows_meet_their_own_peers(stand_in, bench):
    rows = {row["class"]: row for row in bench("--suite", "half,integer", "--only", "ragged")["rows"]}
    timed = {group: {peer["library"] for peer in row["peers"] if peer["seconds"]} for group, row in rows.items()}
    assert timed["batch-float16"] == timed["batch-bfloat16"] == {"pytorch"}
    assert timed["batch-int8"] == {"pytorch", "onnxruntime"}
    assert all(peer["error"] > 1e-4 for peer in rows["batch-int8"]["peers"])  # so they really are quantised
    assert rows["batch-int16"]["rival"]["error"] < 1e-5
    assert {row["baseline"]["way"] for row in rows.values()} == {"float32"}


def test_training_checks_gradients(stand_in, bench, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))  # leaves out the processes that measure memory
    assert len(bench("--suite", "training")["rows"]) == 4

    class WrongGradient(sys.modules["tilestep.torch"].LSTM):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.bias_hh_l1.register_hook(lambda gradient: gradient * 1.01)

    sys.modules["tilestep.torch"].LSTM = WrongGradient
    rows = bench("--suite", "training", "--only", "ragged", status=1)["rows"]
    assert [row["ours"]["failure"][:12] for row in rows] == ["wrong answer"] * 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")
def test_peak_memory_sees_what_a_call_has_freed():
    assert training.peak_growth(lambda: np.ones(40_000_000, np.uint8).max()) == pytest.approx(40e6, rel=0.15)


def test_startup_uses_empty_caches_and_then_one_shared_cache(stand_in, bench, monkeypatch, tmp_path):
    log = tmp_path / "caches"
    monkeypatch.setenv("LOG", str(log))
    stand_in_script = """
import os, types
from tilestep.bench.problem import numpy_operator
def from_weights(weights):
    return lambda x, state, lengths: numpy_operator(x, *weights.values(), h0=state[0][0], c0=state[1][0])[:2]
ts = types.SimpleNamespace(set_num_threads=int, LSTM=types.SimpleNamespace(from_weights=from_weights))
with open(os.environ["LOG"], "a") as log:
    print(os.environ["TILESTEP_CACHE"], file=log)
"""
    monkeypatch.setattr(startup, "FIRST_CALL", startup.FIRST_CALL.replace("import tilestep as ts", stand_in_script))
    monkeypatch.setattr(startup, "RUNS", 2)
    rows = bench("--suite", "startup", "--only", "lstm-step")["rows"]
    caches = log.read_text().splitlines()
    assert [caches.count(cache) for cache in caches] == [1, 1, 3, 3, 3]
    assert [len(row["ours"]["rounds"]) for row in rows] == [2, 2]


def test_a_wrong_answer_has_no_ratio_and_fails_the_run(stand_in, bench, monkeypatch, capsys):
    monkeypatch.setattr(ts, "repeat_interleave", lambda *arguments: np.repeat(*arguments) + 1)
    record = bench("--suite", "repeat", status=1)
    assert record["rows"][0]["ratio"] is None and record["classes"] == {}
    assert "tilestep has no time: wrong answer" in capsys.readouterr().out


def test_a_peer_that_is_wrong_or_raises_is_not_the_rival():
    def entry(name, call):
        return Contestant(name, "", 1, lambda: Prepared(call, lambda y: [y]))

    calls = {"nan": lambda: np.full(2, np.nan), "shape": lambda: np.ones(1), "raises": lambda: 1 / 0}
    rivals = [entry(name, call) for name, call in {**calls, "right": lambda: np.ones(2)}.items()]
    ours, *scores = race.race([entry("ours", lambda: np.ones(2))], rivals, [np.ones(2)], 0.0, 0.001)
    assert [bool(score.failure) for score in scores] == [True, True, True, False]
    assert Result(ours, scores).rival.library == "right"


def test_class_means_are_geometric():
    def result(ratio):
        return Row("batch", "", "", None), Result(Score("tilestep", "", 1, [1.0]), [Score("numpy", "", 1, [ratio])])

    expected = {"mean": pytest.approx(2), "worst": 0.5, "rows": 2, "losing": 1}
    assert report.class_means([result(8), result(0.5)]) == {"batch": expected}


def test_peers_try_each_thread_count():
    assert [peers.thread_counts(most) for most in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]


def test_sweeps_are_seeded_and_span_their_ranges():
    shapes = workloads.recurrent(300, seed=1)
    assert shapes[:5] == workloads.recurrent(5, seed=1)[:5] != workloads.recurrent(5, seed=2)[:5]
    assert workloads.repeats(5, seed=1) == workloads.repeats(9, seed=1)[:5] != workloads.repeats(5, seed=2)
    for size, low, high in (("hidden", 3, 2048), ("batch", 1, 1000), ("steps", 1, 100_000)):
        drawn = [getattr(shape, size) for shape in shapes]
        assert min(drawn) == low and high / 2 < max(drawn) <= high
    assert any(shape.shortest for shape in shapes)


def test_padding_is_not_counted_as_work():
    problem = Problem.draw(Recurrent("batch", "", "gru", 4, 2, 3, 5))
    assert problem.flops == 2 * 8 * 15 * 8
    assert replace(problem, lengths=np.array([4, 1])).flops == 2 * 5 * 15 * 8


def test_runs_with_numpy_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "openvino", "matplotlib"]))
import numpy, tilestep as ts
from tilestep.bench.problem import numpy_operator
from tilestep.cli import main
ts.gru, ts.repeat_interleave, ts.set_num_threads, ts.get_num_threads = numpy_operator, numpy.repeat, int, lambda: 1
sys.exit(main(["bench", "--interface", "operator", "--only", "band-step,sixteen", "--budget", "0.01"]))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.count("numpy (1)") == 2


def test_plot(stand_in, bench, tmp_path):
    pytest.importorskip("matplotlib")
    bench("--suite", "repeat", "--plot", str(tmp_path / "ratios.png"))
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "ragged,raged"], "'raged'; there are stream"),
        (["--suite", "infer"], "no suite is named 'infer'"),
        (["--suite", "integer", "--interface", "torch"], "runs no row of the integer suite"),
        (["--threads", "0"], "above zero"),
        (["--budget", "nan"], "above zero"),
        (["--seed", "-1"], "the seed is -1"),
        (["--json", "missing/figures.json"], "missing/figures.json"),
        (["--json", "."], "Is a directory"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(bench, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(suites, "race", lambda *_: pytest.fail("a row was timed"))
    with pytest.raises(SystemExit, match="2"):
        bench(*arguments)
    assert message in capsys.readouterr().err


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "figures.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]

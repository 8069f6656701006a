import json
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilestep as ts
import tilestep.torch
from tilestep.bench import (
    interfaces,
    models,
    onnx_calls,
    peers,
    race,
    report,
    startup,
    suites,
    torch_calls,
    training,
    workloads,
)
from tilestep.bench.problem import Problem
from tilestep.bench.race import Contestant, Prepared, Score, relative_error
from tilestep.bench.rows import Result, Row
from tilestep.bench.workloads import Repeat, StackShape
from tilestep.cli import main
from tilestep.files import replacing

pytestmark = pytest.mark.usefixtures("hurried")

SMALL = (
    StackShape("stream", "gru-step", "gru", 1, 2, 5, 7),
    StackShape("batch", "ragged", "lstm", 6, 5, 3, 9, 2, 2, shortest=1),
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
def test_every_interface_and_peer_is_right_and_timed(bench, interface):
    rows = bench("--suite", "inference", "--interface", interface)["rows"]
    assert len(rows) == (1 if interface == "cell" else len(SMALL))
    for row in rows:
        assert {peer["library"] for peer in row["peers"]} == set(filter(peers.is_installed, peers.MODULES))
        assert [score["failure"] for score in (row["ours"], *row["peers"]) if score["failure"]] == []
        assert row["ratio"] == min(peer["seconds"] for peer in row["peers"]) / row["ours"]["seconds"]
        assert (row["baseline"] or {}).get("library") == interfaces.INTERFACES[interface].host


SHARED = Path(__file__).parents[3] / "shared" / "models"


@pytest.mark.skipif(not (SHARED / "dtln1.onnx").exists(), reason="needs DTLN")
def test_a_trained_model_in_a_folder(bench, capsys):
    (row,) = bench("--suite", "models", "--models", str(SHARED), "--only", "dtln1", "--peers", "onnxruntime")["rows"]
    assert row["flops"] == 2 * (4 * 128 * (257 + 3 * 128) + 128 * 257)
    assert row["ours"]["error"] < 1e-5 and row["share_of_limit"] > 0
    assert {peer["library"] for peer in row["peers"] if peer["seconds"]} == {"onnxruntime"}
    assert "lacks them: silero_vad.onnx" in capsys.readouterr().err


@pytest.mark.downloads
@pytest.mark.parametrize("model", [model for model in models.MODELS if model.fetch], ids=lambda model: model.name)
def test_published_models_are_fetched_and_take_their_call(model, tmp_path):
    model.fetch(tmp_path / model.file)
    outputs, flops, weight_bytes = onnx_calls.profiled(
        tmp_path / model.file, models.feed(model, tmp_path / model.file, 0)
    )
    assert np.isfinite(outputs[0]).all() and flops > 1e6 and 5e5 < weight_bytes < (tmp_path / model.file).stat().st_size


def test_half_and_integer_rows_meet_their_own_peers(bench):
    rows = {row["class"]: row for row in bench("--suite", "half,integer", "--only", "ragged")["rows"]}
    timed = {group: {peer["library"] for peer in row["peers"] if peer["seconds"]} for group, row in rows.items()}
    assert timed["batch-float16"] == timed["batch-bfloat16"] == {"pytorch"}
    assert timed["batch-int8"] == {"pytorch", "onnxruntime"}
    assert all(peer["error"] > 1e-4 for peer in rows["batch-int8"]["peers"])  # so they really are quantised
    assert rows["batch-int16"]["rival"]["error"] < 1e-5
    assert {row["baseline"]["way"] for row in rows.values()} == {"float32"}


def test_training_checks_gradients(bench, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))  # leaves out the processes that measure memory
    assert len(bench("--suite", "training")["rows"]) == 2

    class WrongGradient(tilestep.torch.LSTM):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.bias_hh_l1.register_hook(lambda gradient: gradient * 1.01)

    monkeypatch.setattr(tilestep.torch, "LSTM", WrongGradient)
    rows = bench("--suite", "training", "--only", "ragged", status=1)["rows"]
    assert [row["ours"]["failure"][:12] for row in rows] == ["wrong answer"] * 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")
def test_peak_memory_sees_what_a_call_has_freed():
    assert training.peak_growth(lambda: np.ones(40_000_000, np.uint8).max()) == pytest.approx(40e6, rel=0.15)


def test_startup_uses_empty_caches_and_then_one_shared_cache(bench, monkeypatch, tmp_path):
    log = tmp_path / "caches"
    monkeypatch.setenv("LOG", str(log))
    stand_in_script = """
import os, types
from tilestep.bench.problem import numpy_operator
def from_weights(weights):
    return lambda x, state, lengths: numpy_operator(x, *weights.values(), h0=state[0])
ts = types.SimpleNamespace(set_num_threads=int, GRU=types.SimpleNamespace(from_weights=from_weights))
with open(os.environ["LOG"], "a") as log:
    print(os.environ["TILESTEP_CACHE"], file=log)
"""
    monkeypatch.setattr(startup, "FIRST_CALL", startup.FIRST_CALL.replace("import tilestep as ts", stand_in_script))
    monkeypatch.setattr(startup, "RUNS", 2)
    rows = bench("--suite", "startup", "--only", "gru-step")["rows"]
    caches = log.read_text().splitlines()
    assert [caches.count(cache) for cache in caches] == [1, 1, 3, 3, 3]
    assert [len(row["ours"]["rounds"]) for row in rows] == [2, 2]


def test_a_wrong_answer_has_no_ratio_and_fails_the_run(bench, monkeypatch, capsys):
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
    problem = Problem.draw(StackShape("batch", "", "gru", 4, 2, 3, 5))
    assert problem.flops == 2 * 8 * 15 * 8
    assert replace(problem, lengths=np.array([4, 1])).flops == 2 * 5 * 15 * 8


def test_runs_with_numpy_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "openvino", "matplotlib"]))
from tilestep.cli import main
sys.exit(main(["bench", "--interface", "operator", "--only", "band-step,sixteen", "--budget", "0.01"]))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.count("numpy (") == 2


def test_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    bench("--suite", "repeat", "--plot", str(tmp_path / "ratios.png"))
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "ragged,raged"], "'raged'; there are stream"),
        (["--suite", "infer"], "no suite is named 'infer'"),
        (["--suite", "integer", "--interface", "torch"], "runs no row of the integer suite"),
        (["--peers", "torch"], "no peer is named 'torch'"),
        (["--suite", "models", "--models", "."], "has none of silero_vad.onnx"),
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

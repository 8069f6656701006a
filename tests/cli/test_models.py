"""`tilestep run`, `bench MODEL`, `explain` and `info`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_close, make_node, model, only, operands, reference, single

import tilestep as ts
from tilestep.bench.problem import Problem
from tilestep.bench.workloads import StackShape
from tilestep.cli import main

ARRAYS = only(operands("LSTM"), "X", "W", "R", "B", "initial_h")
MODEL, FEED = single("LSTM", ARRAYS, outputs=["file", "/lstm/h"], dynamic=[0])
PROBLEM = Problem.draw(StackShape("", "", "lstm", 5, 3, 4, 6, shortest=1))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, threads):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(MODEL)
    Path("cut.onnx").write_bytes(MODEL[:-30])
    Path("layout.onnx").write_bytes(single("LSTM", only(ARRAYS, *"XWR"), layout=1)[0])
    np.savez("feed.npz", **FEED)
    np.savez("weights.npz", **{f"encoder.{name}": array for name, array in PROBLEM.weights.items()})
    arrays = {"x": FEED["X"], "h": FEED["initial_h"], "wide": FEED["X"].astype(float), "own": PROBLEM.x}
    for name, array in (arrays | {"lengths": PROBLEM.lengths, "objects": np.array([{}])}).items():
        np.save(name, array)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("cut.npz").write_bytes(Path("feed.npz").read_bytes()[:-80])


@pytest.fixture
def tilestep(capsys):
    def call(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    return call


@pytest.mark.parametrize("inputs", ["feed.npz", "x.npy h.npy", "initial_h=h.npy x.npy"])
def test_run_an_onnx_model(tilestep, inputs):
    assert "(5, 1, 3, 6)" in tilestep(f"run model.onnx {inputs} -o out.npz")
    with np.load("out.npz") as saved:
        assert_close([saved["file"], saved["/lstm/h"]], reference(MODEL, FEED))
    tilestep(f"run model.onnx {inputs} -o out.npy --threads 1")
    assert_close([np.load("out.npy")], reference(MODEL, FEED)[:1])


def test_a_number_is_an_input(tilestep):
    nodes = [make_node("Cast", ["sr"], ["rate"], to=1), make_node("Mul", ["x", "rate"], ["y"])]
    feed = {"x": np.ones((1, 2), np.float32), "sr": np.array(1)}
    Path("rate.onnx").write_bytes(model(nodes, feed, ["y"]).SerializeToString())
    tilestep("run rate.onnx x=0.5 sr=16000 -o out.npy")
    assert np.load("out.npy").tolist() == [[8000, 8000]]


def test_one_number_fills_an_input_with_a_free_size(tilestep):
    proto = model([make_node("Neg", ["x"], ["y"])], {"x": np.ones((2, 5, 3), np.float32)}, ["y"])
    for dim, size in zip(proto.graph.input[0].type.tensor_type.shape.dim, [2, "batch", 3], strict=True):
        setattr(dim, "dim_value" if type(size) is int else "dim_param", size)
    Path("free.onnx").write_bytes(proto.SerializeToString())
    tilestep("run free.onnx x=1 -o out.npy")
    assert np.load("out.npy").tolist() == [[[-1] * 3]] * 2


def test_the_rest_of_a_file_of_weights_is_named(capsys):
    np.savez("more.npz", **PROBLEM.weights, head=np.ones(3))
    assert main(["run", "more.npz", "own.npy"]) == 0
    assert "Left out: head" in capsys.readouterr().err


@pytest.mark.parametrize("lengths", ["lengths.npy", ",".join(map(str, PROBLEM.lengths))])
def test_run_saved_weights(tilestep, lengths):
    tilestep(f"run weights.npz own.npy lengths={lengths} -o out.npz")
    with np.load("out.npz") as saved:
        assert_close([saved[name].astype(float) for name in "yhc"], PROBLEM.expected())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx feed.npz", "No such file"),
        ("cut.onnx feed.npz", "INVALID_PROTOBUF"),
        ("x.npy feed.npz", "is a .npy file"),
        ("model.onnx x.npy", "'initial_h' is missing"),
        ("model.onnx wide.npy h.npy", "has type float64; expected float32"),
        ("model.onnx h.npy h.npy", "has shape (1, 3, 6)"),
        ("model.onnx feed.npz x.npy", "more files than inputs"),
        ("model.onnx feed.npz X=x.npy", "given twice"),
        ("model.onnx y=x.npy", "no input 'y'"),
        ("model.onnx cut.npy", "cut.npy is not a whole"),
        ("model.onnx cut.npz", "cut.npz is not a whole"),
        ("model.onnx objects.npy", "objects.npy is not a whole"),
        ("weights.npz wide.npy", "float64"),
        ("weights.npz x.npy --random lengths=3", "give a file"),
        ("weights.npz x.npy lengths=1.5", "holds int64, which 1.5 is not"),
        ("weights.npz x.npy lengths=99999999999999999999", "holds int64"),
        ("weights.npz --random x=1000000,1000000,4", "too large"),
        ("weights.npz --random x=99999999999999999999,1,4", "dimension"),
    ],
)
def test_a_mistake_is_named_and_the_old_output_stays(capsys, arguments, message):
    Path("out.npz").write_bytes(b"old")
    before = set(Path().iterdir())
    with pytest.raises(SystemExit) as stop:
        main(f"run {arguments} -o out.npz".split())
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert Path("out.npz").read_bytes() == b"old" and set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run weights.npz x.npy -o weights.npz", "the model itself"),
        ("run weights.npz x.npy -o out.txt", ".npz or .npy"),
        ("bench model.onnx", "--random X=X_0,3,4"),
        ("bench model.onnx feed.npz --sweep 2", "for the suites"),
        ("bench --precision int8", "needs a MODEL"),
        ("explain model.onnx --steps 3", "does not go with"),
        ("explain --hidden-size 70000", "at most 65,536"),
        ("explain --steps 1000000000000", "too large"),
        ("explain --batch 99999999999999999999", "at most"),
        ("bench --threads 5000", "at most 1,024"),
    ],
)
def test_arguments_that_are_refused(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [("onnxruntime", "run model.onnx feed.npz", "onnx"), ("matplotlib.backend_bases", "bench --plot a.png", "bench")],
)
def test_a_missing_extra_is_named(monkeypatch, capsys, module, command, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert f"install tilestep's '{extra}' extra" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["model.onnx feed.npz", "weights.npz --option batch_first=True"])
def test_bench(tilestep, arguments):
    assert "before" in tilestep(f"bench {arguments} --budget 0.01 --threads 1 --json out.json")
    ours, *peers = json.loads(Path("out.json").read_text())["contestants"]
    assert ours["error"] < 1e-5 and ours["seconds"] > 0
    assert any(peer["library"] == "onnxruntime" and peer["seconds"] for peer in peers)


def test_bench_of_a_model_that_onnx_runtime_refuses(tilestep):
    assert "not checked" in tilestep("bench layout.onnx --budget 0.01")


def test_explain(tilestep):
    assert "candidate" in tilestep("explain model.onnx feed.npz")
    without_inputs = tilestep("explain model.onnx")
    assert "LSTM node: taken" in without_inputs and "--random X=" in without_inputs
    assert "float32[7, 2, 4]" in tilestep("explain weights.npz --random x=7,2,4")
    assert "float32[9, 3, 6]" in tilestep("explain --steps 9 --batch 3 --input-size 4 --hidden-size 6")


def test_info(tilestep, monkeypatch, tmp_path):
    monkeypatch.setenv("TILESTEP_CACHE", str(tmp_path / "cache"))
    assert f"{tmp_path / 'cache'}, empty" in tilestep("info")
    (tmp_path / "cache").mkdir(0o700)
    (tmp_path / "cache" / "entry.bin").write_bytes(bytes(200_000))
    text = tilestep("info")
    assert "1 entries in 0.2 MB" in text and f"threads     {ts.get_num_threads()}," in text


@pytest.mark.parametrize(
    "command",
    [
        "run weights.npz own.npy -o ./weights.npz",
        "run model.onnx feed.npz -o feed.npz",
        "run model.onnx x.npy initial_h=h.npy -o h.npy",
        "bench model.onnx feed.npz --json model.onnx",
        "bench model.onnx feed.npz --json feed.npz",
    ],
)
def test_an_output_never_replaces_what_is_read(command, capsys):
    path = Path(command.split()[-1])
    before = path.read_bytes()
    with pytest.raises(SystemExit):
        main(command.split())
    assert "error: the output" in capsys.readouterr().err and path.read_bytes() == before

"""Whole ONNX models, called from C and judged by ONNX Runtime."""

import itertools
import math
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

from tilestep.bench import models
from tilestep.cli import main
from tilestep.export import Exported, to_c
from tilestep.onnx import InferenceSession

SHARED = Path(__file__).parents[3] / "shared" / "models"
ENCODER = """
<ir_version: 8, opset_import: ["" : 17]>
encoder (float[batch, 2, time] sound, float[1, batch, 6] h0, int64 rate) => (float[?, 1, ?, 6] y, float[1, ?, 6] h) {
    features = Conv <strides = [3]> (sound, filters)
    steps = Transpose <perm = [2, 0, 1]> (features)
    hidden, h = GRU <hidden_size = 6, linear_before_reset = 1> (steps, w, r, b, "", h0)
    usual = Constant <value = int64 {16000}> ()
    is_usual = Equal (rate, usual)
    y = If (is_usual) <
        then_branch = a () => (float[?, 1, ?, 6] projected) { projected = MatMul (hidden, head) },
        else_branch = b () => (float[?, 1, ?, 6] negated) { negated = Neg (hidden) }>
}"""
WEIGHTS = {"filters": (4, 2, 5), "w": (1, 18, 4), "r": (1, 18, 6), "b": (1, 36), "head": (6, 6)}


def normal(shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32) / 2


def encoder(folder, seed=0):
    model = parser.parse_model(ENCODER)
    model.graph.initializer.extend(numpy_helper.from_array(normal(s, seed), name) for name, s in WEIGHTS.items())
    onnx.save(model, path := folder / f"encoder{seed}.onnx")
    return path


def call(path, batch, time, rate=16000):
    feed = {"sound": normal((batch, 2, time)), "h0": normal((1, batch, 6)), "rate": np.array(rate)}
    return list(feed.values()), onnxruntime.InferenceSession(path).run(None, feed)


def test_free_sizes_a_branch_and_state_in_place(link, tmp_path):
    path = encoder(tmp_path)
    exported = to_c(InferenceSession(path), "model")
    run = link(exported)
    for batch, time, rate in [(1, 5, 16000), (3, 64, 8000), (70, 22, 16000), (2, 2000, 16000)]:
        (sound, h, rate), expected = call(path, batch, time, rate)
        y = np.empty_like(expected[0])
        assert run(sound, h, rate, y, h, steps=(batch, time)) == (0, "success")
        for found, wanted in zip((y, h), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)
    for sizes in [(0, 9), (1, 1), (1, 1 << 40), (1 << 30, 1 << 30)]:
        assert run(sound, h, rate, y, h, steps=sizes)[0] == 2
    (tmp_path / "counts.c").write_text(
        '#include "model.h"\nstatic float y[MODEL_Y_COUNT(3, 64)];\n'
        "int main(void) { return sizeof y != 4 * 20 * 3 * 6 || MODEL_H0_COUNT(7) != 42; }\n"
    )
    assert subprocess.run(link(exported, source=tmp_path / "counts.c").command).returncode == 0


def test_the_command_fixes_and_bounds_sizes_and_takes_other_weights(link, tmp_path, capsys):
    options = "--shape sound=1,2,n --size batch=1 --max-size n=40 --constant rate=16000 --weights-at-run-time"
    assert main(["export", str(encoder(tmp_path)), "-o", str(tmp_path), *options.split()]) == 0
    assert "at run time; workspace: " in capsys.readouterr().out
    run = link(Exported("model", (tmp_path / "model.h").read_text(), (tmp_path / "model.o").read_bytes()))
    for time in (5, 40):
        (sound, h, _), expected = call(encoder(tmp_path, seed=1), 1, time)
        y, weights = np.empty_like(expected[0]), [normal(shape, 1) for shape in WEIGHTS.values()]
        assert run(sound, h, y, h, *weights, steps=time)[0] == 0
        np.testing.assert_allclose(y, expected[0], rtol=0, atol=1e-5)
    assert run(sound, h, y, h, *weights, steps=41)[0] == 2


def test_a_bad_index_names_its_node(link, tmp_path):
    text = "g (float[3] x, int64[2] i) => (float[2] y) { [lookup] y = Gather (x, i) }"
    onnx.save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), tmp_path / "m.onnx")
    run, x, y = link(to_c(tmp_path / "m.onnx", "model")), normal((3,)), normal((2,))
    assert run(x, np.array([-1, 0]), y)[0] == 0 and y.tolist() == x[[2, 0]].tolist()
    status, message = run(x, np.array([3, 0]), y)
    assert status >= 5 and "lookup" in message


def test_a_squeezed_batch_is_served_and_scales_are_not_weights(link, tmp_path):
    text = """g (float[batch, 3] x) => (float[?, 6] y) <float[2] scales = {1, 2}, float[3] gain = {1, 2, 3}> {
        gained = Mul (x, gain) wide = Resize (gained, "", scales) y = Squeeze (wide) }"""
    onnx.save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), tmp_path / "m.onnx")
    run = link(to_c(tmp_path / "m.onnx", "model", max_sizes={"batch": 3}, weights_at_run_time=True))
    for batch in (1, 3):
        x, y, gain = normal((batch, 3)), normal((batch, 6)), normal((3,), 1)
        assert run(x, y, gain.copy(), steps=batch)[0] == 0 and y.tolist() == (x * gain).repeat(2, 1).tolist()


def test_a_state_whose_size_has_its_own_name_is_updated_in_place(link, tmp_path):
    text = """g (float[rows, 2] x, float[others, 2] state) => (float[?, 2] following) {
        both = Concat <axis = 1> (x, state) following = Slice (both, one, three, one) }"""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.array([n]), k) for k, n in [("one", 1), ("three", 3)])
    onnx.save(model, tmp_path / "m.onnx")
    run, x, state = link(to_c(tmp_path / "m.onnx", "model")), normal((5, 2)), normal((5, 2), 1)
    expected = np.hstack([x, state])[:, 1:3]
    assert run(x, state, state, steps=(5, 5))[0] == 0 and state.tolist() == expected.tolist()
    assert run(x, state, x, steps=(5, 4))[0] == 2


def test_an_option_for_stacks_does_not_drop_the_rest_of_a_model(tmp_path, capsys):
    command = ["export", str(encoder(tmp_path)), "-o", str(tmp_path), "--batch", "1"]
    with pytest.raises(SystemExit):
        main(command)
    assert "with --size" in capsys.readouterr().err and not (tmp_path / "model.h").exists()
    assert main([*command, "--prefix", "GRU"]) == 0


def test_names_reach_the_header_only_as_identifiers(link, tmp_path):
    names = ["int", "*/ x\n#error", "A b", "a_b", "\u65e5", "0"]
    x = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n */ ??/"]) for name in [*names, "a b"]]
    graph = helper.make_graph([helper.make_node("Sum", names, ["a b"])], "g", x[:-1], x[-1:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    run, x, y = link(to_c(tmp_path / "m.onnx", "model")), np.ones(3, np.float32), normal((3,))
    assert run(*[x] * 6, y, steps=3)[0] == 0 and y.tolist() == [6] * 3


def test_refusals(tmp_path):
    for options, message in [
        ({"shapes": {"noise": [1]}}, "no input 'noise'; it takes sound, h0, rate"),
        ({"shapes": {"sound": [1, 3, 9]}}, r"'sound' was given the shape \[1, 3, 9\], but the model has"),
        ({"sizes": {"rows": 1}}, "its free sizes are: batch, time"),
        ({"sizes": {"batch": 1, "time": 1}}, "the Conv node 'features'"),
        ({"precision": "int8", "weights_at_run_time": True}, "are not quantised"),
        ({"constants": {"rate": 0.5}}, "int64, cannot hold"),
        ({"constants": {"rate": [1, 2]}}, "'rate' was given the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_c(encoder(tmp_path), "model", **options)
    text = "g (float[3] x) => (int64[1, ?] y) { [finder] y = NonZero (x) }"
    onnx.save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="'finder'"):
        to_c(tmp_path / "m.onnx", "model")


def streamed(link, model, path, cpu, count, folder):
    """The frames, what C makes of them, the sizes of the export and the times that it prints."""
    sound = models.voice(model.samples * count, seed=0).reshape(count, -1)
    feeds = [model.inputs(frame) for frame in sound]
    (name, first), *constants = feeds[0].items()
    exported = to_c(path, "model", cpu=cpu, shapes={name: first.shape, **model.states}, constants=dict(constants))
    *starts, total = itertools.accumulate(map(math.prod, model.states.values()), initial=0)
    states = "".join(f",states+{start}" for start in starts)
    result = "_".join(onnxruntime.InferenceSession(path).get_outputs()[0].name.upper().split("/"))
    flags = [f"-DFRAME={first.size}", f"-DRESULT=MODEL_{result}_COUNT", f"-DSTATES={total}"]
    run = link(
        exported, cpu, Path(__file__).with_name("stream.c"), [*flags, f"-DARGUMENTS=frame{states},result{states}"]
    )
    np.array([feed[name] for feed in feeds]).tofile(folder / "frames")
    times = subprocess.check_output([*run.command, folder / "frames", folder / "results"], text=True)
    return feeds, np.fromfile(folder / "results", np.float32).reshape(count, -1), exported, times


@pytest.mark.parametrize("cpu", ["native", "neon"])
@pytest.mark.parametrize("name", [pytest.param("silero", marks=pytest.mark.downloads), "gtcrn", "dtln1", "dtln2"])
def test_trained_models_over_a_stream(link, tmp_path, name, cpu):
    model = next(model for model in models.MODELS if model.name == name)
    if model.fetch:
        model.fetch(path := tmp_path / model.file)
    elif not (path := SHARED / model.file).exists():
        pytest.skip(f"{path} is missing")
    feeds, results, _, _ = streamed(link, model, path, cpu, 60, tmp_path)
    session = onnxruntime.InferenceSession(path)
    states = {name: np.zeros(shape, np.float32) for name, shape in model.states.items()}
    for feed, result in zip(feeds, results, strict=True):
        expected, *following = session.run(None, feed | states)
        states = dict(zip(states, following, strict=True))
        np.testing.assert_allclose(
            result, expected.ravel(), rtol=0, atol=models.TOLERANCE * max(1, abs(expected).max())
        )

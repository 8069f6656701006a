"""Corners in which a session must still do as ONNX Runtime does, and must not compile without bound."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_models import assert_close, folded, graph, make_node, model, only, operands, reference

import tilestep.onnx
from tilestep.onnx import InferenceSession, importer

X = np.arange(35, dtype=np.float32).reshape(1, 1, 5, 7)
NO_ROI = np.float32([])
TWO_OUTPUTS = model(
    [make_node("Neg", ["x"], ["y"]), make_node("Abs", ["x"], ["z"])], {"x": X}, "yz"
).SerializeToString()


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """An entry for each time that a model is traced."""
    calls, trace = [], importer.trace_model
    monkeypatch.setenv("TILESTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(importer, "trace_model", lambda *given, **named: calls.append(1) or trace(*given, **named))
    return calls


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        *(("Resize", [X, NO_ROI, np.float32([1, 1, 1.1, 1.1])], {"mode": mode}) for mode in ("nearest", "cubic")),
        ("Resize", [X, NO_ROI, np.float32([1, 1, 1.1, 1.5])], {"mode": "linear"}),
        *(("Cast", [np.float32([300.5, 7e4, 2.5])], {"to": to}) for to in (2, 3, 4, 5)),
        ("Clip", [np.float32([-np.inf, np.inf, 1]), np.array(0, np.float32)], {}),
        ("ReduceL2", [np.int32([300_000, 400_000])], {}),
    ],
)
def test_an_operator(op, inputs, attributes):
    feed = {f"x{number}": array for number, array in enumerate(inputs)}
    source = model([make_node(op, feed, ["y"], **attributes)], feed, ["y"]).SerializeToString()
    assert_close(folded(source, feed), reference(source, feed))


def test_none_in_a_feed_is_skipped():
    feed = {"x": X, "mask": None}
    assert_close(InferenceSession(TWO_OUTPUTS).run(None, feed), reference(TWO_OUTPUTS, feed))


def test_a_subclass_may_use_any_private_name():
    class Wrapper(InferenceSession):
        def __init__(self, source):
            super().__init__(source)
            self._output_names, self._runner, self._interface = ["z"], "its own", None

    session = Wrapper(TWO_OUTPUTS)
    assert_close(session.run(["z"], {"x": X}), [X])
    assert [output.name for output in session.get_outputs()] == ["y", "z"]


def test_install_spares_earlier_subclasses_and_sessions():
    class Earlier(onnxruntime.InferenceSession):
        def __init__(self, source):
            onnxruntime.InferenceSession.__init__(self, source)

        def run(self, *arguments):
            return onnxruntime.InferenceSession.run(self, *arguments)

    sessions = [onnxruntime.InferenceSession(TWO_OUTPUTS), InferenceSession(TWO_OUTPUTS)]
    tilestep.onnx.install()
    try:
        for session in *sessions, Earlier(TWO_OUTPUTS):
            assert isinstance(session, onnxruntime.InferenceSession)
            assert_close(session.run(None, {"x": X}), [-X, X])
    finally:
        tilestep.onnx.uninstall()


@pytest.mark.parametrize("name", ["constant", "in_branch"])
def test_options_replace_weights_that_lie_inside_nodes(name):
    branch = graph([make_node("Add", ["constant", "in_branch"], ["sum"])], {}, ["sum"], {"in_branch": X})
    nodes = [
        make_node("Constant", [], ["constant"], value=onnx.numpy_helper.from_array(X)),
        make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch),
    ]
    feed, options = {"flag": np.array(True)}, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_initializer(name, value := onnxruntime.OrtValue.ortvalue_from_numpy(3 * X))
    session = InferenceSession(model(nodes, feed, ["y"]).SerializeToString(), options)
    assert_close(session.run(None, feed), [X + value.numpy()])


def test_options_replace_a_constant_of_a_few_integers():
    nodes = [make_node("Constant", [], ["shift"], value_ints=[1, 2]), make_node("Add", ["x", "shift"], ["y"])]
    feed, options = {"x": np.array([10, 20])}, onnxruntime.SessionOptions()
    options.add_initializer("shift", value := onnxruntime.OrtValue.ortvalue_from_numpy(np.array([5, 7])))
    session = InferenceSession(model(nodes, feed, ["y"]).SerializeToString(), options)
    assert_close(session.run(None, feed), [feed["x"] + value.numpy()])


def test_external_weights_of_a_type_that_tilestep_lacks(tmp_path):
    built = model([make_node("DequantizeLinear", ["w", "x"], ["y"])], {"x": np.float32(2)}, ["y"], opset=21)
    built.ir_version, feed = 10, {"x": np.array(2, np.float32)}
    built.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.INT4, [256], bytes(range(128)), raw=True))
    onnx.save(built, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(InferenceSession(path).run(None, feed), reference(path, feed))


@pytest.mark.parametrize(("dtype", "hidden"), [(np.float32, 96), (np.float64, 6)])
def test_recurrent_nodes_are_taken_where_a_shape_depends_on_the_data(dtype, hidden):
    """ONNX Runtime has no LSTM in float64."""
    arrays = only(operands("LSTM", hidden=hidden), *"XWR")
    nodes = [
        make_node("ReduceMax", ["lengths"], ["longest"], axes=[1], keepdims=0),
        make_node("Slice", ["X", "zero", "longest"], ["cut"]),
        make_node("LSTM", ["cut", "W", "R"], ["y"], hidden_size=hidden),
    ]

    def case(dtype, lengths):
        typed = {name: array.astype(dtype) for name, array in arrays.items()}
        feed = {"X": typed.pop("X"), "lengths": np.array([lengths])}
        return model(nodes, feed, ["y"], typed | {"zero": [0]}).SerializeToString(), feed

    session = InferenceSession(case(dtype, [1, 1, 1])[0])
    for lengths in [4, 2, 1], [3, 5, 1]:
        (y,) = session.run(None, case(dtype, lengths)[1])
        assert_close([y.astype(np.float32)], reference(*case(np.float32, lengths)))
    assert session.report[0].taken and "only the recurrent nodes are: the Slice node" in session.report[0].reason


def test_precision_warns_of_a_call_that_is_left():
    feed = {"x": np.array(3, np.float32)}
    source = model([make_node("Range", ["one", "x", "one"], ["y"])], feed, ["y"], {"one": np.float32(1)})
    with pytest.warns(UserWarning, match="runs this call: the Range node"):
        InferenceSession(source.SerializeToString(), precision="int8").run(None, feed)


@pytest.mark.parametrize("depth", [1, 2])
def test_loops_that_grow_a_value_are_not_unrolled_without_bound(depth):
    def loop(name, first, depth):
        grown = make_node("Concat", [f"{name}.so_far", "x"], [f"{name}.inner"], axis=0)
        inner = loop(f"{name}.inner", f"{name}.so_far", depth - 1) if depth > 1 else grown
        nodes = [inner, make_node("Neg", inner.output, [f"{name}.a"]), make_node("Abs", [f"{name}.a"], [f"{name}.b"])]
        inputs = {f"{name}.number": np.int64(0), f"{name}.go_on": np.True_, f"{name}.so_far": feed["x"]}
        nodes.append(make_node("Identity", [f"{name}.go_on"], [f"{name}.more"]))
        body = graph(nodes, inputs, [f"{name}.more", f"{name}.b"], dynamic=[0])
        return make_node("Loop", ["count", "", first], [name], body=body)

    feed = {"x": np.ones(1, np.float32)}
    source = model([loop("y", "x", depth)], feed, ["y"], {"count": np.int64(200 if depth == 1 else 20)})
    session = InferenceSession(source.SerializeToString())
    assert_close(session.run(None, feed), reference(source.SerializeToString(), feed))
    assert not session.report[0].taken and "changes its shape" in session.report[0].reason


def test_a_sequence_of_equal_pieces_does_not_tie_a_program_to_its_length(traces):
    nodes = [
        make_node("SplitToSequence", ["x", "two"], ["pairs"]),
        make_node("SequenceAt", ["pairs", "last"], ["y"]),
        make_node("SequenceLength", ["pairs"], ["count"]),
    ]
    feeds = [{"x": np.arange(length, dtype=np.float32)} for length in range(70, 90, 2)]
    source = model(nodes, feeds[0], ["y", "count"], {"two": 2, "last": -1}, [0]).SerializeToString()
    session = InferenceSession(source)
    for feed in feeds:
        assert_close(session.run(None, feed), reference(source, feed))
    assert len(traces) == 2 and session.report[0].taken


def test_calls_that_only_onnx_runtime_allows_are_not_traced_again_and_again(traces, monkeypatch):
    monkeypatch.setattr("tilestep.onnx.compiled.MOST_BUILDS", 3)
    nodes = [make_node("MaxPool", ["x"], ["y"], kernel_shape=[3], strides=[2])]
    feeds = [{"x": np.ones((batch, 1, 1), np.float32)} for batch in range(1, 7)]
    session = InferenceSession(model(nodes, feeds[0], ["y"], dynamic=[0]).SerializeToString())
    for calls, count in ([feeds[0]] * 5, 1), (feeds, 3):
        assert all(session.run(None, feed)[0].size == 0 for feed in calls) and len(traces) == count


def test_threads_that_start_together_compile_once(traces):
    session, start = InferenceSession(TWO_OUTPUTS), threading.Barrier(4)

    def call(_):
        start.wait()
        return session.run(None, {"x": X})

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(call, range(4)):
            assert_close(results, [-X, X])
    assert len(traces) == 1


def test_a_failure_after_tracing_goes_to_onnx_runtime(traces, monkeypatch):
    monkeypatch.setattr("tilestep.runtime.planner.encode", lambda *arguments: 1 / 0)
    assert_close(InferenceSession(TWO_OUTPUTS).run(None, {"x": X}), [-X, X])


def test_a_frozen_clamp_keeps_the_infinities_that_clip_does_not():
    import torch

    import tilestep.torch

    class Clamp(torch.nn.Module):
        def forward(self, x):
            return x.clamp(min=0) + x.clamp(max=2).relu()

    x = torch.tensor([torch.inf, -1, 3])
    assert tilestep.torch.freeze(Clamp(), x)(x).tolist() == [torch.inf, 0, 5]

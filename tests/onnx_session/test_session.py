"""Recurrent nodes among other nodes, and the session's interface."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_models import assert_close, graph, make_node, model, only, operands, recurrent_node, reference, single, value

import tilestep as ts
from tilestep.onnx import InferenceSession, InvalidInput

ARRAYS = only(operands("LSTM"), *"XWRB")
FEED, WEIGHTS = only(ARRAYS, "X"), only(ARRAYS, *"WRB")


def lstm(x="X", y="Y", weights="WRB"):
    return make_node("LSTM", [x, *weights], [y], f"to_{y}", hidden_size=6)


def unsupported(x, y):
    """A node that tilestep lacks, and that changes nothing."""
    return make_node("Compress", [x, "every"], [y], f"to_{y}", axis=0)


EVERY = {"every": np.ones(5000, bool)}


def sandwich(x, constants, **keywords):
    """A recurrent node with work for ONNX Runtime on both sides."""
    node = recurrent_node("LSTM", constants | {"X": x}, ["Y"])
    return model([unsupported("x", "X"), node, unsupported("Y", "y")], {"x": x}, ["y"], constants | EVERY, **keywords)


def check(built, feed=FEED, taken=True, **keywords):
    source = built if isinstance(built, bytes) else built.SerializeToString()
    session = InferenceSession(source, take_all=True, **keywords)
    assert session.report and all(entry.taken == taken for entry in session.report)
    for _ in range(2):
        assert_close(session.run(None, feed), reference(source, feed))
    return session


def calls(session, feed):
    """Who runs the model, in turn."""
    return [line.split()[0] for line in session.explain(feed).split("\n\n")[1].splitlines() if line[0] != " "]


@pytest.mark.parametrize(
    ("kind", "options", "opset", "with_state"),
    [
        ("LSTM", {"bidirectional": True, "batch_first": True}, 17, True),
        ("LSTM", {}, 9, False),
        ("GRU", {"batch_first": True}, 12, False),
        ("RNN", {"bidirectional": True}, 17, True),
    ],
)
def test_a_stack_that_pytorch_exported_is_one_call(kind, options, opset, with_state):
    import torch

    torch.manual_seed(0)
    module, file = getattr(torch.nn, kind)(4, 6, 3, **options), io.BytesIO()

    def inputs(*shape):
        x = torch.randn(*shape, 4)
        return (x, module(x)[1]) if with_state else (x,)

    def flat(items):
        return [part.detach().numpy() for item in items for part in (item if isinstance(item, tuple) else [item])]

    names = ["x", "h", "c"][: len(flat(inputs(1, 1)))]
    axes = {name: [0, 1] if name == "x" else [1] for name in names}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, inputs(2, 2), file, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False
        )
    session = InferenceSession(file.getvalue())
    for shape in (5, 3), (2, 7), (5, 3), (9, 2), (40, 2), (2, 40), (2, 50), (2, 45), (2, 41), (50, 2), (45, 2), (41, 2):
        given = inputs(*shape)
        feed = dict(zip(names, flat(given), strict=True))
        assert_close(session.run(None, feed), flat(module(*given)))
    assert [entry.taken for entry in session.report] == [True] * 3
    assert calls(session, feed) == ["tilestep"]


def test_weights_computed_by_other_nodes():
    nodes = [make_node("Neg", ["W"], ["minus"]), make_node("Mul", ["R", "gain"], ["scaled"])]
    nodes.append(lstm(weights=["minus", "scaled", "B"]))
    constant = check(model(nodes, FEED, ["Y"], WEIGHTS | {"gain": np.float32(2)}))
    assert calls(constant, FEED) == ["tilestep"]
    built = model(nodes, FEED | {"gain": np.float32(2)}, ["Y"], WEIGHTS).SerializeToString()
    session = InferenceSession(built, take_all=True)
    for gain in (2, -1):
        feed = FEED | {"gain": np.array(gain, np.float32)}
        assert_close(session.run(None, feed), reference(built, feed))


def test_random_weights_are_drawn_on_each_call():
    nodes = [make_node("RandomUniformLike", ["W"], ["drawn"]), lstm(weights=["drawn", "R"])]
    session = InferenceSession(model(nodes, FEED, ["Y"], WEIGHTS).SerializeToString(), take_all=True)
    assert not np.array_equal(session.run(None, FEED)[0], session.run(None, FEED)[0])


def test_an_initializer_can_be_overridden():
    built = model([lstm()], FEED | only(WEIGHTS, "R"), ["Y"], WEIGHTS)
    session = check(built)
    assert [entry.name for entry in session.get_overridable_initializers()] == ["R"]
    for feed in (FEED | {"R": -WEIGHTS["R"]}, FEED, FEED | {"R": 2 * WEIGHTS["R"]}):
        assert_close(session.run(None, feed), reference(built.SerializeToString(), feed))


def test_an_initializer_from_the_options_replaces_the_file_s():
    options, other = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(-WEIGHTS["R"])
    options.add_initializer("R", other)
    session = InferenceSession(model([lstm()], FEED, ["Y"], WEIGHTS).SerializeToString(), options)
    expected = reference(model([lstm()], FEED, ["Y"], WEIGHTS | {"R": -WEIGHTS["R"]}).SerializeToString(), FEED)
    assert session.report[0].taken
    assert_close(session.run(None, FEED), expected)


def test_external_data(tmp_path, monkeypatch):
    nodes = [lstm(), make_node("MatMul", ["Y", "head"], ["y"])]
    built = model(nodes, FEED, ["y"], WEIGHTS | {"head": np.ones((6, 9), np.float32)})
    expected = reference(built.SerializeToString(), FEED)
    onnx.save(built, tmp_path / "model.onnx", save_as_external_data=True, location="data.bin", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    session = InferenceSession("model.onnx", take_all=True)
    monkeypatch.chdir(tmp_path.parent)
    assert_close(session.run(None, FEED), expected)


def test_nodes_two_ifs_deep_with_weights_from_outside():
    def branch(nodes, constants=None):
        inner = graph(nodes, {}, [], constants)
        inner.output.append(helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None))
        return inner

    inner = make_node(
        "If",
        ["second"],
        ["inner"],
        then_branch=branch([lstm("positive", "a", ["minus", "R"])]),
        else_branch=branch([lstm("X", "b", ["W", "own"]), make_node("Exp", ["b"], ["c"])], {"own": -WEIGHTS["R"]}),
    )
    outer = make_node(
        "If",
        ["first"],
        ["outer"],
        then_branch=branch([make_node("Abs", ["X"], ["positive"]), inner]),
        else_branch=branch([make_node("Identity", ["W"], ["plain"])]),
    )
    nodes = [make_node("Neg", ["W"], ["minus"]), outer, make_node("Neg", ["outer"], ["y"])]
    flags = [{"first": np.array(a), "second": np.array(b)} for a in (True, False) for b in (True, False)]
    source = model(nodes, FEED | flags[0], ["y"], WEIGHTS).SerializeToString()
    session = check(source, FEED | flags[0])
    assert [entry.name for entry in session.report] == ["to_b", "to_a"]
    for flag in flags:
        assert_close(session.run(None, FEED | flag), reference(source, FEED | flag))


def test_a_node_inside_scan():
    body = graph([lstm("piece")], {"piece": FEED["X"]}, ["Y"])
    feed = {"pieces": np.stack([FEED["X"], -FEED["X"]])}
    check(model([make_node("Scan", ["pieces"], ["y"], body=body, num_scan_inputs=1)], feed, ["y"], WEIGHTS), feed)


def test_a_node_inside_a_function():
    built = model([make_node("Layer", [*"XWRB"], ["y"], domain="local")], FEED, ["y"], WEIGHTS)
    built.functions.append(helper.make_function("local", "Layer", [*"XWRB"], ["Y"], [lstm()], built.opset_import))
    built.opset_import.append(helper.make_opsetid("local", 1))
    check(built)


def test_unsorted_nodes_stale_shapes_and_outputs_that_no_node_makes():
    nodes = [make_node("Abs", ["Y"], ["y"]), lstm("minus"), make_node("Neg", ["X"], ["minus"])]
    built = model(nodes, FEED, ["y", "minus", "Y"], WEIGHTS, dynamic=[0])
    built.graph.output.extend([value("X", FEED["X"], [0]), value("B", WEIGHTS["B"])])
    built.graph.value_info.append(value("Y", np.zeros((5, 1, 3, 6), np.float32)))
    check(built, {"X": FEED["X"][:2]})


def test_sequences_and_values_of_unknown_type_cross_over():
    nodes = [
        make_node("Trilu", ["X"], ["smooth"], domain="com.microsoft"),
        make_node("SequenceConstruct", ["X"], ["list"]),
        lstm("smooth"),
        make_node("SequenceInsert", ["list", "Y"], ["longer"]),
        make_node("SequenceAt", ["longer", "last"], ["y"]),
        make_node("MatMul", ["smooth", "head"], ["side"]),
        make_node("Add", ["side", "Y"], ["z"]),
    ]
    built = model(nodes, FEED, ["y", "z"], WEIGHTS | {"last": np.int64(-1), "head": np.ones((4, 6), np.float32)})
    built.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    check(built)


def test_sparse_initializers():
    built, flat = model([lstm()], FEED, ["Y"], only(WEIGHTS, "W", "B")), WEIGHTS["R"].reshape(-1)
    parts = numpy_helper.from_array(flat[::2], "R"), numpy_helper.from_array(np.arange(0, flat.size, 2))
    built.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, WEIGHTS["R"].shape))
    check(built)


def test_a_small_node_between_others_is_left_and_the_report_names_the_operator():
    source = sandwich(FEED["X"], WEIGHTS).SerializeToString()
    session = InferenceSession(source)
    (entry,) = session.report
    assert not entry.taken and "no Compress operator, which the node 'to_X' needs" in entry.reason
    assert "Compress" in session.explain({"x": FEED["X"]})
    assert_close(session.run(None, {"x": FEED["X"]}), reference(source, {"x": FEED["X"]}), 0)


def test_a_large_node_between_others_is_taken_with_its_neighbours():
    arrays = only(operands("LSTM", 20, 1, 4, 128), *"XWRB")
    feed = {"x": arrays.pop("X")}
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        unsupported("x", "X"),
        recurrent_node("LSTM", arrays | {"X": 0}, ["Y"]),
    ]
    nodes += [
        make_node("Slice", ["shape", "zero", "two"], ["leading"]),
        make_node("Concat", ["leading", "rest"], ["flat"], axis=0),
    ]
    nodes += [make_node("Reshape", ["Y", "flat"], ["rows"]), unsupported("rows", "y")]
    constants = arrays | EVERY | {"zero": [0], "two": [2], "rest": [-1]}
    source = model(nodes, feed, ["y", "flat"], constants, [0]).SerializeToString()
    session = InferenceSession(source)
    for steps in range(20, 8, -1):
        part = {"x": feed["x"][:steps]}
        assert_close(session.run(None, part), reference(source, part))
        assert calls(session, part) == ["ONNX", "tilestep", "ONNX"] if steps == 9 else session.report[0].taken


def test_threads_share_both_products_of_a_wide_gru(threads):
    threads(2)
    source, feed = single("GRU", only(operands("GRU", 50, 1, hidden=400), *"XWR"))
    session = InferenceSession(source)
    assert_close(session.run(None, feed), reference(source, feed))
    assert session.report[0].taken


def test_large_products_are_left_by_their_shapes_alone():
    w = np.ones((512, 512), np.float32)
    small, large = ({"x": np.ones((rows, 512), np.float32)} for rows in (1, 2000))
    source = model([make_node("MatMul", ["x", "w"], ["y"])], small, ["y"], {"w": w}, [0]).SerializeToString()
    session = InferenceSession(source)
    assert calls(session, large) == ["ONNX"] and not session.report[0].taken
    assert "large products" in session.report[0].reason
    assert calls(session, small) == ["tilestep"] and session.report[0].taken
    assert_close(session.run(None, large), reference(source, large), 0)


@pytest.mark.parametrize("take_all", [False, True])
def test_the_interface_is_onnx_runtime_s(take_all):
    built = onnx.load_from_string(single("LSTM", ARRAYS, dynamic=[0])[0])
    helper.set_model_props(built, {"rate": "16000"})
    source = onnx.shape_inference.infer_shapes(built).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = InferenceSession(source, options, ["CPUExecutionProvider"], take_all=take_all)
    theirs = onnxruntime.InferenceSession(source)
    for method in ("get_inputs", "get_outputs"):
        assert list(map(str, getattr(ours, method)())) == list(map(str, getattr(theirs, method)()))
    assert ours.get_modelmeta().custom_metadata_map == {"rate": "16000"}
    assert ours.get_providers() == theirs.get_providers()
    assert "up to 1 thread" in ours.explain(FEED)
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.force_spinning_stop")
    x = FEED["X"]
    for fed in (x, x.tolist(), np.asfortranarray(x), onnxruntime.OrtValue.ortvalue_from_numpy(x)):
        assert_close(ours.run(["Y_c", "Y"], {"X": fed}, onnxruntime.RunOptions()), theirs.run(["Y_c", "Y"], FEED))
    binding = ours.io_binding()
    binding.bind_cpu_input("X", x)
    binding.bind_output("Y")
    ours.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), theirs.run(["Y"], FEED))
    for names, feed, message in [(["Z"], FEED, "no output 'Z'"), (None, {}, "lacks"), (None, {"X": x[:, :2]}, "shape")]:
        with pytest.raises(InvalidInput, match=message):
            ours.run(names, feed)
    ours.set_providers(["CPUExecutionProvider"])
    assert not ours.report[0].taken
    assert_close(ours.run(None, FEED), theirs.run(None, FEED), 0)


def test_a_model_with_no_recurrent_node_and_files_that_are_no_models(tmp_path):
    source = model([make_node("Neg", ["X"], ["y"])], FEED, ["y"]).SerializeToString()
    session = InferenceSession(source)
    assert [(entry.op_type, entry.taken) for entry in session.report] == [("model", True)]
    assert_close(session.run(None, FEED), [-FEED["X"]])
    with pytest.raises(Exception, match="INVALID_PROTOBUF"):
        InferenceSession(single("LSTM", ARRAYS)[0][:-40])
    with pytest.raises(Exception, match="NO_SUCHFILE"):
        InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="precision is 'int4'"):
        InferenceSession(source, precision="int4")


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 1e-3), ("int8", 5e-2)])
def test_precision(precision, tolerance):
    source, feed = single("LSTM", only(operands("LSTM", inputs=64, hidden=64), *"XWRB"))
    session = InferenceSession(source, precision=precision)
    assert precision in session.report[0].reason
    assert_close(session.run(None, feed), reference(source, feed), tolerance)
    assert not np.array_equal(session.run(None, feed)[0], InferenceSession(source).run(None, feed)[0])


def test_many_threads_share_a_session():
    source = sandwich(FEED["X"], WEIGHTS, dynamic=[0]).SerializeToString()
    session, feeds = InferenceSession(source, take_all=True), [{"x": FEED["X"][: 1 + n % 5] * n} for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for feed, found in zip(feeds, pool.map(lambda feed: session.run(None, feed), feeds), strict=True):
            assert_close(found, reference(source, feed))


def test_plans_follow_the_back_end():
    session = check(sandwich(FEED["X"], WEIGHTS), {"x": FEED["X"]})
    compiled = session.run(None, {"x": FEED["X"]})
    with ts.interpreted():
        assert_close(session.run(None, {"x": FEED["X"]}), compiled)


@pytest.mark.parametrize(("stop", "step"), [(1000, 1), (50, 1), (1000, 2)])
def test_lengths_that_change_from_call_to_call(stop, step):
    bounds = {"start": np.array([1]), "stop": np.array([stop]), "axis": np.array([0]), "step": np.array([step])}
    nodes = [make_node("Slice", ["X", *bounds], ["part"]), lstm("part")]
    source = model(nodes, FEED, ["Y"], WEIGHTS | bounds, dynamic=[0]).SerializeToString()
    session = InferenceSession(source, take_all=True)
    for steps in (40, 60, 45, 33, 63, 32, 51, 48):
        feed = only(operands("LSTM", steps), "X")
        assert_close(session.run(None, feed), reference(source, feed))


def test_weights_whose_sizes_change_from_call_to_call():
    def feed(hidden):
        return only(operands("GRU", hidden=hidden), *"XWR")

    source = model([make_node("GRU", [*"XWR"], ["Y"])], feed(2), ["Y"], {}, dynamic=[0, 1, 2]).SerializeToString()
    session = InferenceSession(source, take_all=True)
    for hidden in (2, 3, 4, 5):
        arrays = feed(hidden)
        alone = single("GRU", arrays)
        assert_close(session.run(None, arrays), reference(*alone)[:1])


def test_options_that_write_files_get_only_the_whole_model(tmp_path):
    source, feed = single("LSTM", ARRAYS)
    options, saved = onnxruntime.SessionOptions(), tmp_path / "optimised.onnx"
    options.optimized_model_filepath, options.profile_file_prefix = str(saved), str(tmp_path / "profile")
    options.enable_profiling = True
    saved.write_bytes(b"earlier")
    InferenceSession(source, options, take_all=True).run(None, feed)
    assert list(tmp_path.iterdir()) == [saved] and saved.read_bytes() == b"earlier"
    profile = InferenceSession(source, options).end_profiling()
    assert {str(path) for path in tmp_path.iterdir()} == {str(saved), profile}
    assert_close(reference(str(saved), feed), reference(source, feed))


def test_a_run_can_be_terminated():
    source, feed = single("LSTM", ARRAYS)
    session, options = InferenceSession(source, take_all=True), onnxruntime.RunOptions()
    assert_close(session.run(None, feed, options), reference(source, feed))
    options.terminate = True
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, feed, options)

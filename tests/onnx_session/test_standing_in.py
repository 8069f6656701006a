"""The session behaves as ONNX Runtime's, under every option, subclass and tool that works on that."""

import gc
import os
import subprocess
import sys
import types
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import assert_close, make_node, model, only, operands, reference
from onnxruntime import InferenceSession as Original
from onnxruntime import OrtValue, SessionOptions

import tilestep.onnx
from tilestep.onnx import InferenceSession, InvalidInput
from tilestep.onnx.importer import evaluate
from tilestep.onnx.model import Model

ARRAYS = only(operands("LSTM", inputs=16), *"XWRB")
FEED, WEIGHTS = only(ARRAYS, "X"), only(ARRAYS, *"WRB")
OTHER_WEIGHTS = {name: -array for name, array in WEIGHTS.items()}
EVERY = {"every": np.ones(9, bool)}


def lstm_model(weights=WEIGHTS, divided=False, inputs=FEED, **keywords):
    """Tilestep lacks Compress, which here changes nothing."""
    last = make_node("Compress", ["Y", "every"], ["y"], axis=0) if divided else make_node("Identity", ["Y"], ["y"])
    nodes = [make_node("LSTM", [*"XWRB"], ["Y"], hidden_size=6), last]
    return model(nodes, inputs, ["y"], weights | (EVERY if divided else {}), **keywords)


SOURCE = lstm_model().SerializeToString()
EXPECTED = reference(SOURCE, FEED)


def save(built, path, external):
    path.with_name("data.bin").unlink(missing_ok=True)
    onnx.save(built, path, save_as_external_data=external, location="data.bin", size_threshold=64)
    return path


def by_binding(session):
    binding = onnxruntime.IOBinding(session)
    binding.bind_cpu_input("X", FEED["X"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("divided", [False, True])
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("deleted", [False, True])
def test_a_session_holds_the_weights_that_it_opened(tmp_path, divided, external, deleted):
    path = save(lstm_model(divided=divided), tmp_path / "model.onnx", external)
    session = InferenceSession(path, take_all=True)
    save(lstm_model(OTHER_WEIGHTS, divided), path, external)
    newer = InferenceSession(path, take_all=True)
    for file in list(tmp_path.iterdir()) if deleted else ():
        file.unlink()
    assert_close(session.run(None, FEED), EXPECTED)
    assert_close(by_binding(session), EXPECTED)
    assert_close(newer.run(None, FEED), reference(lstm_model(OTHER_WEIGHTS).SerializeToString(), FEED))
    assert session.report[0].taken


@pytest.mark.parametrize("divided", [False, True])
@pytest.mark.parametrize("way", ["initializer", "external initializers", "files in memory", "folder"])
def test_every_way_of_supplying_weights(tmp_path, way, divided):
    options, values = SessionOptions(), [OrtValue.ortvalue_from_numpy(array) for array in WEIGHTS.values()]
    source = save(lstm_model(divided=divided), tmp_path / "model.onnx", True).read_bytes()
    data = (tmp_path / "data.bin").read_bytes()
    if way == "folder":
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    else:
        (tmp_path / "data.bin").unlink()
    if way == "initializer":
        source = lstm_model(OTHER_WEIGHTS, divided).SerializeToString()
        for name, value in zip(WEIGHTS, values, strict=True):
            options.add_initializer(name, value)
    elif way == "external initializers":
        options.add_external_initializers(list(WEIGHTS), values)
    elif way == "files in memory":
        options.add_external_initializers_from_files_in_memory(["data.bin"], [data], [len(data)])
    session = InferenceSession(source, options, take_all=True)
    assert_close(session.run(None, FEED), EXPECTED)
    assert_close(by_binding(session), EXPECTED)
    assert session.report[0].taken


def test_missing_external_weights_fail_as_the_session_opens(tmp_path):
    path = save(lstm_model(), tmp_path / "model.onnx", True)
    (tmp_path / "data.bin").unlink()
    with pytest.raises(Exception, match=r"data\.bin"):
        InferenceSession(path)


def test_a_lora_adapter(tmp_path):
    source = lstm_model(inputs=FEED | only(WEIGHTS, "R")).SerializeToString()
    file, value = onnxruntime.AdapterFormat(), OrtValue.ortvalue_from_numpy(OTHER_WEIGHTS["R"])
    file.set_parameters({"R": value})
    file.export_adapter(str(tmp_path / "adapter"))
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "adapter"))
    options.add_active_adapter(adapter)
    session = InferenceSession(source)
    assert_close(session.run(None, FEED), EXPECTED)
    assert_close(session.run(None, FEED, options), reference(source, FEED | only(OTHER_WEIGHTS, "R")))


def test_free_dimension_overrides_are_enforced():
    options = SessionOptions()
    options.add_free_dimension_override_by_name("X_0", 5)
    source = lstm_model(dynamic=[0]).SerializeToString()
    session, original = InferenceSession(source, options), Original(source, options)
    assert_close(session.run(None, FEED), EXPECTED)
    assert session.report[0].taken
    assert str(session.get_inputs()[0]) == str(original.get_inputs()[0])
    with pytest.raises(InvalidInput, match=r"has shape \(3, 3, 16\); expected \(5, 3, 16\)"):
        session.run(None, {"X": FEED["X"][:3]})


def test_changing_the_options_later_changes_nothing():
    options, value = SessionOptions(), OrtValue.ortvalue_from_numpy(OTHER_WEIGHTS["R"])
    session = InferenceSession(SOURCE, options)
    options.add_initializer("R", value)
    assert_close(by_binding(session), EXPECTED)


def test_the_rest_of_the_interface_opens_onnx_runtime_when_it_is_needed():
    session = InferenceSession(SOURCE)
    assert isinstance(session, Original) and isinstance(session.get_inputs()[0], onnxruntime.NodeArg)
    assert not hasattr(session, "_no_such_thing") and "_sess" not in vars(session)
    assert_close(by_binding(session), EXPECTED)
    (value,) = session.run_with_ort_values(None, {"X": OrtValue.ortvalue_from_numpy(FEED["X"])})
    assert_close([value.numpy()], EXPECTED)
    assert session.report[0].taken


@pytest.mark.parametrize("divided", [False, True])
@pytest.mark.parametrize("take_all", [False, True])
def test_a_subclass_s_run_is_entered_once_a_call(divided, take_all):
    class Counting(InferenceSession):
        def __init__(self, *arguments, **keywords):
            self.model, self.report, self.calls = "its own", "and this", 0
            super().__init__(*arguments, **keywords)

        def run(self, *arguments):
            self.calls += 1
            return super().run(*arguments)

    session = Counting(lstm_model(divided=divided, dynamic=[0]).SerializeToString(), take_all=take_all)
    for _ in range(2):
        assert_close(session.run(None, FEED), EXPECTED)
    assert (session.calls, session.model, session.report) == (2, "its own", "and this")


@pytest.mark.parametrize("divided", [False, True])
def test_assigning_it_in_onnx_runtime_s_place(monkeypatch, divided):
    monkeypatch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    session = onnxruntime.InferenceSession(lstm_model(divided=divided).SerializeToString(), take_all=True)
    assert_close(session.run(None, FEED), EXPECTED)
    assert_close(by_binding(session), EXPECTED)


def test_install_reaches_modules_that_have_imported_the_class(monkeypatch):
    early, late, ours = (types.ModuleType(name) for name in ("early", "late", "ours"))
    for module in early, late, ours:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    early.InferenceSession, ours.InferenceSession = Original, InferenceSession
    try:
        tilestep.onnx.install()
        tilestep.onnx.install()
        late.InferenceSession = onnxruntime.InferenceSession
        sessions = [module.InferenceSession(SOURCE) for module in (onnxruntime, early, late)]
    finally:
        tilestep.onnx.uninstall()
    for session in sessions:
        assert_close(session.run(None, FEED), EXPECTED)
        assert session.report[0].taken
    assert onnxruntime.InferenceSession is early.InferenceSession is late.InferenceSession is Original
    assert ours.InferenceSession is InferenceSession


def test_precision_takes_what_would_be_left_and_warns_if_it_cannot():
    arrays = only(operands("LSTM", inputs=64, hidden=64), *"XWRB")
    feed = {"X": arrays.pop("X")}
    nodes = [make_node("LSTM", [*"XWRB"], ["Y"], hidden_size=64), make_node("Compress", ["Y", "every"], ["y"], axis=0)]
    source = model(nodes, feed, ["y"], arrays | EVERY).SerializeToString()
    assert not InferenceSession(source).report[0].taken
    (narrow,), (exact,) = InferenceSession(source, precision="int8").run(None, feed), reference(source, feed)
    assert 1e-4 < abs(narrow - exact).max() < 5e-2
    source = model(nodes[1:], {"Y": exact}, ["y"], EVERY).SerializeToString()
    with pytest.warns(UserWarning, match="precision has no effect.*no Compress operator"):
        InferenceSession(source, precision="int8")


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads as Linux shows them")
def test_the_parts_of_a_divided_model_do_not_each_get_threads():
    arrays, nodes = only(operands("RNN", inputs=6), *"XWR"), []
    for k in range(30):
        nodes.append(make_node("RNN", [f"x{k}", "W", "R"], [f"y{k}"], hidden_size=6))
        nodes.append(make_node("Compress", [f"y{k}", "every"], [f"kept{k}"], axis=0))
        nodes.append(make_node("Squeeze", [f"kept{k}", "one"], [f"x{k + 1}"]))
    feed, options = {"x0": arrays.pop("X")}, SessionOptions()
    source = model(nodes, feed, ["x30"], arrays | EVERY | {"one": [1]}).SerializeToString()
    expected, options.intra_op_num_threads = reference(source, feed), 2
    before = len(os.listdir("/proc/self/task"))
    session = InferenceSession(source, options, take_all=True)
    assert_close(session.run(None, feed), expected)
    assert all(entry.taken for entry in session.report) and len(os.listdir("/proc/self/task")) <= before + 3


def test_memory_levels_off_while_length_and_batch_vary():
    import tracemalloc

    rng, session = np.random.default_rng(0), InferenceSession(lstm_model(dynamic=[0, 1]).SerializeToString())
    x = np.zeros((1000 * 32, 16), np.float32)

    def grown_by(calls):
        before = tracemalloc.get_traced_memory()[0]
        for steps, batch in zip(rng.integers(512, 1000, calls), rng.integers(25, 29, calls), strict=True):
            session.run(None, {"X": x[: steps * batch].reshape(steps, batch, 16)})
        return tracemalloc.get_traced_memory()[0] - before

    grown_by(50)
    tracemalloc.start()
    growth = grown_by(300)
    tracemalloc.stop()
    assert growth < 500_000 and session.report[0].reason == "the whole model is compiled"


def test_a_dropped_session_gives_its_memory_back_at_once():
    session = InferenceSession(SOURCE)
    session.run(None, FEED)
    gc.disable()
    try:
        alive = weakref.ref(session)
        del session
        assert alive() is None
    finally:
        gc.enable()


def in_a_new_process(code, *arguments):
    prelude = "import sys, numpy as np, onnxruntime\nfrom tilestep.onnx import InferenceSession\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_a_cached_model_needs_neither_the_importer_nor_a_session_of_onnx_runtime(tmp_path):
    path = save(lstm_model(), tmp_path / "model.onnx", False)
    np.save(tmp_path / "x.npy", FEED["X"])
    (y,) = InferenceSession(path).run(None, FEED)
    code = """
onnxruntime.capi.onnxruntime_inference_collection.InferenceSession.__init__ = None
(y,) = InferenceSession(sys.argv[1]).run(None, {"X": np.load(sys.argv[2])})
print(y.tobytes().hex(), "onnx" in sys.modules, "tilestep.onnx.importer" in sys.modules)
"""
    assert in_a_new_process(code, path, tmp_path / "x.npy") == [y.tobytes().hex(), "False", "False"]


def test_a_model_that_is_left_is_not_read_into_memory(tmp_path):
    import tracemalloc

    feed, head = {"X": FEED["X"]}, {"head": np.ones((6, 2_000_000), np.float32)}
    nodes = [make_node("LSTM", [*"XWRB"], ["Y"], hidden_size=6), make_node("MatMul", ["Y", "head"], ["y"])]
    path = save(model(nodes, feed, ["y"], WEIGHTS | head), tmp_path / "model.onnx", False)
    InferenceSession(SOURCE)  # the imports
    tracemalloc.start()
    session = InferenceSession(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not session.report[0].taken and peak < path.stat().st_size / 10


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_file_behaves_as_in_onnx_runtime(seed):
    rng, damaged = np.random.default_rng(seed), bytearray(SOURCE)
    place = rng.choice([*range(110), *range(-80, 0)])  # where the nodes and the declarations are
    damaged[place] ^= 1 << rng.integers(8)
    source = bytes(damaged[: len(damaged) if seed % 8 else rng.integers(len(damaged))])
    try:
        expected = Original(source, enable_fallback=0).run(None, FEED)
    except Exception as error:
        if "LSTMBase" in str(error) and "hidden_size" in str(error):  # which ONNX makes optional
            return assert_close(InferenceSession(source).run(None, FEED), EXPECTED)
        with pytest.raises((type(error), InvalidInput)):
            InferenceSession(source, enable_fallback=0).run(None, FEED)
    else:
        assert_close(InferenceSession(source).run(None, FEED), expected)


def test_a_weight_that_is_cut_short_fails_as_the_session_opens():
    built = lstm_model()
    built.graph.initializer[0].raw_data = built.graph.initializer[0].raw_data[:-4]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        InferenceSession(built.SerializeToString())


def test_a_wrong_shape_names_its_node():
    feed = {"a": np.ones((2, 3), np.float32), "b": np.ones((4, 5), np.float32)}
    source = model([make_node("MatMul", ["a", "b"], ["y"], "head")], feed, ["y"], dynamic=[0, 1]).SerializeToString()
    with pytest.raises(InvalidInput, match=r"MatMul node 'head': shapes \(2, 3\) and \(4, 5\) cannot be multiplied"):
        InferenceSession(source, take_all=True).run(None, feed)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="Name:'head'"):
        InferenceSession(source).run(None, feed)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integers_divided_by_zero(op):
    feed = {"a": np.array([7, -7, 7, -7]), "b": np.array([2, 2, -2, -2])}
    source = model([make_node(op, ["a", "b"], ["y"], "ratio")], feed, ["y"]).SerializeToString()
    session = InferenceSession(source)
    assert_close(session.run(None, feed), reference(source, feed), 0)
    with pytest.raises(InvalidInput, match="ratio, which divides integers by zero"):
        session.run(None, feed | {"b": np.array([2, 0, 1, 1])})


def test_what_the_compiler_fails_on_goes_to_onnx_runtime(monkeypatch, tmp_path):
    monkeypatch.setenv("TILESTEP_CACHE", str(tmp_path))
    monkeypatch.setattr("tilestep.graph.Graph.add_to", lambda *arguments: 1 / 0)
    session = InferenceSession(SOURCE)
    assert_close(session.run(None, FEED), EXPECTED, 0)
    assert not session.report[0].taken and "could not be compiled" in session.report[0].reason


def test_ten_thousand_nodes_in_any_order():
    import tilestep.graph as g

    nodes = [make_node("Neg" if k % 100 == 0 else "Identity", [f"v{k}"], [f"v{k + 1}"]) for k in range(10_000)]
    built = model(nodes[::-1], {"v0": FEED["X"]}, ["v10000"])
    (y,) = evaluate(Model(built), {"v0": g.asarray(FEED["X"])})
    assert_close([np.array(y.constant)], [FEED["X"]], 0)

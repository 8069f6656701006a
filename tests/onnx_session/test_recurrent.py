"""The specifications of LSTM, GRU and RNN, one node at a time."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import GATES, assert_close, assert_compiled_whole, make_node, model, only, operands, reference, single

import tilestep as ts
from tilestep.onnx import InferenceSession, InvalidInput

PLAIN = ("X", "W", "R", "B", "initial_h", "initial_c")
ACTIVATIONS = {  # how many of alpha and beta each takes
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


def run(source, feed):
    session = InferenceSession(source, take_all=True)
    assert [entry.taken for entry in session.report] == [True]
    return session.run(None, feed)


@st.composite
def nodes(draw):
    op, direction = draw(st.sampled_from(list(GATES))), draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    directions, attributes = 1 + (direction == "bidirectional"), {"direction": direction}
    sizes = [draw(st.integers(1, most)) for most in (7, 4, 5, 6)]
    arrays = operands(op, *sizes, directions, seed=draw(st.integers(0, 99)))
    arrays = {role: array for role, array in arrays.items() if role in "XWR" or draw(st.booleans())}
    if draw(st.booleans()):
        attributes["clip"] = draw(st.sampled_from([0.3, 1.5]))
    if op != "RNN":
        attributes["input_forget" if op == "LSTM" else "linear_before_reset"] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        count = directions * {"LSTM": 3, "GRU": 2, "RNN": 1}[op]
        names = attributes["activations"] = [draw(st.sampled_from(list(ACTIVATIONS))) for _ in range(count)]
        for key, needs in (("activation_alpha", 1), ("activation_beta", 2)):
            used = sum(ACTIVATIONS[name] >= needs for name in names)
            if numbers := [draw(st.sampled_from([0.15, 0.4, 0.7])) for _ in range(used)]:
                attributes[key] = numbers
    outputs = [name if draw(st.booleans()) else "" for name in ["Y", "Y_h", "Y_c"][: 2 + (op == "LSTM")]]
    fed = draw(st.sampled_from(["", "WRBP", "R"]))
    return single(op, arrays, fed, outputs if any(outputs) else None, **attributes)


@settings(max_examples=50)
@given(nodes())
def test_any_node_on_the_interpreter_matches_onnx_runtime(case):
    with ts.interpreted():
        assert_close(run(*case), reference(*case), 1e-4)


@settings(max_examples=6)
@given(nodes())
def test_any_compiled_node_matches_onnx_runtime(case):
    assert_close(run(*case), reference(*case), 1e-4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_without_alpha_or_beta(name):
    arrays, attributes = only(operands("GRU"), *PLAIN), {"activations": ["Sigmoid", name], "linear_before_reset": 1}
    specified = {"activation_alpha": [1.0]} if name == "ThresholdedRelu" else {}  # ONNX Runtime's default is wrong
    with ts.interpreted():
        assert_close(
            run(*single("GRU", arrays, **attributes)), reference(*single("GRU", arrays, **attributes, **specified))
        )


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {"activations": ["HardSigmoid", "Softsign", "Elu"]}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        ("GRU", {"linear_before_reset": 1}),
    ],
)
def test_graphs_that_differ_in_one_attribute(op, attributes):
    arrays = only(operands(op), *PLAIN)
    usual, other = single(op, arrays), single(op, arrays, **attributes)
    assert_close(run(*usual), reference(*usual))
    assert_close(run(*other), reference(*other))
    assert np.abs(run(*usual)[0] - run(*other)[0]).max() > 1e-2


@pytest.mark.parametrize("op", GATES)
def test_layout_1_runs_without_being_asked(op):
    arrays = operands(op, steps=3, batch=2, directions=2)
    y, *states = reference(*single(op, arrays))
    swapped = {role: arrays[role].swapaxes(0, 1) for role in only(arrays, "X", "initial_h", "initial_c")}
    source, feed = single(op, arrays | swapped, layout=1)
    session = InferenceSession(source)
    assert "layout=1" in session.report[0].reason
    assert [value.name for value in session.get_inputs()] == list(feed)
    with ts.interpreted():
        assert_close(session.run(None, feed), [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize("op", GATES)
def test_the_final_state_of_an_empty_row_is_zero(op):
    case = single(op, only(operands(op, steps=3, batch=2), *PLAIN) | {"sequence_lens": np.int32([3, 0])})
    y, *states = found = run(*case)
    assert_close(found, reference(*case))
    assert not y[:, :, 1].any() and not any(state[:, 1].any() for state in states)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_no_steps_or_no_rows(steps, batch):
    found = run(*single("LSTM", only(operands("LSTM", steps, batch), *PLAIN)))
    assert_close(found, [np.zeros(shape, np.float32) for shape in [(steps, 1, batch, 6), *[(1, batch, 6)] * 2]])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float16, 2e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_element_types(dtype, tolerance):
    arrays = only(operands("LSTM", dtype=dtype), *PLAIN)
    source, feed = single("LSTM", arrays, opset=22)
    found = InferenceSession(source).run(None, feed)
    assert all(array.dtype == dtype for array in found)
    expected = reference(*single("LSTM", {role: array.astype(np.float32) for role, array in arrays.items()}))
    assert_close([array.astype(np.float32) for array in found], expected, tolerance)


@pytest.mark.parametrize("opset", [1, 3, 7, 13, 22])
def test_opsets(opset):
    arrays = only(operands("GRU"), *PLAIN)
    source, feed = single("GRU", arrays, opset=opset, **({"output_sequence": 1} if opset < 7 else {}))
    assert_close(InferenceSession(source).run(None, feed), reference(*single("GRU", arrays)))


def test_hidden_size_is_optional():
    arrays = only(operands("GRU"), *PLAIN)
    assert_close(run(*single("GRU", arrays, hidden_size=None)), reference(*single("GRU", arrays)))


def test_weights_fed_at_run_time_are_never_stale():
    source, feed = single("LSTM", only(operands("LSTM"), *PLAIN), fed="WRB")
    session = InferenceSession(source)
    for role in "WRB":
        session.run(None, feed)
        feed[role] *= -2
        assert_close(session.run(None, feed), reference(source, feed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial_h": np.zeros((4, 1, 1), np.float32)}, r"initial_h has shape \(4, 1, 1\); expected \(1, 3, 6\)"),
        ({"X": np.zeros((5, 3, 9), np.float32)}, r"LSTM node 'node': X has shape \(5, 3, 9\); expected"),
        ({"X": np.zeros((5, 3), np.float32)}, r"'X' has shape \(5, 3\); expected \(any, any, any\)"),
        ({"X": np.zeros((5, 3, 4))}, "'X' has type float64; expected float32"),
        ({"sequence_lens": np.int32([1, 6, 1])}, "lengths must lie .* in node"),
        ({"sequence_lens": np.int32([1, -1, 1])}, "lengths must lie .* in node"),
        ({"x": np.zeros(1)}, "no input 'x'"),
    ],
)
def test_bad_feeds(change, message):
    source, feed = single("LSTM", only(operands("LSTM"), *PLAIN, "sequence_lens"), dynamic=range(3))
    session = InferenceSession(source, take_all=True)
    before = session.run(None, feed)
    with pytest.raises(InvalidInput, match=message):
        session.run(None, feed | change)
    assert_close(session.run(None, feed), before, 0)


@pytest.mark.parametrize(
    "attributes",
    [{"activations": ["Gelu", "Tanh"]}, {"activations": ["Tanh"]}, {"direction": "up"}, {"colour": 1}, {"clip": -1.0}],
)
def test_an_attribute_is_never_ignored(attributes):
    source, feed = single("GRU", only(operands("GRU"), *PLAIN), **attributes)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        InferenceSession(source, take_all=True).run(None, feed)


@pytest.mark.parametrize("link", ["lengths", "a state", "y is wanted"])
def test_layers_that_feed_one_another_run_as_a_pipeline(link, monkeypatch):
    monkeypatch.setattr("tilestep.onnx.compiled.get_num_threads", lambda: 2)
    layers = [operands("LSTM", 1000, 1, 6 if number else 4, seed=number) for number in range(3)]
    nodes, constants, feed = [], {"axis": [1]}, {"X0": layers[0]["X"], "lengths": np.array([900], np.int32)}
    for n, arrays in enumerate(layers):
        constants |= {f"{role}{n}": arrays[role] for role in "WRB"}
        feed |= {f"h{n}": arrays["initial_h"], f"c{n}": arrays["initial_c"]}
        inputs = [*(f"{role}{n}" for role in "XWRB"), "lengths" * (link == "lengths"), f"h{n}", f"c{n}"]
        inputs[-1] = f"twice{n - 1}" if n and link == "a state" else inputs[-1]
        nodes.append(make_node("LSTM", inputs, [f"Y{n}", f"H{n}", f"C{n}"], hidden_size=6))
        nodes.append(make_node("Add", [f"C{n}", f"C{n}"], [f"twice{n}"]))
        nodes.append(make_node("Squeeze", [f"Y{n}", "axis"], [f"X{n + 1}"]))
    outputs = ["X3", "H0", "H2", "twice0", "twice1", "twice2", *["Y0", "X2"] * (link == "y is wanted")]
    session = assert_compiled_whole(model(nodes, feed, outputs, constants), feed)
    assert ("pipeline: the 3 layers" in session.explain(feed)) == (link == "lengths")

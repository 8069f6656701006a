"""Stacks from ONNX files, judged by ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import tilestep as ts

X = np.random.default_rng(0).standard_normal((4, 4, 4), np.float32)


def recurrent(op_type, x, y, directions=1, peepholes=False, **attributes):
    """A node named `y`, with H = 4, and constants for its weights."""
    rows, rng = 4 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type], np.random.default_rng(list(y.encode()))
    shapes = {"W": (rows, 4), "R": (rows, 4), "B": (2 * rows,)} | ({"P": (12,)} if peepholes else {})
    arrays = {y + name: rng.uniform(-0.5, 0.5, (directions, *shape)).astype("f4") for name, shape in shapes.items()}
    inputs = [x, *list(arrays)[:3], *["", "", "", y + "P"] * peepholes]
    attributes.setdefault("direction", ["forward", "bidirectional"][directions - 1])
    node = helper.make_node(op_type, inputs, [y], y, hidden_size=4, **attributes)
    return [*(constant(name, array) for name, array in arrays.items()), node]


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def graph(nodes, *inputs):
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape if name == "x" else None) for name in names]
        for names in (inputs, nodes[-1].output)
    )
    return helper.make_graph(nodes, "graph", inputs, outputs)


@pytest.fixture
def save(tmp_path):
    def saved(nodes, *inputs):
        model = helper.make_model(graph(nodes, "x", *inputs), opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return saved


def assert_agrees(path, stack=None):
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
    found, _ = (stack or ts.weights.load(path))(X)
    np.testing.assert_allclose(found, y.transpose(0, 2, 1, 3).reshape(4, 4, -1), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Tanh"] * 2}),
        ("LSTM", {"peepholes": True}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {}),
        ("RNN", {"activations": ["Relu"] * 2}),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Relu"] * 2, "activation_alpha": [0.25] * 2, "clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_nodes(save, op_type, attributes):
    assert_agrees(save(recurrent(op_type, "x", "y", 2, **attributes)))


@pytest.mark.parametrize(
    "attributes",
    [{"direction": "reverse"}, {"activations": ["Relu", "Tanh"], "directions": 2}],
)
def test_no_attribute_is_ignored(save, attributes):
    with pytest.raises(ValueError, match=f"({next(iter(attributes))}|in reverse).*InferenceSession"):
        ts.RNN.load(save(recurrent("RNN", "x", "y", **attributes)))


def test_the_weights_left_out_are_named(save):
    *weights, node = recurrent("RNN", "x", "y")
    node.input.extend(["", "learned"])
    assert ts.RNN.load(save([*weights, constant("learned", X[:1]), node])).left_out == ("learned",)


def test_layout_sets_batch_first(save):
    assert ts.RNN.load(save(recurrent("RNN", "x", "y", layout=1))).batch_first


@pytest.mark.parametrize(
    ("between", "stacked"),
    [
        ([("Squeeze", [1])], True),
        ([("Reshape", [4, 4, 4])], True),
        ([("Transpose", [0, 2, 1, 3]), ("Reshape", [0, 0, -1])], True),
        ([("Transpose", [2, 0, 1, 3]), ("Reshape", [0, 0, -1]), ("Transpose", [1, 0, 2])], True),
        ([("Squeeze", [1]), ("Transpose", [1, 0, 2])], False),
        ([("Transpose", [0, 1, 3, 2]), ("Reshape", [4, 4, 4])], False),
        ([("Reshape", [2, 8, 4])], False),
        ([("Squeeze", [1]), ("Mul", np.float32(2))], False),
    ],
)
def test_only_layers_that_feed_each_other_are_stacked(save, between, stacked):
    nodes, value = recurrent("RNN", "x", "first"), "first"
    for op_type, operand in between:
        if op_type == "Transpose":
            nodes.append(helper.make_node(op_type, [value], [value + "+"], perm=operand))
        else:
            nodes += [constant(value + "c", operand), helper.make_node(op_type, [value, value + "c"], [value + "+"])]
        value += "+"
    path = save(nodes + recurrent("RNN", value, "second"))
    if stacked:
        assert_agrees(path)
    else:
        with pytest.raises(ValueError, match=r"several.*'first' \(RNN\), 'second' \(RNN\)"):
            ts.RNN.load(path)
    assert ts.RNN.load(path, "second").num_layers == 1


def test_weights_computed_inside_a_branch(save):
    *weights, node = recurrent("RNN", "x", "y")
    node.input[1] = "negated"
    inner = graph([helper.make_node("Neg", ["yW"], ["negated"]), node])
    other = graph([helper.make_node("Identity", ["yB"], ["z"])])
    branch = helper.make_node("If", ["yes"], ["out"], then_branch=inner, else_branch=other)
    assert_agrees(save([*weights, constant("yes", True), branch]))


def test_weights_behind_a_long_chain_of_nodes(save):
    *weights, node = recurrent("RNN", "x", "y")
    chain = [helper.make_node("Identity", [f"w{n - 1}" if n else "yW"], [f"w{n}"]) for n in range(2000)]
    node.input[1] = "w1999"
    assert_agrees(save([*weights, *chain, node]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "bidirectional"}, r"W has shape \(1, 4, 4\); expected \(2, 4, 4\)"),
        ({"direction": "sideways"}, "'sideways' with layout 0 has no meaning"),
        ({"activations": ["Swish"]}, "no activation called 'swish'"),
        ({"gain": 2.0}, "attribute 'gain' is not one that opset 17 defines"),
    ],
)
def test_a_node_without_a_meaning_is_refused_and_its_neighbour_loads(save, attributes, message):
    path = save([*recurrent("RNN", "x", "wrong", **attributes), *recurrent("RNN", "x", "right")])
    with pytest.raises(ValueError, match=message):
        ts.RNN.load(path, "wrong")
    assert ts.RNN.load(path, "right").hidden_size == 4


def test_a_function_whose_attribute_has_a_default(save):
    nodes = recurrent("GRU", "x", "y")
    nodes[-1].attribute.append(helper.make_attribute_ref("linear_before_reset", onnx.AttributeProto.INT))
    path = save([helper.make_node("Layer", ["x"], ["out"], domain="local")])
    model, defaults = onnx.load(path), [helper.make_attribute("linear_before_reset", 1)]
    model.functions.append(
        helper.make_function("local", "Layer", ["x"], ["y"], nodes, model.opset_import, [], defaults)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, path)
    stack = ts.GRU.load(path)
    assert_agrees(save(recurrent("GRU", "x", "y", linear_before_reset=1)), stack)


def test_weights_fed_at_run_time(save):
    with pytest.raises(ValueError, match="depend on 'yW', known only at run time"):
        ts.RNN.load(save(recurrent("RNN", "x", "y")[1:], "yW"))


@pytest.mark.filterwarnings("ignore")
def test_a_model_from_pytorch_with_external_data(tmp_path):
    module, path = torch.nn.LSTM(4, 4, 3, bidirectional=True), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.tensor(X),), path, dynamo=False)
    whole = path.read_bytes()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
    np.testing.assert_allclose(ts.LSTM.load(path)(X)[0], module(torch.tensor(X))[0].detach(), rtol=0, atol=1e-6)
    (tmp_path / "data").unlink()
    with pytest.raises(ValueError, match=r"incomplete.*data"):
        ts.LSTM.load(path)
    for size in range(2, len(whole), 499):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            ts.LSTM.load(path)

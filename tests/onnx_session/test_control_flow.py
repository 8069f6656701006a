"""If, Loop, Scan, sequences and functions, as exporters write them."""

import io
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import assert_close, assert_compiled_whole, graph, make_node, model, only, operands, reference

from tilestep.graph import Unsupported
from tilestep.onnx import InferenceSession, InvalidInput
from tilestep.onnx.importer import trace_model
from tilestep.onnx.model import Model

RNG = np.random.default_rng(0)
TO_FLOAT = {"to": onnx.TensorProto.FLOAT}
NUMBER, GO_ON = np.array(0), np.array(True)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def nodes_of(text, **attributes):
    """One node a line, as `outputs = Op inputs`. `attributes` are given by a node's first output."""
    nodes = []
    for line in text.strip().splitlines():
        outputs, (op, *inputs) = (side.split() for side in line.split("="))
        inputs = [name.strip("-") for name in inputs]
        nodes.append(make_node(op, inputs, outputs, outputs[0], **attributes.get(outputs[0], {})))
    return nodes


def branch(text, constants=None, **attributes):
    nodes = nodes_of(text, **attributes)
    return graph(nodes, {}, nodes[-1].output[:1], constants)


def test_a_masked_lstm_as_tf2onnx_writes_it():
    """The weights and a counter are carried, and the condition compares the counter with the number of steps."""
    hidden, x = 8, floats(6, 2, 5)
    state, weights = np.zeros((2, hidden), np.float32), {"w": floats(5, 4 * hidden), "r": floats(hidden, 4 * hidden)}
    body = nodes_of(
        """
        row = Gather x time
        keep = Gather mask time
        from_x = MatMul row w_in
        from_h = MatMul h r
        gates = Add from_x from_h
        i f g o = Split gates
        i_open = Sigmoid i
        f_open = Sigmoid f
        o_open = Sigmoid o
        candidate = Tanh g
        kept = Mul f_open c
        added = Mul i_open candidate
        c_new = Add kept added
        squashed = Tanh c_new
        h_new = Mul o_open squashed
        h_out = Where keep h_new h
        c_out = Where keep c_new c
        y = Identity h_out
        time_out = Add time one
        w_out = Identity w_in
        steps_out = Identity steps_in
        real_time = Cast time_out
        real_steps = Cast steps_in
        more = Less real_time real_steps
        """,
        i={"axis": 1},
        real_time=TO_FLOAT,
        real_steps=TO_FLOAT,
    )
    carried = {"time": np.int32(0), "h": state, "c": state, "w_in": weights["w"], "steps_in": np.int32(0)}
    outputs = ["more", "time_out", "h_out", "c_out", "w_out", "steps_out", "y"]
    body = graph(body, {"number": NUMBER, "go_on": GO_ON} | carried, outputs, {"one": np.int32(1)})
    nodes = nodes_of(
        """
        shape = Shape x
        length = Gather shape first
        steps = Cast length
        real_length = Cast steps
        begin = Less real_zero real_length
        end h_n c_n w_n steps_n ys = Loop - begin zero state state w steps
        out = Transpose ys
        """,
        steps={"to": onnx.TensorProto.INT32},
        real_length=TO_FLOAT,
        end={"body": body},
    )
    constants = weights | {"state": state, "zero": np.int32(0), "first": np.int64(0), "real_zero": np.float32(0)}
    feeds = [{"x": floats(steps, 2, 5), "mask": floats(steps, 2, 1) > 0} for steps in (6, 300, 400)]
    assert_compiled_whole(
        model(nodes, {"x": x, "mask": feeds[0]["mask"]}, ["out", "c_n", "end"], constants, [0]), *feeds
    )


def greedy_decoder():
    arrays = only(operands("GRU", inputs=8, hidden=8), *"WRB")
    body = nodes_of(
        """
        embedded = Gather table token
        step = Unsqueeze embedded front
        states h_out = GRU step W R B - h
        logits = MatMul h_out head
        best = ArgMax logits
        token_out = Reshape best single
        emitted = Reshape best none
        is_end = Equal emitted end
        more = Not is_end
        """,
        states={"hidden_size": 8},
        best={"axis": -1},
    )
    h, start = floats(1, 1, 8), np.array([1])
    body = graph(
        body, {"number": NUMBER, "go_on": GO_ON, "token": start, "h": h}, ["more", "token_out", "h_out", "emitted"]
    )
    constants = arrays | {"table": 3 * floats(6, 8), "head": floats(8, 6), "front": [0], "single": [1], "start": start}
    constants |= {"none": np.zeros(0, np.int64), "most": np.int64(20), "begin": GO_ON}
    nodes = nodes_of("last h_n tokens = Loop most begin start h0", last={"body": body})
    return model(nodes, {"h0": h, "end": NUMBER}, ["tokens", "h_n"], constants)


def test_a_greedy_decoder_stops_at_its_end_token():
    built = greedy_decoder()
    feeds = [{"h0": 2 * floats(1, 1, 8), "end": np.array(end)} for end in range(7)]
    session = assert_compiled_whole(built, *feeds)
    assert len({len(session.run(None, feed)[0]) for feed in feeds}) > 1
    with pytest.raises(Unsupported, match="length of the output 'tokens' is known only at run time"):
        trace_model(Model(built), feeds[0])


def test_a_loop_that_pytorch_scripted_appends_to_a_list():
    import torch

    def smooth(x):
        h, outputs = torch.zeros_like(x[0]), []
        for step in range(x.size(0)):
            h = torch.tanh(0.5 * h + x[step])
            outputs.append(h)
        return torch.stack(outputs, 1), torch.cat(outputs, 1)

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": 17, "dynamo": False}
        torch.onnx.export(torch.jit.script(smooth), (torch.zeros(3, 2, 4),), file, **options)
    assert_compiled_whole(file.getvalue(), *({"x": floats(steps, 2, 4)} for steps in (3, 400, 500)))


@pytest.mark.parametrize(("length", "is_compiled"), [(900, True), (601, True), (600, False)])
def test_slices_that_move_with_a_counter(length, is_compiled):
    """Frames of 3, 2 apart. If the last would be cut short, its shape differs."""
    body = nodes_of(
        """
        start = Mul frame two
        unclipped = Add start three
        size = Shape x
        end = Min unclipped size
        part = Slice x start end
        peak = ReduceMax part
        total_out = Add total peak
        frame_out = Add frame one
        more = Less frame_out frames
        limit = Add number pair
        places = Range number limit unit
        """
    )
    carried = {"frame": np.array([0]), "total": floats(1)}
    body = graph(body, {"number": NUMBER, "go_on": GO_ON} | carried, ["more", "frame_out", "total_out", "places"])
    constants = {"one": [1], "two": [2], "three": [3], "frames": [300], "unit": np.int64(1), "pair": np.int64(2)}
    nodes, feed = nodes_of("a b c = Loop - - zero none", a={"body": body}), {"x": floats(length)}
    source = model(nodes, feed, "abc", constants | {"zero": [0], "none": np.float32([0])}).SerializeToString()
    session = InferenceSession(source)
    assert_close(session.run(None, feed), reference(source, feed), 1e-4)
    assert session.report[0].taken == is_compiled


def test_a_carried_integer_that_only_starts_as_a_counter_would():
    body = nodes_of(
        "sum_out = Add sum number\ndouble_out = Mul double two\nfib_out = Add fib double\nmore = Identity go_on"
    )
    carried = dict.fromkeys(["sum", "double", "fib"], NUMBER)
    body = graph(body, {"number": NUMBER, "go_on": GO_ON} | carried, ["more", "sum_out", "double_out", "fib_out"])
    nodes, feed = nodes_of("a b c = Loop ten - two two two\ny = Add c x", a={"body": body}), {"x": NUMBER}
    assert_compiled_whole(model(nodes, feed, "aby", {"two": np.int64(2), "ten": np.int64(10)}), feed)


def test_a_carry_that_grows_is_unrolled():
    x = floats(1, 3)
    body = nodes_of(
        "double = Add grown grown\ngrown_out = Concat double x\nmore = Identity go_on", grown_out={"axis": 0}
    )
    body = graph(body, {"number": NUMBER, "go_on": GO_ON, "grown": x}, ["more", "grown_out"], dynamic=[0])
    built = model(nodes_of("y = Loop count - x", y={"body": body}), {"x": x}, ["y"], {"count": np.int64(3)})
    assert_compiled_whole(built, {"x": x})


def test_scan_in_both_directions_and_along_any_axis():
    state, feed = floats(2, 4), {"a": floats(2, 5, 4), "b": floats(5, 4)}
    body = nodes_of("total = Add state p\nstate_out = Mul total q\ny = Tanh total")
    body = graph(body, {"state": state, "p": state, "q": state[0]}, ["state_out", "y"])
    attributes = {"scan_input_axes": [1, 0], "scan_input_directions": [0, 1], "scan_output_axes": [-1]}
    attributes |= {"scan_output_directions": [1], "body": body, "num_scan_inputs": 2}
    assert_compiled_whole(
        model(nodes_of("s ys = Scan first a b", s=attributes), feed, ["s", "ys"], {"first": state}), feed
    )


def test_sequences_of_known_length():
    nodes = nodes_of(
        """
        empty = SequenceEmpty
        one = SequenceInsert empty x
        rows = SplitToSequence x
        parts = SplitToSequence x two
        row = SequenceAt rows last
        pair = SequenceConstruct row row
        more = SequenceInsert parts row last
        fewer = SequenceErase more zero
        count = SequenceLength fewer
        a = ConcatFromSequence fewer
        b = ConcatFromSequence one
        c = ConcatFromSequence pair
        d = ConcatFromSequence rows
        """,
        a={"axis": 0},
        b={"axis": -1, "new_axis": 1},
        c={"axis": 1},
        d={"axis": -1},
    )
    feed, constants = {"x": floats(5, 3)}, {"two": np.int64(2), "last": np.int64(-1), "zero": np.int64(0)}
    assert_compiled_whole(model(nodes, feed, ["count", *"abcd"], constants), feed)


def test_a_branch_on_the_data():
    sides = {"then_branch": branch("a = MatMul x w"), "else_branch": branch("b = Neg x")}
    nodes = nodes_of("total = ReduceSum x\npositive = Greater total zero\ny = If positive", y=sides)
    x, constants = abs(floats(2, 4)), {"w": floats(4, 4), "zero": np.float32(0)}
    assert_compiled_whole(model(nodes, {"x": x}, ["y"], constants), {"x": x}, {"x": -x})


def test_an_integer_input_picks_a_branch_with_shapes_of_its_own():
    sides = {"then_branch": branch("a = MatMul x wide"), "else_branch": branch("b = MatMul x narrow")}
    nodes = nodes_of("is_high = Equal rate high\ny = If is_high", y=sides)
    feeds = [{"x": floats(1, 8), "rate": np.array(16000)}, {"x": floats(1, 4), "rate": np.array(8000)}]
    constants = {"wide": floats(8, 3), "narrow": floats(4, 3), "high": np.int64(16000)}
    assert_compiled_whole(model(nodes, feeds[0], ["y"], constants, [1]), *feeds, *feeds)


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_sizes_that_pass_through_floats_share_a_plan(monkeypatch, tmp_path, rounding):
    monkeypatch.setenv("TILESTEP_CACHE", str(tmp_path))
    nodes = nodes_of(
        f"""
        shape = Shape x
        real = Cast shape
        length = Slice real zero one
        shorter = Sub length three
        strides = Div shorter three
        count = Add strides unit
        rounded = {rounding} count
        end = Cast rounded
        part = Slice x zero end
        y = Div part length
        """,
        real=TO_FLOAT,
        end={"to": onnx.TensorProto.INT64},
    )
    constants = {"zero": [0], "one": [1], "three": np.float32(3), "unit": np.float32(1)}
    monkeypatch.setattr("tilestep.onnx.compiled.MOST_TIED_PROGRAMS", 1)
    feeds = [{"x": floats(length, 2)} for length in range(70, 90)]
    assert_compiled_whole(model(nodes, feeds[0], ["y"], constants, [0]), *feeds)


def test_sizes_that_each_need_a_program_do_not_compile_for_ever(monkeypatch, tmp_path):
    monkeypatch.setattr("tilestep.onnx.compiled.MOST_TIED_PROGRAMS", 2)
    monkeypatch.setenv("TILESTEP_CACHE", str(tmp_path))
    feeds = [{"x": floats(1, 1, length)} for length in range(70, 75)]
    nodes = nodes_of("y = Resize x - scales", y={"mode": "linear"})
    source = model(nodes, feeds[0], ["y"], {"scales": np.float32([1, 1, 1.5])}, [2]).SerializeToString()
    session = InferenceSession(source)
    for feed in feeds:
        assert_close(session.run(None, feed), reference(source, feed))
    assert session.report[0].taken and "a program for each length, and already has 2" in session.report[0].reason


def test_a_counter_that_sets_a_shape_does_not_compile_for_ever():
    feed = {"x": floats(40), "end": np.array([1])}
    source = model(nodes_of("y = Slice x zero end"), feed, ["y"], {"zero": [0]}).SerializeToString()
    session = InferenceSession(source)
    for end in range(1, 40):
        assert_close(session.run(None, feed | {"end": np.array([end])}), [feed["x"][:end]], 0)
    assert "in some calls the Slice node 'y'" in session.report[0].reason


def test_local_functions_with_attributes_and_their_defaults():
    leaky = make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope"))
    nodes = [
        make_node("Leaky", ["x"], ["y"], domain="local", slope=0.5),
        make_node("Leaky", ["y"], ["z"], domain="local"),
    ]
    feed = {"x": floats(3, 4)}
    built = model(nodes, feed, ["y", "z"])
    default = [helper.make_attribute("slope", 0.25)]
    built.functions.append(
        helper.make_function("local", "Leaky", ["a"], ["b"], [leaky], built.opset_import, None, default)
    )
    built.opset_import.append(helper.make_opsetid("local", 1))
    built.ir_version = 9
    assert_compiled_whole(built, feed)


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "ScatterElements"])
@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_a_bad_index_names_its_node(op, index):
    feed = {"x": floats(4), "at": np.array([1, -4])}
    updates = {"new": floats(2)} if op.startswith("S") else {}
    source = model(nodes_of(" ".join([f"picked = {op} x at", *updates])), feed, ["picked"], updates)
    session = assert_compiled_whole(source, feed)
    with pytest.raises(InvalidInput, match=r"(?s)index.*picked"):
        session.run(None, feed | {"at": np.array([1, index])})
    assert_close(session.run(None, feed), reference(source.SerializeToString(), feed), 0)

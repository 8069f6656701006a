"""Small ONNX models for tests, and ONNX Runtime as their judge."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
make_node = helper.make_node


def value(name, array, dynamic=()):
    shape = [f"{name}_{axis}" if axis in dynamic else size for axis, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def graph(nodes, feed, outputs, constants=None, dynamic=()):
    return helper.make_graph(
        nodes,
        "test",
        [value(name, array, dynamic) for name, array in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )


def model(*arguments, opset=17, **keywords):
    return helper.make_model(
        graph(*arguments, **keywords), ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
    )


def operands(op, steps=5, batch=3, inputs=4, hidden=6, directions=1, dtype=np.float32, seed=0):
    """Every input of a node, by its name in the specification."""
    rng, width = np.random.default_rng(seed), GATES[op] * hidden
    shapes = {
        "X": (steps, batch, inputs),
        "W": (directions, width, inputs),
        "R": (directions, width, hidden),
        "B": (directions, 2 * width),
        "initial_h": (directions, batch, hidden),
    }
    if op == "LSTM":
        shapes |= {"initial_c": (directions, batch, hidden), "P": (directions, 3 * hidden)}
    arrays = {name: rng.uniform(-1, 1, shape) / (hidden**0.5 if name in "WR" else 1) for name, shape in shapes.items()}
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    return arrays | {"sequence_lens": rng.integers(0, steps + 1, batch).astype(np.int32)}


def only(arrays, *names):
    return {name: arrays[name] for name in names if name in arrays}


def recurrent_node(op, arrays, outputs=None, **attributes):
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (op == "LSTM")] if outputs is None else outputs
    inputs = [role if role in arrays else "" for role in ROLES[: 8 if op == "LSTM" else 6]]
    if len(arrays["W"]) == 2:
        attributes["direction"] = "bidirectional"
    return make_node(op, inputs, outputs, "node", **({"hidden_size": arrays["R"].shape[2]} | attributes))


def single(op, arrays, fed=(), outputs=None, opset=17, dynamic=(), **attributes):
    """A model of one node, and its feed. The weights are constants, but for those in `fed`."""
    node = recurrent_node(op, arrays, outputs, **attributes)
    constants = only(arrays, *(role for role in "WRBP" if role not in fed))
    feed = {name: array for name, array in arrays.items() if name not in constants}
    return model([node], feed, filter(None, node.output), constants, dynamic, opset=opset).SerializeToString(), feed


def reference(source, feed):
    return onnxruntime.InferenceSession(source).run(None, feed)


def assert_close(found, expected, tolerance=1e-5):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
        assert ours.flags.c_contiguous


def folded(source, feed):
    """The outputs by the importer and the graph's references alone: with constant inputs, nothing is compiled."""
    import tilestep.graph as g
    from tilestep.onnx.importer import evaluate
    from tilestep.onnx.model import Model

    results = evaluate(Model(source), {name: g.asarray(array) for name, array in feed.items()})
    return [None if getattr(x, "constant", None) is None else np.array(x.constant, order="C") for x in results]


def compiled(source, feed, constants=()):
    """The outputs of the whole model as one plan, with no session."""
    import tilestep as ts
    from tilestep.onnx.importer import build_program
    from tilestep.onnx.model import Model
    from tilestep.runtime.program import Layout

    fed = {name: np.asarray(array, order="C") for name, array in feed.items() if name not in constants}
    layouts = {name: Layout.of(array) for name, array in fed.items()}
    return list(ts.Plan(build_program(Model(source), layouts, only(feed, *constants)))(*fed.values()))


def assert_compiled_whole(built, *feeds, tolerance=1e-5, **keywords):
    """By default, and with the same results as ONNX Runtime."""
    from tilestep.onnx import InferenceSession

    source = built.SerializeToString() if hasattr(built, "graph") else built
    session, original = InferenceSession(source, **keywords), onnxruntime.InferenceSession(source)
    for feed in feeds:
        assert_close(session.run(None, feed), original.run(None, feed), tolerance)
    assert all(entry.taken and entry.reason.endswith("the whole model is compiled") for entry in session.report), (
        session.report
    )
    return session

"""A problem as an ONNX graph of native LSTM or GRU nodes, and calls of it through each runtime."""

import logging
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.bench.problem import Problem
from tilestep.bench.race import Prepared

GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # ONNX's iofc and zrh, as positions in PyTorch's order


def import_runtime(name: str) -> Any:
    """Import a runtime with telemetry off: both ONNX Runtime and OpenVINO read these as they load."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    return import_module(name)


def feed(problem: Problem) -> dict[str, np.ndarray]:
    arrays = {"x": problem.x}
    if problem.lengths is not None:
        arrays["lengths"] = problem.lengths.astype(np.int32)
    for name, part in zip("hc", problem.state, strict=False):
        arrays |= {f"{name}0_{layer}": rows for layer, rows in enumerate(np.split(part, problem.shape.layers))}
    return arrays


def _state_names(problem: Problem) -> str:
    return "hc" if problem.shape.cell == "lstm" else "h"


def _output_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """The nodes' own outputs: the runtimes are not charged for rearranging them."""
    shape = problem.shape
    state = (shape.directions, shape.batch, shape.hidden)
    states = {f"{name}_{layer}": state for name in _state_names(problem) for layer in range(shape.layers)}
    return {f"y_{shape.layers - 1}": (shape.steps, *state), **states}


def _answer(problem: Problem, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    shape, (y, *states) = problem.shape, outputs
    finals = [np.concatenate(states[start : start + shape.layers]) for start in range(0, len(states), shape.layers)]
    return [y.transpose(0, 2, 1, 3).reshape(shape.steps, shape.batch, -1), *finals]


def graph(problem: Problem) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    shape, inputs, order = problem.shape, feed(problem), GATE_ORDER[problem.shape.cell]
    attributes: dict[str, Any] = {"hidden_size": shape.hidden}
    attributes["direction"] = "bidirectional" if shape.directions == 2 else "forward"
    if shape.cell == "gru":
        attributes["linear_before_reset"] = 1

    def reordered(parameter: np.ndarray) -> np.ndarray:
        return parameter.reshape(len(order), -1)[order].reshape(parameter.shape)

    nodes, x = [], "x"
    constants = {"merged": np.array([shape.steps, shape.batch, -1], np.int64)} if shape.layers > 1 else {}
    for layer in range(shape.layers):
        if layer:
            y, x = f"y_{layer - 1}", f"x_{layer}"
            if shape.directions > 1 and shape.batch > 1:
                nodes.append(helper.make_node("Transpose", [y], [y := f"{y}_t"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [y, "merged"], [x]))
        directions = [map(reordered, problem.layer(layer, direction)) for direction in range(shape.directions)]
        w, r, b_w, b_r = map(np.stack, zip(*directions, strict=True))
        weights = {f"w_{layer}": w, f"r_{layer}": r, f"b_{layer}": np.concatenate([b_w, b_r], axis=1)}
        constants |= weights
        optional = ["lengths", *(f"{name}0_{layer}" for name in _state_names(problem))]
        operands = [x, *weights, *(name if name in inputs else "" for name in optional)]
        results = [f"{name}_{layer}" for name in "y" + _state_names(problem)]
        nodes.append(helper.make_node(shape.cell.upper(), operands, results, f"layer_{layer}", **attributes))
    value, element = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype
    body = helper.make_graph(
        nodes,
        shape.name,
        [value(name, element(array.dtype), array.shape) for name, array in inputs.items()],
        [value(name, TensorProto.FLOAT, size) for name, size in _output_shapes(problem).items()],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def quantised_graph(problem: Problem) -> bytes:
    """The graph with `DynamicQuantizeLSTM` nodes, as ONNX Runtime's own tool writes it."""
    import onnx

    quantization = import_runtime("onnxruntime.quantization")
    logging.disable(logging.WARNING)  # the tool advises the root logger of a step that does nothing for this graph
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "int8.onnx")
            quantization.quantize_dynamic(onnx.load_from_string(graph(problem)), path)
            return path.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def onnxruntime_session(model: bytes, threads: int) -> Any:
    onnxruntime = import_runtime("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(problem: Problem, session: Any) -> Prepared:
    return Prepared(partial(session.run, list(_output_shapes(problem)), feed(problem)), partial(_answer, problem))


def run_bound(problem: Problem, session: Any) -> Prepared:
    """ONNX Runtime with inputs and outputs bound beforehand."""
    binding, inputs = session.io_binding(), feed(problem)
    outputs = {name: np.empty(size, np.float32) for name, size in _output_shapes(problem).items()}
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return Prepared(partial(session.run_with_iobinding, binding), lambda _: _answer(problem, list(outputs.values())))


def openvino(problem: Problem, model: bytes, threads: int) -> Prepared:
    """OpenVINO in float32, with the inputs already in its buffers and the outputs left there."""
    core = import_runtime("openvino").Core()
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    for name, array in feed(problem).items():
        request.get_tensor(name).data[...] = array
    return Prepared(
        partial(request.infer, share_outputs=True),
        lambda outputs: _answer(problem, [outputs[name] for name in _output_shapes(problem)]),
    )

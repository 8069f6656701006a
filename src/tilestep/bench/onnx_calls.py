"""A problem as an ONNX graph of native LSTM or GRU nodes, and calls of any ONNX model through each runtime."""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.bench.problem import Problem
from tilestep.bench.race import Prepared
from tilestep.weights.gates import reordered

Source = bytes | Path | str  # a model, or its file
Feed = dict[str, np.ndarray]
Answer = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]  # puts a graph's outputs in the judge's layout
GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # ONNX's iofc and zrh, as positions in PyTorch's order


def import_runtime(name: str) -> Any:
    """Import a runtime with telemetry off: both ONNX Runtime and OpenVINO read these as they load."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    return import_module(name)


def feed(problem: Problem) -> Feed:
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


def answer(problem: Problem, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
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

    nodes, x = [], "x"
    constants = {"merged": np.array([shape.steps, shape.batch, -1], np.int64)} if shape.layers > 1 else {}
    for layer in range(shape.layers):
        if layer:
            y, x = f"y_{layer - 1}", f"x_{layer}"
            if shape.directions > 1 and shape.batch > 1:
                nodes.append(helper.make_node("Transpose", [y], [y := f"{y}_t"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [y, "merged"], [x]))
        directions = [[reordered(part, order) for part in problem.layer(layer, d)] for d in range(shape.directions)]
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


def onnxruntime_session(model: Source, threads: int, module: str = "onnxruntime", **options: Any) -> Any:
    """`module` names where the session's class comes from: ONNX Runtime, or our stand-in."""
    settings = import_runtime("onnxruntime").SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return import_module(module).InferenceSession(model, settings, providers=["CPUExecutionProvider"], **options)


our_session = partial(onnxruntime_session, module="tilestep.onnx")


def run(session: Any, feed: Feed, answer: Answer = list) -> Prepared:
    return Prepared(partial(session.run, [output.name for output in session.get_outputs()], feed), answer)


def run_bound(session: Any, feed: Feed, answer: Answer = list) -> Prepared:
    """ONNX Runtime with inputs and outputs bound beforehand."""
    binding, outputs = session.io_binding(), [np.empty_like(array) for array in session.run(None, feed)]
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(output.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return Prepared(partial(session.run_with_iobinding, binding), lambda _: answer(outputs))


def openvino(model: Source, threads: int, feed: Feed, answer: Answer = list) -> Prepared:
    """OpenVINO in float32 with fixed shapes, with the inputs already in its buffers and the outputs left there."""
    core = import_runtime("openvino").Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feed.items()})
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(network, "CPU", options).create_infer_request()
    for name, array in feed.items():
        request.get_tensor(name).data[...] = array
    return Prepared(partial(request.infer, share_outputs=True), lambda outputs: answer(outputs.to_tuple()))


def profiled(path: Path, feed: Feed) -> tuple[list[np.ndarray], int, int]:
    """The outputs, the floating-point operations of the products that ran, and the bytes of their weights."""
    onnxruntime = import_runtime("onnxruntime")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.add_session_config_entry("session.disable_prepacking", "1")  # or the profile would lack their shapes
    with tempfile.TemporaryDirectory() as folder:
        settings.enable_profiling, settings.profile_file_prefix = True, str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        outputs = session.run(None, feed)
        events = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text())]
    flops = weight_bytes = 0
    for node in events:
        op_type = node.get("op_name", "").removeprefix("DynamicQuantize").removesuffix("Integer")
        if op_type not in ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"):
            continue
        (x, w, *rest), (y, *_) = (
            [shape for typed in node[key] for shape in typed.values()]
            for key in ("input_type_shape", "output_type_shape")
        )
        weights = prod(w)
        if op_type in ("LSTM", "GRU", "RNN"):
            weights += prod(rest[0])
            flops += 2 * prod(x[:2]) * weights
        elif op_type in ("Conv", "ConvTranspose"):
            flops += 2 * prod(y if op_type == "Conv" else x) * prod(w[1:])
        else:
            flops += 2 * prod(x) * y[-1]
        weight_bytes += weights * (4 if "float" in node["input_type_shape"][1] else 1)
    return outputs, flops, weight_bytes

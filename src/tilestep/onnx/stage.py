"""The parts of a model that ONNX Runtime runs, each as a session of its own."""

from __future__ import annotations

import ctypes
import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tilestep.onnx.costs import Ledger, crossing
from tilestep.onnx.graph import Node, Scope, with_graph
from tilestep.onnx.values import Values
from tilestep.runtime.threads import get_num_threads

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ERRORS_ONLY = 3
_COPYING = threading.Lock()  # sessions may share one object of options


class Host:
    """The model, and the caller's settings for ONNX Runtime."""

    def __init__(
        self, model: onnx.ModelProto, folder: str | None, options: Any, arguments: dict[str, Any], precision: str | None
    ) -> None:
        self.model, self.arguments, self.precision = model, arguments, precision
        self.declared = {value.name: value.type for value in model.graph.input}
        self.options = self._private_copy(options or onnxruntime.SessionOptions())
        self.options.log_severity_level = max(self.options.log_severity_level, _ERRORS_ONLY)
        # Its workers would otherwise spin, after each stage, on the cores that ours are about to use.
        self._set_default("session.force_spinning_stop", "1")
        self.folder = self._set_default(_DATA_FOLDER, folder or os.getcwd())
        self._most_threads = self.options.intra_op_num_threads

    def _private_copy(self, options: Any) -> Any:
        """Only a session can copy options. This one must write neither a profile nor over the caller's saved model."""
        with _COPYING:
            files = options.optimized_model_filepath, options.enable_profiling
            options.optimized_model_filepath, options.enable_profiling = "", False
            try:
                return self.describe(self.model.graph.input[:1], options).get_session_options()
            finally:
                options.optimized_model_filepath, options.enable_profiling = files

    def _set_default(self, key: str, value: str) -> str:
        with suppress(RuntimeError):  # how it says that there is no such entry
            return self.options.get_session_config_entry(key)
        self.options.add_session_config_entry(key, value)
        return value

    @property
    def threads(self) -> int:
        return min(self._most_threads or get_num_threads(), get_num_threads())

    def describe(self, values: Sequence[onnx.ValueInfoProto], options: Any = None) -> Any:
        """A session that does nothing, whose inputs are `values` and whose metadata is the model's."""
        nothing = helper.make_node("Constant", [], ["tilestep.nothing"], value_float=0.0)
        graph = helper.make_graph([nothing], self.model.graph.name or "main", values, [_untyped("tilestep.nothing")])
        model = _plain_model(graph)
        for field in ("producer_name", "domain", "model_version", "doc_string"):
            setattr(model, field, getattr(self.model, field))
        model.metadata_props.extend(self.model.metadata_props)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def session(self, scope: Scope, nodes: list[Node], inputs: list[onnx.ValueInfoProto], outputs: list[str]) -> Any:
        """`nodes`, with whatever constants they read."""
        wanted = [name for name in (*(n for node in nodes for n in node.reads), *outputs) if name in scope.constants]
        constant_nodes, stored = scope.closure(wanted, scope.is_constant)
        graph = helper.make_graph([], "stage", inputs, [*map(_untyped, outputs)])
        model = with_graph(self.model, graph) if constant_nodes or nodes else _plain_model(graph)
        model.graph.node.extend(node.proto for node in constant_nodes + nodes)
        for tensor in (scope.tensors[name] for name in stored):
            (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(
                tensor
            )
        return onnxruntime.InferenceSession(model.SerializeToString(), self.options, **self.arguments)

    def evaluate(self, scope: Scope, names: list[str]) -> Values:
        """Constants. ONNX Runtime computes them, so it decides what external, sparse and shared initializers hold."""
        if not names:
            return {}
        # A sparse initializer is made dense only for a node.
        sparse = [name for name in names if isinstance(scope.tensors.get(name), onnx.SparseTensorProto)]
        copies = {name: Node(helper.make_node("Identity", [name], [f"tilestep.dense.{name}"])) for name in sparse}
        outputs = [copies[name].outputs[0] if name in copies else name for name in names]
        results = self.session(scope, list(copies.values()), [], outputs).run_with_ort_values(outputs, {})
        return dict(zip(names, map(_array, results), strict=True))


def _array(value: Any) -> Any:
    """A copy, by its bytes, as ONNX Runtime makes no arrays of bfloat16."""
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    data = ctypes.string_at(value.data_ptr(), math.prod(value.shape()) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(value.shape())


def _plain_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """For a graph with none of the model's nodes, whose opset ONNX Runtime then need not know."""
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _untyped(name: str) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name)


class Stage:
    def __init__(self, host: Host, scope: Scope, nodes: list[Node], inputs: list[str], outputs: list[str]) -> None:
        self.host, self.scope, self.nodes, self.inputs, self.outputs = host, scope, nodes, inputs, outputs
        self._run: Any = None

    def open(self, values: Values) -> Any:
        """`values` show the types that shape inference could not find."""
        inputs = [helper.make_value_info(name, self._type(name, values)) for name in self.inputs]
        self._run = run = unchecked_run(self.host.session(self.scope, self.nodes, inputs, self.outputs))
        return run

    def close(self) -> None:
        """Frees the session's memory and threads until it is next run."""
        self._run = None

    def _type(self, name: str, values: Values) -> onnx.TypeProto:
        if name in self.scope.types:
            return self.scope.types[name]
        is_list = isinstance(values[name], list)
        array = values[name][0] if is_list else values[name]
        kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), None)
        return helper.make_sequence_type_proto(kind) if is_list else kind

    def run(self, values: Values, run_options: Any, ledger: Ledger | None) -> None:
        run = self._run or self.open(values)
        start = time.thread_time() if ledger else 0.0  # which, unlike the clock, hardly depends on the machine's load
        results = run(self.outputs, {name: values[name] for name in self.inputs}, run_options)
        values.update(zip(self.outputs, results, strict=True))
        if ledger:
            crossed = [getattr(values[name], "nbytes", 0) for name in self.inputs + self.outputs]
            ledger.spent += crossing(len(crossed), sum(crossed), self.host.threads, time.thread_time() - start)
            ledger.notes.append(f"ONNX Runtime runs {len(self.nodes)} node(s), ending with {self.nodes[-1].name}")


def unchecked_run(session: Any) -> Any:
    """`session.run(names, feed, options)` without its Python wrapper, which takes microseconds to check the names."""
    return session._sess.run

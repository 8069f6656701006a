"""Runs a divided model: its regions as compiled models, and the parts between them as sessions of ONNX Runtime."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import RunOptions, SessionOptions

from tilestep.onnx import original
from tilestep.onnx.compiled import CompiledModel, Settings
from tilestep.onnx.division import Part, divide
from tilestep.onnx.feeds import Declared, Feed, conformed
from tilestep.onnx.importer import steering_inputs
from tilestep.onnx.model import Model
from tilestep.onnx.summary import Interface

_POOLS = 2  # ONNX Runtime gives each session threads of its own, so only the largest parts get any
_OPTIONS = ("graph_optimization_level", "enable_cpu_mem_arena", "enable_mem_pattern", "use_deterministic_compute")
_SPINNING = "session.force_spinning_stop"
_ENTRIES = (_SPINNING, "session.intra_op.allow_spinning", "session.set_denormal_as_zero")
_ERRORS_ONLY = 3


class DividedModel:
    def __init__(
        self,
        model: Model,
        key: str,
        interface: Interface,
        settings: Settings,
        options: SessionOptions,
        arguments: Mapping[str, Any],
        narrowly: bool = False,
    ) -> None:
        self._interface, self.has_run, self.why_left = interface, False, ""
        self._parts = divide(model.graph, narrowly)
        theirs = [index for index, part in enumerate(self._parts) if not part.is_region]
        largest = sorted(theirs, key=lambda index: _weight_count(model, self._parts[index]), reverse=True)[:_POOLS]
        self._runners = [
            _region(model, part, f"{key} part {index} {narrowly=}", settings)
            if part.is_region
            else _Hosted(model, part, _options_like(options, index in largest), arguments)
            for index, part in enumerate(self._parts)
        ]
        last_reader = {name: index for index, part in enumerate(self._parts) for name in part.inputs}
        self._finished = [
            [name for name in part.inputs if last_reader[name] == index and name not in interface.outputs]
            for index, part in enumerate(self._parts)
        ]

    def run(self, feed: Feed, run_options: RunOptions | None, notes: list[str] | None = None) -> list[Any] | None:
        values = conformed(feed, self._interface.inputs, self._interface.overridable)
        if values.keys() != self._interface.inputs.keys():
            self.why_left = "the feed overrides a weight or leaves out an input"
            return None
        for part, runner, finished in zip(self._parts, self._runners, self._finished, strict=True):
            own = {name: values[name] for name in part.inputs}
            if (results := runner.run(own, run_options)) is None:
                self.why_left = runner.why_left
                return None
            if notes is not None:
                notes += runner.explain(own) or []
            values.update(zip(part.outputs, results, strict=True))
            for name in finished:
                del values[name]
        self.has_run = True
        return [values[name] for name in self._interface.outputs]

    def explain(self, feed: Feed) -> list[str] | None:
        notes: list[str] = []
        return None if self.run(feed, None, notes) is None else notes


def _region(model: Model, part: Part, key: str, settings: Settings) -> CompiledModel:
    stored = _stored_names(model, part)
    proto = _as_model(model, part, [onnx.ValueInfoProto(name=name) for name in part.inputs])
    proto.graph.initializer.extend(TensorProto(name=name) for name in stored)
    region = Model(proto, {name: model.graph.array(name) for name in stored})
    inputs = dict.fromkeys(part.inputs, Declared(None, None))
    return CompiledModel(lambda: region, key, Interface(inputs, {}, part.outputs, steering_inputs(region)), settings)


class _Hosted:
    """A part that ONNX Runtime runs. It opens at its first run, which shows the types of its inputs."""

    why_left = ""

    def __init__(self, model: Model, part: Part, options: SessionOptions, arguments: Mapping[str, Any]) -> None:
        self._model, self._part, self._options, self._arguments = model, part, options, arguments
        self._session: original.OriginalSession | None = None

    def run(self, feed: Feed, run_options: RunOptions | None) -> list[Any] | None:
        self._session = session = self._session or self._open(feed)
        return session.run(self._part.outputs, feed, run_options)

    def explain(self, feed: Feed) -> list[str]:
        return [f"ONNX Runtime runs {len(self._part.nodes)} node(s), ending with {self._part.nodes[-1].name}"]

    def _open(self, feed: Feed) -> original.OriginalSession:
        graph = self._model.graph
        declared = {value.name: value for value in graph.proto.input}
        inputs = [declared.get(name) or helper.make_value_info(name, _type_of(value)) for name, value in feed.items()]
        proto = _as_model(self._model, self._part, inputs)
        for name in _stored_names(self._model, self._part):
            proto.graph.initializer.append(numpy_helper.from_array(graph.array(name), name))
        return original.OriginalSession(proto.SerializeToString(), self._options, **self._arguments)


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.zeros(0, np.float32)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _as_model(model: Model, part: Part, inputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
    outputs = [onnx.ValueInfoProto(name=name) for name in part.outputs]
    graph = helper.make_graph([node.proto for node in part.nodes], "part", inputs, outputs)
    whole = model.proto  # from IR version 4, an initializer need not be listed as an input
    version = max(whole.ir_version, 4)
    return helper.make_model(graph, ir_version=version, opset_imports=whole.opset_import, functions=whole.functions)


def _stored_names(model: Model, part: Part) -> list[str]:
    read = dict.fromkeys([*(name for node in part.nodes for name in node.reads), *part.outputs])
    return [name for name in read if name in model.graph.stored]


def _weight_count(model: Model, part: Part) -> int:
    return sum(math.prod(model.graph.stored[name].dims) for name in _stored_names(model, part))


def _options_like(given: SessionOptions, has_threads: bool) -> SessionOptions:
    """Not a copy: options that supply weights suit only a model that has them all."""
    options = SessionOptions()
    for name in _OPTIONS:
        setattr(options, name, getattr(given, name))
    options.intra_op_num_threads = given.intra_op_num_threads if has_threads else 1
    options.log_severity_level = max(given.log_severity_level, _ERRORS_ONLY)
    # Its workers would otherwise spin, after each part, on the cores that ours are about to use.
    entries = {_SPINNING: "1"} | {key: value for key in _ENTRIES if (value := original.config_entry(given, key))}
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options

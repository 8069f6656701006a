"""A stand-in for ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError

from tilestep.onnx.choice import RECURRENT, Choice, NodeReport, unprofitable
from tilestep.onnx.costs import Ledger
from tilestep.onnx.graph import STANDARD_DOMAINS, initializers, nested
from tilestep.onnx.stage import Host, Stage, unchecked_run
from tilestep.onnx.values import InvalidInput
from tilestep.ops.recurrent import PRECISIONS

_BUILT_IN_DOMAINS = (*STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_CPU_PROVIDERS = ("CPUExecutionProvider", "AzureExecutionProvider")


class InferenceSession:
    """Runs a model's LSTM, GRU and RNN nodes on tilestep, and the rest on ONNX Runtime, whose arguments it takes.

    `take_all` takes nodes even where that is slower. `precision` is that of `ts.Stack`, for constant weights.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        take_all: bool = False,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise ValueError(f"precision is {precision!r}; expected None, {' or '.join(map(repr, PRECISIONS))}")
        arguments = {"providers": providers, "provider_options": provider_options, **kwargs}
        self._open = lambda: onnxruntime.InferenceSession(path_or_bytes, sess_options, **arguments)
        self._report: list[NodeReport] = []
        model, folder = _read(path_or_bytes)
        if model is None:
            self._step_aside()
            return
        self._host, self._take_all = Host(model, folder, sess_options, arguments, precision), take_all
        self._obstacle = _obstacle(model, sess_options, providers)
        choice = Choice(self._host, take_all, self._obstacle)
        self._report = choice.report
        if choice.route is None:
            self._step_aside()
            return
        self._required, self._output_names = set(choice.scope.inputs), choice.scope.outputs
        self._positions = {name: index for index, name in enumerate(self._output_names)}
        self._choices, self._route, self._weighed = {frozenset[str](): choice}, choice.route, choice.weighed
        # Calls with at least `_pays_from` input elements take the route, and those with up to `_loses_to` do not.
        self._loses_to, self._pays_from = -1.0, math.inf
        self._loss, self._lock = "", threading.Lock()
        if self._weighed:
            self._run_whole = unchecked_run(self._whole)
        elif choice.forced:  # nothing else has shown ONNX Runtime the model, and its complaints belong here
            for step in choice.route.steps:
                if isinstance(step, Stage) and all(name in step.scope.types for name in step.inputs):
                    step.open({})
        self._described = None if choice.forced else self._whole

    @cached_property
    def _whole(self) -> Any:
        return self._open()

    def _step_aside(self) -> None:
        """From here on, a call costs exactly what ONNX Runtime's does."""
        self._described, self.run = self._whole, self._whole.run  # type: ignore[method-assign]
        vars(self).pop("_host", None)

    @property
    def report(self) -> list[NodeReport]:
        """An entry for each recurrent node. Where shapes are dynamic, it reflects the calls so far."""
        if not hasattr(self, "_host") or not self._loss:
            return list(self._report)
        pays = self._pays_from < math.inf
        note = f"for calls with up to {self._loses_to:,.0f} input elements, {self._loss}"
        return [
            entry._replace(taken=pays, reason=f"{entry.reason}; but {note}" if pays else note) if entry.taken else entry
            for entry in self._report
        ]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        if input_feed.keys() != self._required:
            return self._selected(output_names, self._run_overriding(input_feed, run_options))
        if self._weighed:
            size = 0
            for value in input_feed.values():
                size += value.size if type(value) is np.ndarray else _size(value)
            if size <= self._loses_to:
                return self._run_whole(output_names or self._output_names, input_feed, run_options)
            if size < self._pays_from:
                return self._weigh(size, output_names, input_feed, run_options)
        results = self._route.run(dict(input_feed), run_options, None)
        return self._selected(output_names, results) if output_names else results

    def _selected(self, names: Sequence[str] | None, results: list[Any]) -> list[Any]:
        try:
            return [results[self._positions[name]] for name in names] if names else results
        except KeyError as error:
            raise InvalidInput(f"there is no output {error}; the model has {self._output_names}") from None

    def _weigh(self, size: int, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any) -> Any:
        """The first call of about this size. It shows the shapes that the recurrent nodes get."""
        ledger = Ledger()
        results = self._route.run(dict(feed), run_options, ledger)
        with self._lock:
            if self._loses_to < size < self._pays_from:
                # Each verdict also covers a range of sizes, so that few calls are run twice.
                ratio = ledger.spent / max(ledger.saved, ledger.spent / 4, 1e-9)
                if ledger.saved >= ledger.spent:
                    self._pays_from = size
                else:
                    self._loses_to = min(max(size * 1.25, size * ratio // 1), self._pays_from - 1)
                    self._loss = unprofitable(ledger.saved, ledger.spent)
                    for step in self._route.leaves() if self._pays_from == math.inf else ():
                        if isinstance(step, Stage):
                            step.close()
        return self._selected(names, results) if size >= self._pays_from else self.run(names, feed, run_options)

    def _choice_for(self, feed: Mapping[str, Any]) -> Choice:
        if missing := sorted(self._required - feed.keys()):
            kinds = self._host.declared
            if missing := [name for name in missing if not kinds[name].HasField("optional_type")]:
                raise InvalidInput(f"the feed lacks the inputs {missing}")
        overridden = frozenset(feed.keys() - self._required)
        if unknown := sorted(overridden - self._host.declared.keys()):
            raise InvalidInput(f"there is no input {unknown[0]!r}; the model takes {sorted(self._required)}")
        if overridden not in self._choices:
            self._choices[overridden] = Choice(self._host, self._take_all, self._obstacle, overridden)
        return self._choices[overridden]

    def _run_overriding(self, feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        """A call that feeds initializers, or leaves out optional inputs."""
        choice = self._choice_for(feed)
        if choice.route is None or choice.weighed:
            return self._whole.run(None, feed, run_options)
        return choice.route.run(dict.fromkeys(self._required) | dict(feed), run_options, None)

    def explain(self, input_feed: Mapping[str, Any]) -> str:
        """Runs the model, and says who ran what, with each schedule and why it was chosen."""
        self.run(None, input_feed)
        lines, ledger = [str(entry) for entry in self.report], Ledger()
        if hasattr(self, "_host"):
            choice, size = self._choice_for(input_feed), sum(map(_size, input_feed.values()))
            if choice.route and (not choice.weighed or (choice.route is self._route and size >= self._pays_from)):
                choice.route.run(dict.fromkeys(self._required) | dict(input_feed), None, ledger)
        return "\n".join(
            [
                *(lines or ["The model has no recurrent node."]),
                "",
                *(ledger.notes or ["ONNX Runtime runs the whole model."]),
            ]
        )

    def get_inputs(self) -> list[Any]:
        if self._described:
            return self._described.get_inputs()
        return self._host.describe([v for v in self._host.model.graph.input if v.name in self._required]).get_inputs()

    def get_outputs(self) -> list[Any]:
        if self._described:
            return self._described.get_outputs()
        # A model need not declare the types of its outputs.
        inferred, unknown = (
            self._choices[frozenset()].scope.types,
            onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None),
        )
        outputs = [
            value
            if value.type.ByteSize()
            else onnx.helper.make_value_info(value.name, inferred.get(value.name, unknown))
            for value in self._host.model.graph.output
        ]
        return self._host.describe(outputs).get_inputs()

    def get_overridable_initializers(self) -> list[Any]:
        if self._described:
            return self._described.get_overridable_initializers()
        graph, stored = self._host.model.graph, initializers(self._host.model.graph)
        return self._host.describe([value for value in graph.input if value.name in stored]).get_inputs()

    def get_modelmeta(self) -> Any:
        return (self._described or self._host.describe([])).get_modelmeta()

    def get_providers(self) -> list[str]:
        return (self._described or self._host.describe([])).get_providers()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Leaves every node to ONNX Runtime, with these providers."""
        self._whole.set_providers(providers, provider_options)
        self._report = [entry._replace(taken=False, reason="set_providers was called") for entry in self._report]
        self._step_aside()

    def __getattr__(self, name: str) -> Any:
        """The rest of ONNX Runtime's interface, such as I/O binding, runs the model on ONNX Runtime alone."""
        if name.startswith("_") or not hasattr(onnxruntime.InferenceSession, name):
            raise AttributeError(f"InferenceSession has no attribute {name!r}")
        return getattr(self._whole, name)


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    return math.prod(value.shape()) if isinstance(value, onnxruntime.OrtValue) else int(np.size(value))


def _read(source: Any) -> tuple[onnx.ModelProto | None, str | None]:
    """The model, if it is one with recurrent nodes, and its folder. ONNX Runtime runs or refuses anything else."""
    if not isinstance(source, str | bytes | os.PathLike):
        raise TypeError(f"the model has type {type(source).__name__}; expected a path or bytes")
    try:
        if isinstance(source, bytes):
            model, folder = onnx.load_from_string(source), None
        else:
            model = onnx.load(source, "protobuf", load_external_data=False)
            folder = os.path.dirname(os.path.abspath(source))
    except (DecodeError, OSError):
        return None, None
    if any(node.op_type in RECURRENT for function in model.functions for node in nested(function.node)):
        model = onnx.inliner.inline_local_functions(model)
    return (model, folder) if any(node.op_type in RECURRENT for node in nested(model.graph.node)) else (None, None)


def _obstacle(model: onnx.ModelProto, options: Any, providers: Sequence[Any] | None) -> str | None:
    """What about the session as a whole speaks against taking any node."""
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    usable = [name for name in names if name in onnxruntime.get_available_providers()]
    if others := [name for name in usable if name not in _CPU_PROVIDERS]:
        return f"the session runs on {others[0]}"
    if options is not None and options.enable_profiling:
        return "ONNX Runtime is profiling the model"
    known = {*_BUILT_IN_DOMAINS, *(function.domain for function in model.functions)}
    if foreign := [node.op_type for node in nested(model.graph.node) if node.domain not in known]:
        return f"the model needs the custom operator {foreign[0]}"
    return None

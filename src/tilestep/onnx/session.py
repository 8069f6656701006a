"""A stand-in for ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from onnxruntime import RunOptions, SessionOptions

from tilestep.laziness import cached_property
from tilestep.onnx import opening, original
from tilestep.onnx.compiled import CompiledModel, Runner, Settings
from tilestep.onnx.errors import InvalidInput
from tilestep.onnx.fallback import WithFallback
from tilestep.onnx.feeds import Feed
from tilestep.onnx.original import DeferredSession, OriginalSession, Source
from tilestep.onnx.summary import Interface, NodeReport, Summary
from tilestep.ops.recurrent import PRECISIONS
from tilestep.runtime.arrays import Array

if TYPE_CHECKING:
    from tilestep.onnx.model import Model

T = TypeVar("T")
_NO_PRECISION = "precision has no effect, as ONNX Runtime runs {}: {}"


class _Computed(Generic[T]):
    """A property that gives way to a subclass's own attribute of the same name."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class InferenceSession(DeferredSession):
    """ONNX Runtime's session, but it compiles the model, or the regions around its recurrent nodes, where that pays.

    `take_all` compiles whatever can be compiled, even where that is slower. So does `precision`, "int16" or "int8",
    which multiplies constant weights in integers.
    """

    # Private names are mangled, as subclasses that were written for ONNX Runtime's class may use any other.
    __runner: Runner | None = None
    __node_reports: Sequence[NodeReport] = ()

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        take_all: bool = False,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise ValueError(f"precision is {precision!r}; expected None, {' or '.join(map(repr, PRECISIONS))}")
        take_all = take_all or precision is not None
        arguments = {"providers": providers, "provider_options": provider_options, **kwargs}
        summary, data = opening.read(path_or_bytes, take_all)
        self.__precision = precision
        self.__runner = None
        self.__node_reports, self.__load_model = summary.report, partial(_load, path_or_bytes, {})
        if summary.share != "nothing":
            insist = take_all or summary.only_here
            settings = Settings(precision, sess_options.intra_op_num_threads if sess_options else 0, insist)
            if not insist and (obstacle := opening.obstacle(sess_options, providers)):
                self.__leave_all(obstacle)
            else:
                self.__take(path_or_bytes, data, summary, sess_options, arguments, settings)
        if self.__runner is None:
            del data  # before ONNX Runtime reads its own copy
            OriginalSession.__init__(self, path_or_bytes, sess_options, **arguments)
            if precision:
                reason = next((entry.reason for entry in self.__node_reports), "it is not in ONNX's format")
                warnings.warn(_NO_PRECISION.format("the model", reason), stacklevel=2)

    def __take(
        self,
        source: Source,
        data: bytes,
        summary: Summary,
        options: SessionOptions | None,
        arguments: dict[str, Any],
        settings: Settings,
    ) -> None:
        try:
            interface, weights = opening.as_configured(source, summary, options, arguments)
        except original.ERRORS as error:
            return self.__leave_all(f"the options or the weights' files are at fault: {error}")
        if inner := [name for name in summary.inner_weights if name in weights]:
            return self.__leave_all(f"its options replace {inner[0]!r}, which lies inside a node")
        kept = original.copy_of(options, summary.description) if options else SessionOptions()
        groups = list(interface.inputs), interface.outputs, list(interface.overridable)
        altered = bool(weights) or interface != summary.interface
        # Opened later, it must still find the weights as they are now.
        open_original = partial(OriginalSession, source if altered else data, options if altered else kept, **arguments)
        self._defer(source, kept, open_original, summary.description, groups)
        if altered:
            with suppress(*(original.ERRORS if summary.only_here else ())):
                self._open_now()
        self.__load_model = partial(_load, data, weights)
        self.__output_names = interface.outputs
        self.__positions = {name: position for position, name in enumerate(interface.outputs)}
        self.__takes_adapters = bool(interface.overridable)
        key = opening.identity(data, weights)
        self.__runner = _runner(summary, self.__load_model, key, interface, settings, kept, arguments)

    def __leave_all(self, reason: str) -> None:
        self.__runner = None
        self.__node_reports = [entry._replace(taken=False, reason=reason) for entry in self.__node_reports]

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None) -> Any:
        runner = self.__runner
        # Run options do not show their LoRA adapters, which work by overriding initializers.
        if runner is None or (run_options is not None and (self.__takes_adapters or run_options.terminate)):
            return self.__run_original(output_names, input_feed, run_options)
        results = runner.run(input_feed, run_options)
        if results is None:
            if self.__precision:
                warnings.warn(_NO_PRECISION.format("this call", runner.why_left), stacklevel=2)
            return OriginalSession.run(self, output_names, input_feed, run_options)
        if not output_names or output_names == self.__output_names:
            return results
        try:
            return [results[self.__positions[name]] for name in output_names]
        except KeyError as error:
            raise InvalidInput(f"there is no output {error}; the model has {self.__output_names}") from None

    def __run_original(self, names: Sequence[str] | None, feed: Feed, run_options: RunOptions | None) -> Any:
        if self.__runner and run_options and run_options.terminate:
            raise original.Fail("the run was stopped, as its options have terminate set")
        return OriginalSession.run(self, names, feed, run_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Leaves the whole model to ONNX Runtime, with these providers."""
        self._open_now()
        OriginalSession.set_providers(self, providers, provider_options)
        self.__leave_all("set_providers was called")

    @cached_property
    def model(self) -> Model:
        """The model as tilestep's importer reads it."""
        return self.__load_model()

    @_Computed
    def precision(self) -> str | None:
        return self.__precision

    @_Computed
    def report(self) -> list[NodeReport]:
        """An entry for each recurrent node, or one for the model if it has none. It reflects the calls so far."""
        return [self.__as_it_stands(entry) if entry.taken else entry for entry in self.__node_reports]

    def __as_it_stands(self, entry: NodeReport) -> NodeReport:
        runner, notes = self.__runner, [entry.reason]
        assert runner
        if runner.why_left and not runner.has_run:
            return entry._replace(taken=False, reason=runner.why_left)
        if self.__precision:
            notes.append(f"large constant weights are multiplied as {self.__precision}")
        if runner.why_left:
            notes.append(f"but in some calls {runner.why_left}")
        return entry._replace(reason="; ".join(notes))

    def explain(self, input_feed: Feed) -> str:
        """Runs the model, and says who ran what: each fused kernel with its time, and each schedule with its reason."""
        lines = self.__runner.explain(input_feed) if self.__runner else None
        if lines is None:
            OriginalSession.run(self, None, input_feed)
        return "\n".join([*map(str, self.report), "", *(lines or ["ONNX Runtime runs the whole model."])])


def _load(source: Source, weights: dict[str, Array]) -> Model:
    from tilestep.onnx.model import Model

    return Model(source, weights)


def _runner(
    summary: Summary,
    load_model: Callable[[], Model],
    key: str,
    interface: Interface,
    settings: Settings,
    options: SessionOptions,
    arguments: dict[str, Any],
) -> Runner:
    def divided(narrowly: bool) -> Runner:
        from tilestep.onnx.regions import DividedModel

        return DividedModel(load_model(), key, interface, settings, options, arguments, narrowly)

    first = CompiledModel(load_model, key, interface, settings) if summary.share == "whole" else divided(False)
    return WithFallback(first, partial(divided, True), settings.insists) if summary.divides_narrowly else first

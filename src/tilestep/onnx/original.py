"""ONNX Runtime's own session and options. Its private names stand in this file alone."""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from onnxruntime import SessionOptions
from onnxruntime.capi import onnxruntime_pybind11_state as native
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OriginalSession

from tilestep.ir.types import DType
from tilestep.runtime.arrays import Array

Source = str | bytes | os.PathLike[str]
Fail, NoKernel = native.Fail, native.NotImplemented
# Its errors have no base class of their own.
_CLASSES = [each for each in vars(native).values() if isinstance(each, type)]
ERRORS: tuple[type[Exception], ...] = (RuntimeError, *(each for each in _CLASSES if issubclass(each, Exception)))
CPU_PROVIDERS = ("CPUExecutionProvider", "AzureExecutionProvider")

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SILENT = 4
_COPYING = threading.Lock()  # sessions may share one object of options


def quieten(options: SessionOptions) -> SessionOptions:
    """For a session that only answers questions: it has no threads, and writes nothing."""
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_profiling, options.optimized_model_filepath, options.log_severity_level = False, "", _SILENT
    options.graph_optimization_level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def quiet_session(model: bytes) -> OriginalSession:
    return OriginalSession(model, quieten(SessionOptions()), CPU_PROVIDERS[:1])


def copy_of(options: SessionOptions, any_model: bytes) -> SessionOptions:
    """Only a session can copy options. This one is never initialised, so they need not suit its model."""
    with _COPYING:
        profiling, options.enable_profiling = options.enable_profiling, False
        try:
            copy = native.InferenceSession(options, any_model, False, False).session_options
        finally:
            options.enable_profiling = profiling
    copy.enable_profiling = profiling
    return copy


def config_entry(options: SessionOptions, key: str) -> str | None:
    with suppress(RuntimeError):  # how it says that there is no such entry
        return options.get_session_config_entry(key)
    return None


def find_weights_beside(path: Source, options: SessionOptions) -> None:
    if not isinstance(path, bytes) and config_entry(options, _DATA_FOLDER) is None:
        options.add_session_config_entry(_DATA_FOLDER, os.path.dirname(os.path.abspath(path)))


def constant_outputs(session: OriginalSession, dtypes: Mapping[str, DType]) -> dict[str, Array]:
    """Copies of outputs that depend on no input. They go by their bytes, as it makes no arrays of bfloat16."""
    if not dtypes:
        return {}
    binding = session.io_binding()
    for name in dtypes:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    arrays = {}
    for (name, dtype), value in zip(dtypes.items(), binding.get_outputs(), strict=True):
        if value.shape() != [0]:
            size = math.prod(value.shape()) * dtype.itemsize
            data = ctypes.string_at(value.data_ptr(), size) if size else b""
            arrays[name] = np.frombuffer(data, dtype).reshape(value.shape())
    return arrays


class DeferredSession(OriginalSession):
    """ONNX Runtime's session, which may put off opening until something needs more than the model's interface.

    Its methods, and classes such as `IOBinding`, first read a private attribute. That opens it.
    """

    __deferred: Callable[[], OriginalSession] | None = None

    def _defer(
        self,
        source: Source,
        options: SessionOptions,
        open_original: Callable[[], OriginalSession],
        interface: bytes,
        groups: Sequence[Sequence[str]],
    ) -> None:
        """`interface` is a model whose inputs are `groups`: the names of inputs, outputs and overridable weights."""
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options, self._enable_fallback = options, True
        self.__interface, self.__interface_groups = cache(partial(quiet_session, interface)), groups
        self.__deferred, self.__opening = open_original, threading.Lock()

    def _open_now(self) -> None:
        if not self.__deferred:
            return
        with self.__opening:
            if (open_original := self.__deferred) is not None:
                for name, value in vars(open_original()).items():
                    self.__dict__.setdefault(name, value)
                self.__deferred = None

    def __getattr__(self, name: str) -> Any:
        if self.__deferred and name in vars(interface := self.__interface()):
            lists = ("_inputs_meta", "_outputs_meta", "_overridable_initializers")
            if name in lists:
                described = {value.name: value for value in interface.get_inputs()}
                return [described[value] for value in self.__interface_groups[lists.index(name)]]
            if name in ("_model_meta", "_providers", "_provider_options"):
                return getattr(interface, name)
            self._open_now()
        return object.__getattribute__(self, name)

"""Reads a model's file, and finds what the session's options make of it."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import onnxruntime
from onnxruntime import SessionOptions

from tilestep.onnx import original
from tilestep.onnx.original import OriginalSession, Source
from tilestep.onnx.outline import read_outline
from tilestep.onnx.summary import Interface, Summary
from tilestep.runtime import cache
from tilestep.runtime.arrays import Array


def read(source: Source, take_all: bool) -> tuple[Summary, bytes]:
    """The bytes are read only if something is taken. What is not an ONNX file, ONNX Runtime runs or refuses."""
    if isinstance(source, bytes) or (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        with suppress(OSError, ValueError), _opened(source) as file:
            summary = _summarise(file, take_all)
            file.seek(0)
            return summary, b"" if summary.share == "nothing" else file.read()
    return Summary("nothing", []), b""


def _opened(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def _summarise(file: BinaryIO, take_all: bool) -> Summary:
    outline = read_outline(file)
    facts = repr(("ONNX summary", onnxruntime.__version__, take_all, outline.omitted))
    key = cache.key(cache.digest(facts, [outline.proto]).hex(), cache.EVERYTHING)
    if (entry := cache.read(key)) is None:
        from tilestep.onnx.survey import survey

        entry = survey(outline, take_all).as_entry()
        cache.write(key, entry)
    return Summary.from_entry(entry)


def identity(data: bytes, weights: Mapping[str, Array]) -> str:
    """Of a model with these weights, for its plans in the compile cache."""
    shapes = repr([(name, array.shape) for name, array in weights.items()])
    return cache.digest(shapes, [data, *(array.reshape(-1).view(np.uint8) for array in weights.values())]).hex()


def obstacle(options: SessionOptions | None, providers: Sequence[Any] | None) -> str | None:
    """What about the session's settings asks for ONNX Runtime itself."""
    names = [provider[0] if isinstance(provider, tuple) else provider for provider in providers or ()]
    usable = [name for name in onnxruntime.get_available_providers() if name in names]
    if others := [name for name in usable if name not in original.CPU_PROVIDERS]:
        return f"the session runs on {others[0]}"
    if options and options.has_providers():
        return "its options choose the providers"
    if options and (options.enable_profiling or options.optimized_model_filepath):
        return "ONNX Runtime is to write a profile or the optimised model"
    return None


def as_configured(
    source: Source, summary: Summary, options: SessionOptions | None, arguments: Mapping[str, Any]
) -> tuple[Interface, dict[str, Array]]:
    """The inputs with the sizes that the options fix, and the weights that come from the options or from other files.

    Options do not show either, so ONNX Runtime applies them to a model that has nothing else.
    """
    if options is None and not summary.has_external_weights and not any(arguments.values()):
        return summary.interface, {}
    private = original.quieten(original.copy_of(options or SessionOptions(), summary.description))
    original.find_weights_beside(source, private)
    probe = OriginalSession(summary.probe, private, **arguments)
    inputs = dict(summary.interface.inputs)
    for value in probe.get_inputs():
        if inputs[value.name].shape:
            inputs[value.name] = inputs[value.name]._replace(shape=tuple(value.shape))
    dtypes = {name: np.dtype(dtype) for name, dtype in summary.weight_types.items()}
    return summary.interface._replace(inputs=inputs), original.constant_outputs(probe, dtypes)

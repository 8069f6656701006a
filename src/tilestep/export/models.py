"""A whole model as something to export."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tilestep.export.variants import MAX_SIZE, Declared, Source, checked_size, declaring
from tilestep.graph import Graph, Unsupported
from tilestep.ir import types as t
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Program

if TYPE_CHECKING:
    from tilestep.onnx.model import Model


@runtime_checkable
class WholeModel(Protocol):
    @property
    def inputs(self) -> Mapping[str, Sequence[Any]]:
        """Each one's type and shape, either of which may be None. So may a free size that has no name."""

    @property
    def weights(self) -> Mapping[str, Array]:
        """The arrays that may be inputs instead."""

    def trace(self, inputs: Mapping[str, Any], constants: Mapping[str, Array], precision: str | None) -> Graph: ...


class OnnxModel(NamedTuple):
    model: Model

    @property
    def inputs(self) -> Mapping[str, Sequence[Any]]:
        return self.model.inputs

    @property
    def weights(self) -> dict[str, Array]:
        from tilestep.onnx.operators import OPERATORS

        graph = self.model.graph
        used = {name for node in graph.live_nodes for name in node.reads}
        for node in graph.walk():  # such as the scales of a Resize, which decide a shape
            if signature := OPERATORS.get((node.domain, node.op_type)):
                used -= {name for index, name in enumerate(node.inputs) if index in signature.planned_inputs}
        arrays = {name: graph.array(name) for name in graph.stored if name in used}
        return {name: array for name, array in arrays.items() if array.dtype in t.FLOATS and array.ndim and array.size}

    def trace(self, inputs: Mapping[str, Any], constants: Mapping[str, Array], precision: str | None) -> Graph:
        from tilestep.onnx.importer import steering_inputs, trace_model

        try:
            return trace_model(self.model, inputs, constants, precision)
        except Unsupported as error:
            if steering := [name for name in steering_inputs(self.model) if name not in constants]:
                raise Unsupported(f"{error}. It may help to make a constant of the input {steering[0]!r}") from None
            raise


def as_model(what: Any) -> WholeModel | None:
    """Of the path of an ONNX file, a session or a frozen module."""
    if isinstance(what, WholeModel):
        return what
    if not isinstance(what, str | os.PathLike) and not hasattr(what, "model"):
        return None
    from tilestep.onnx.model import Model

    model = Model(what) if isinstance(what, str | os.PathLike) else what.model
    return OnnxModel(model) if isinstance(model, Model) else None


def model_source(
    model: WholeModel,
    shapes: Mapping[str, Sequence[int | str]],
    sizes: Mapping[str, int],
    constants: Mapping[str, Any],
    precision: str | None,
    weights_at_run_time: bool,
) -> Source:
    if unknown := [name for name in (*shapes, *constants) if name not in model.inputs]:
        raise ValueError(f"the model has no input {unknown[0]!r}; it takes {', '.join(model.inputs)}")
    values = {name: _constant(name, value, *model.inputs[name][:2]) for name, value in constants.items()}
    inputs = {
        name: _declared(name, dtype, shape, shapes.get(name))
        for name, (dtype, shape, *_) in model.inputs.items()
        if name not in constants
    }
    names = [*dict.fromkeys(size for _, shape in inputs.values() for size in shape if isinstance(size, str))]
    if unknown := [name for name in sizes if name not in names]:
        raise ValueError(f"the model has no free size {unknown[0]!r}; its free sizes are: {', '.join(names) or 'none'}")
    fixed: dict[int | str, int] = {name: checked_size(name, size) for name, size in sizes.items()}
    inputs = {name: Declared(dtype, tuple(fixed.get(n, n) for n in shape)) for name, (dtype, shape) in inputs.items()}
    weights = {name: Declared(w.dtype, w.shape) for name, w in model.weights.items()} if weights_at_run_time else {}
    if weights_at_run_time and precision:
        raise ValueError(f"precision is {precision!r}, but weights that are given at run time are not quantised")
    if weights_at_run_time and not weights:
        raise ValueError("the model has no weights that could be given at run time, outside its constants and branches")

    free = [name for name in names if name not in fixed]

    def add(program: Program) -> None:
        model.trace(dict(zip(inputs | weights, program.inputs, strict=True)), values, precision).add_to(program)

    return Source(declaring(inputs | weights, add, weights), dict.fromkeys(free, range(1, MAX_SIZE + 1)), in_place=True)


def _declared(
    name: str, dtype: t.DType | None, own: Sequence[int | str | None] | None, given: Sequence[int | str] | None
) -> Declared:
    if dtype is None or dtype not in t.DTYPES:
        raise ValueError(f"the input {name!r} is not a tensor of bools, integers or floats")
    if given is None:
        if own is None:
            raise ValueError(f"the model does not say what shape its input {name!r} has; give one")
        return Declared(dtype, tuple(f"{name}_{axis}" if n is None else n for axis, n in enumerate(own)))
    _check_shape(name, given, own)
    return Declared(dtype, tuple(n if isinstance(n, str) else checked_size(f"a size of {name}", n) for n in given))


def _constant(name: str, value: Any, dtype: t.DType | None, shape: Sequence[int | str | None] | None) -> Array:
    given = np.asarray(value)
    if given.dtype.kind not in "biufV":
        raise ValueError(f"the constant for {name!r} is {value!r}; expected numbers")
    with np.errstate(invalid="ignore"):
        array = given.astype(given.dtype if dtype is None else dtype)
    if not t.is_float(array.dtype) and not np.array_equal(array, given):
        raise ValueError(f"the constant for {name!r} is {value!r}, which its type, {dtype}, cannot hold")
    if not array.ndim and shape and all(isinstance(size, int) for size in shape):
        array = np.full(shape, array)  # type: ignore[arg-type]
    _check_shape(name, array.shape, shape)
    return array


def _check_shape(name: str, given: Sequence[int | str], own: Sequence[int | str | None] | None) -> None:
    if own is not None and (
        len(given) != len(own) or any(isinstance(a, int) and a != b for a, b in zip(own, given, strict=True))
    ):
        raise ValueError(f"{name!r} was given the shape {list(given)}, but the model has {list(own)}")

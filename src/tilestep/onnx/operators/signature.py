"""How an operator's function is called for a node."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.ir.types import DTYPES, DType
from tilestep.onnx.model import Graph, Node

# An input with one of these annotations must be known at plan time. The function gets Python numbers or symbols.
Ints = list[int]
Floats = list[float]
Number = Any
_CONVERSIONS: dict[str, Callable[[Array], Any]] = {
    "Ints": lambda x: x.reshape(-1).tolist(),
    "Floats": lambda x: x.reshape(-1).tolist(),
    "Number": lambda x: x.reshape(()).tolist(),
}
# Keywords that a function may ask for, beside the attributes
_CONTEXT: dict[str, Callable[[Node], Any]] = {
    "node": lambda node: node,
    "opset": lambda node: node.opset,
    "output_count": lambda node: len(node.outputs),
}


class Rows(NamedTuple):
    """What a loop has stacked. With a `count`, only that many of the rows were made."""

    array: Array
    count: Array | None = None  # type: ignore[assignment]


Value = Array | Rows | list[Array] | None  # a list is a sequence


class Subgraph(NamedTuple):
    """A graph attribute. `evaluate(inputs by name, names)` gives those values; it sees the graphs around it."""

    graph: Graph
    evaluate: Callable[[Mapping[str, Any], Sequence[str]], list[Any]]
    unrolled: list[Node]  # the copies that loops have made so far, in the whole model

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise ValueError(f"its body takes {len(self.graph.inputs)} values, but gets {len(inputs)}")
        return self.evaluate(dict(zip(self.graph.inputs, inputs, strict=True)), self.graph.outputs)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, inspect.signature(function)
        parameters = self._signature.parameters.values()
        inputs = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self._annotations = [str(p.annotation).removesuffix(" | None") for p in inputs]
        self._context = [p.name for p in parameters if p.name in _CONTEXT]
        self.planned_inputs = [index for index, name in enumerate(self._annotations) if name in _CONVERSIONS]

    def misfit(self, node: Node) -> str | None:
        """Why the function cannot be called for this node. No attribute is ever ignored."""
        keywords = [attribute.name for attribute in node.proto.attribute] + self._context
        try:
            self._signature.bind(*node.inputs, **dict.fromkeys(keywords))
        except TypeError as error:
            return str(error).replace("keyword argument", "attribute").replace("positional argument", "input")
        return None

    def __call__(self, node: Node, inputs: Sequence[Value], subgraphs: Mapping[str, Subgraph]) -> Sequence[Value]:
        arguments = []
        for index, value in enumerate(inputs):
            annotation = self._annotations[min(index, len(self._annotations) - 1)]
            if value is not None and annotation != "Value" and not isinstance(value, Array):
                raise g.Unsupported("it reads a sequence, or rows whose number is known only at run time")
            is_planned = isinstance(value, Array) and annotation in _CONVERSIONS
            arguments.append(_CONVERSIONS[annotation](value) if is_planned else value)  # type: ignore[arg-type]
        context = {name: _CONTEXT[name](node) for name in self._context}
        results = self._function(*arguments, **node.attributes, **subgraphs, **context)
        return results if type(results) is tuple else (results,)


def dtype_of(code: int) -> DType:
    """From a number of `TensorProto.DataType`."""
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"ONNX has no element type {code}")
    if (dtype := np.dtype(helper.tensor_dtype_to_np_dtype(code))) not in DTYPES:
        raise g.Unsupported(f"tilestep has no element type {helper.tensor_dtype_to_string(code).partition('.')[2]}")
    return dtype


def along_axis(vector: Array, axis: int, rank: int) -> Array:
    """Ready to broadcast against an array of `rank` axes."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def chosen(options: Mapping[Any, Any], key: Any, what: str) -> Any:
    if key not in options:
        raise ValueError(f"{what} is {key!r}; expected one of {', '.join(map(repr, options))}")
    return options[key]

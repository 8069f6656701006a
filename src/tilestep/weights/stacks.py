"""The public stacks, which find their weights in a mapping or a file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from tilestep.ir.types import FLOATS
from tilestep.ops.recurrent import (
    TORCH_NAMES,
    CellDefinition,
    cells,
    gru_cell,
    lstm_cell,
    read_layers,
    rnn_cell,
    torch_name,
)
from tilestep.ops.recurrent import Stack as PlainStack
from tilestep.runtime.arrays import Array
from tilestep.weights import named
from tilestep.weights.found import Found, Prefix, choose
from tilestep.weights.onnx import reset_before

Arrays = dict[str, Array]


class Stack(PlainStack):
    __doc__ = PlainStack.__doc__
    __module__ = "tilestep"  # for pickles
    kind: ClassVar[str | None] = None

    @classmethod
    def from_weights(cls, weights: Mapping[str, Any], prefix: Prefix = None, **options: Any) -> Self:
        """From a mapping with PyTorch's names, which may stand behind a prefix or inside other mappings.

        `prefix` chooses among several candidates; a list of them is stacked in that order. `options` are
        `batch_first`, a `dtype` to convert to, and those of the cell. `Stack` itself takes any `cell`, or else gives
        an LSTM, GRU or RNN as the shapes say.
        """
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights has type {type(weights).__name__}; expected a mapping such as a state_dict")
        return cls._chosen(named.in_mapping(weights), prefix, "weights", **options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], prefix: Prefix = None, **options: Any) -> Self:
        """From a safetensors, .npz, PyTorch, ONNX or Keras file. The arguments are those of `from_weights`."""
        from tilestep.weights import formats  # zipfile and the like would slow every start

        return cls._chosen(formats.read(Path(path)), prefix, os.fspath(path), **options)

    @classmethod
    def _chosen(cls, found: Sequence[Found], prefix: Prefix, source: str, dtype: Any = None, **options: Any) -> Any:
        one = choose(found, prefix, cls.kind, source)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}; expected float16, bfloat16, float32 or float64")
        weights = one.weights if dtype is None else {name: array.astype(dtype) for name, array in one.weights.items()}
        options = {"batch_first": one.batch_first} | one.options | options
        own = {name: options.pop(name) for name in _STACK_OPTIONS if name in options}
        chosen = cls if cls.kind or "cell" in options else _CLASSES.get(one.kind)
        if chosen is None:
            raise ValueError(f"{one.name!r} in {source} has the shapes of no LSTM, GRU or RNN; pass its cell")
        known = list(inspect.signature(chosen._cell).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            takes = ", ".join(["dtype", *_STACK_OPTIONS, *known])
            raise TypeError(f"{chosen.__name__} has no option {unknown[0]!r}; it takes {takes}")
        return chosen(*chosen._cell(weights, **options), **own)

    @staticmethod
    def _cell(weights: Arrays, cell: Any = None) -> tuple[CellDefinition, Arrays]:
        """The cell for these weights and options, and the weights as it takes them."""
        if not isinstance(cell, CellDefinition):
            raise TypeError(f"cell is {cell!r}; expected a function marked with ts.cell")
        return cell, weights


def _set(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


class LSTM(Stack):
    __module__ = "tilestep"
    kind = "LSTM"

    @staticmethod
    def _cell(
        weights: Arrays,
        gate_order: str | None = None,
        forget_bias: float | None = None,
        cell_clip: float | None = None,
        activation: str | None = None,
        recurrent_activation: str | None = None,
    ) -> tuple[CellDefinition, Arrays]:
        options = _set(gate_order=gate_order, forget_bias=forget_bias, cell_clip=cell_clip)
        options |= _set(activation=activation, recurrent_activation=recurrent_activation)
        return lstm_cell(projected="weight_hr_l0" in weights, peepholes="peepholes_l0" in weights, **options), weights


class GRU(Stack):
    __module__ = "tilestep"
    kind = "GRU"

    @staticmethod
    def _cell(
        weights: Arrays,
        reset_after: bool | None = True,
        activation: str | None = None,
        recurrent_activation: str | None = None,
    ) -> tuple[CellDefinition, Arrays]:
        if reset_after is None:
            raise ValueError("the file does not say which form this GRU without biases has; pass reset_after")
        if not reset_after and "weight_hn_l0" not in weights:
            weights = _reset_before(weights)
        options = _set(activation=activation, recurrent_activation=recurrent_activation)
        return gru_cell(reset_before="weight_hn_l0" in weights, **options), weights


def _reset_before(weights: Arrays) -> Arrays:
    converted: Arrays = {}
    for number, layer in enumerate(read_layers(cells.gru, weights)):
        for d, direction in enumerate(layer.weights):
            parts = reset_before(_set(**dict(zip(TORCH_NAMES, direction, strict=False))))  # type: ignore[arg-type]
            converted |= {torch_name(part, number, d): array for part, array in parts.items()}
    return converted


class RNN(Stack):
    __module__ = "tilestep"
    kind = "RNN"

    @staticmethod
    def _cell(weights: Arrays, nonlinearity: str = "tanh") -> tuple[CellDefinition, Arrays]:
        return rnn_cell(nonlinearity=nonlinearity), weights


_CLASSES: dict[str | None, type[Stack]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
_STACK_OPTIONS = tuple(PlainStack.__init__.__kwdefaults__ or ())

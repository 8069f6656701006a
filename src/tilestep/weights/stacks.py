"""The public stacks, which find their weights in a mapping or a file."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from tilestep.ir.types import FLOATS
from tilestep.ops.recurrent import TORCH_NAMES, CellDefinition, FrozenWeights, torch_name
from tilestep.recurrent import Stack as PlainStack
from tilestep.recurrent import cells, gru_cell, lstm_cell, rnn_cell
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Buffer, Program
from tilestep.weights import masking, named
from tilestep.weights.candidates import Contents, Prefix, choose
from tilestep.weights.gates import reset_before

Arrays = dict[str, Array]
_STACK_OPTIONS = ("batch_first", "precision", "mask_value", "zero_output_for_mask")
_FLAGS = ("batch_first", "zero_output_for_mask", "reset_after", "input_forget")
_ACTIVATION_OPTIONS = ("activation", "recurrent_activation", "clip")


class Stack(PlainStack):
    """Frozen layers of any cell: `y, state = stack(x, state)`, with the shapes of `torch.nn.LSTM`.

    `weights` maps PyTorch's names (`weight_ih_l0`, `bias_hh_l1_reverse`; a cell's `gain` is `gain_l0`) to arrays.
    A `precision` of "int16" or "int8" does the two main products in integers: faster, and less exact.
    `mask_value` and `zero_output_for_mask` are those of Keras's `Masking` and recurrent layers.
    """

    __module__ = "tilestep"  # for pickles
    kind: ClassVar[str | None] = None
    _cell_options: ClassVar[tuple[str, ...]] = ("cell",)
    left_out: tuple[str, ...] = ()  # the other weights or layers of the file that it was loaded from

    def __init__(
        self,
        cell: CellDefinition,
        weights: Mapping[str, Any],
        *,
        batch_first: bool = False,
        precision: str | None = None,
        mask_value: float | None = None,
        zero_output_for_mask: bool | None = None,
    ) -> None:
        if mask_value is not None and not isinstance(mask_value, numbers.Real):
            raise TypeError(f"mask_value is {mask_value!r}; expected a number, or None")
        super().__init__(cell, weights, batch_first=batch_first, precision=precision)
        if mask_value is not None and cell.x_rank + len(cell.shapes[cell.output]) > 2:
            raise ValueError(f"mask_value is for rows, and the x or y of {cell.name} has more axes; pass a mask")
        self.mask_value = None if mask_value is None else float(mask_value)
        self.zero_output_for_mask = self.bidirectional if zero_output_for_mask is None else bool(zero_output_for_mask)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Any], prefix: Prefix = None, **options: Any) -> Self:
        """From a mapping with PyTorch's names, which may stand behind a prefix or inside other mappings.

        `prefix` chooses among several candidates; a list of them is stacked in that order. `options` are those of the
        constructor, a `dtype` to convert to, and those of the cell. `Stack` itself takes any `cell`, or else gives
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
    def _chosen(cls, contents: Contents, prefix: Prefix, source: str, /, dtype: Any = None, **options: Any) -> Any:
        candidate = choose(contents.candidates, prefix, cls.kind, source)
        for name, reason in candidate.unrecorded.items():
            if name not in options:
                raise ValueError(f"{source} {reason}; pass {name}")
        if wrong := [name for name in _FLAGS if options.get(name) not in (True, False, None)]:  # "no" would be true
            raise TypeError(f"{wrong[0]} is {options[wrong[0]]!r}; expected True or False")
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}; expected float16, bfloat16, float32 or float64")
        chosen = cls if cls.kind or "cell" in options else _CLASSES.get(candidate.kind)
        if chosen is None:
            raise ValueError(f"{candidate.name!r} in {source} has the shapes of no LSTM, GRU or RNN; pass its cell")
        own = {name: options.pop(name, getattr(candidate, name, None)) for name in _STACK_OPTIONS}
        options = {name: value for name, value in (candidate.options | options).items() if value is not None}
        if unknown := [name for name in options if name not in chosen._cell_options]:
            takes = ", ".join(["dtype", *_STACK_OPTIONS, *chosen._cell_options])
            raise TypeError(f"{chosen.__name__} has no option {unknown[0]!r}; it takes {takes}")
        weights = {name: a if dtype is None else a.astype(dtype, copy=False) for name, a in candidate.weights.items()}
        stack = chosen(*chosen._cell(weights, **options), **own)
        stack.left_out = tuple(part for part in contents.parts if part not in candidate.parts)
        return stack

    @staticmethod
    def _cell(weights: Arrays, **options: Any) -> tuple[CellDefinition, Arrays]:
        """The cell for these weights and options, and the weights as it takes them."""
        if not isinstance(cell := options.get("cell"), CellDefinition):
            raise TypeError(f"cell is {cell!r}; expected a function marked with ts.cell")
        return cell, weights

    def add_to(self, program: Program, buffers: Mapping[str, Buffer], *more: Any) -> None:
        x, y_index = buffers["x"], len(program.outputs)
        says_which_steps = buffers.keys() & {"lengths", "batch_sizes", "mask"}
        if self.mask_value is None or says_which_steps or len(x.shape) not in (2, 3):
            return super().add_to(program, buffers, *more)
        mask = masking.add_mask(program, x, self.mask_value)
        super().add_to(program, {**buffers, "mask": mask}, *more)
        if not self.zero_output_for_mask:
            masking.add_repeats(program, program.outputs[y_index], mask, 1 + self.bidirectional, self.batch_first)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"masking": (self.mask_value, self.zero_output_for_mask)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.mask_value, self.zero_output_for_mask = state.pop("masking", (None, True))
        super().__setstate__(state)


class LSTM(Stack):
    """A frozen stack of LSTM layers: `y, (h, c) = lstm(x, (h0, c0))`."""

    __module__ = "tilestep"
    kind = "LSTM"
    _cell_options = (
        "gate_order",
        "forget_bias",
        "cell_clip",
        *_ACTIVATION_OPTIONS,
        "output_activation",
        "input_forget",
    )

    @staticmethod
    def _cell(weights: Arrays, **options: Any) -> tuple[CellDefinition, Arrays]:
        return lstm_cell(projected="weight_hr_l0" in weights, peepholes="peepholes_l0" in weights, **options), weights


class GRU(Stack):
    """A frozen stack of GRU layers: `y, h = gru(x, h0)`."""

    __module__ = "tilestep"
    kind = "GRU"
    _cell_options = ("reset_after", *_ACTIVATION_OPTIONS)

    @staticmethod
    def _cell(weights: Arrays, reset_after: bool = True, **options: Any) -> tuple[CellDefinition, Arrays]:
        if not reset_after and "weight_hn_l0" not in weights:
            weights = _reset_before(weights)
        return gru_cell(reset_before="weight_hn_l0" in weights, **options), weights


def _reset_before(weights: Arrays) -> Arrays:
    converted: Arrays = {}
    checked = FrozenWeights(cells.gru, weights)
    for number in range(checked.layers):
        for d in range(checked.directions):
            names = {part: torch_name(part, number, d) for part in TORCH_NAMES}
            parts = reset_before({part: weights[name] for part, name in names.items() if name in weights})
            converted |= {torch_name(part, number, d): array for part, array in parts.items()}
    return converted


class RNN(Stack):
    """A frozen stack of Elman layers: `y, h = rnn(x, h0)`."""

    __module__ = "tilestep"
    kind = "RNN"
    _cell_options = ("nonlinearity", "clip")

    @staticmethod
    def _cell(weights: Arrays, **options: Any) -> tuple[CellDefinition, Arrays]:
        return rnn_cell(**options), weights


_CLASSES: dict[str | None, type[Stack]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}

"""Recurrent layers of any cell. Other packages import these names from here, and nothing from the files below.

From the bottom up: `core` says what a call and a step mean; `cpu`, `cuda` and `ascend` schedule that; `recurrence` adds
a stack to a program; `calls` makes a cell an operator; and `cells` is the library of those.
"""

# ruff: noqa: F401
from typing import Any

from tilestep.ops.recurrent import cells
from tilestep.ops.recurrent.calls import Call, Cell, cell
from tilestep.ops.recurrent.cells.activations import ACTIVATIONS, Activation
from tilestep.ops.recurrent.cells.variants import gru_cell, lstm_cell, onnx_cell, rnn_cell
from tilestep.ops.recurrent.core.definition import CellDefinition, Sizes
from tilestep.ops.recurrent.core.layer import UnsupportedOnGpu
from tilestep.ops.recurrent.core.signature import (
    INDICES,
    NOT_DIFFERENTIABLE,
    Signature,
    gathered,
    initial_states,
    refuse_unknown,
)
from tilestep.ops.recurrent.core.step import PlainStep
from tilestep.ops.recurrent.core.weights import MAX_FEATURES, PRECISIONS, TORCH_NAMES, FrozenWeights, expect, torch_name
from tilestep.ops.recurrent.operators import gru, lstm
from tilestep.ops.recurrent.recurrence import Recurrence
from tilestep.ops.recurrent.stack import Stack


def __getattr__(name: str) -> Any:
    """`gpu_plan` and `gpu_refusal` need PyTorch."""
    if name not in ("gpu_plan", "gpu_refusal"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilestep.ops.recurrent import gpu_calls

    return getattr(gpu_calls, name)

"""Cells as users meet them. Other packages import these names from here, and nothing from the files below.

`recurrence` adds a call to a program; `calls` makes a cell an operator; `cells` is the library of those; and `stack`
freezes layers of one.
"""

# ruff: noqa: F401
from typing import Any

from tilestep.recurrent import cells
from tilestep.recurrent.calls import Call, Cell, cell
from tilestep.recurrent.cells.activations import ACTIVATIONS, Activation
from tilestep.recurrent.cells.variants import gru_cell, lstm_cell, onnx_cell, rnn_cell
from tilestep.recurrent.operators import gru, lstm
from tilestep.recurrent.recurrence import Recurrence
from tilestep.recurrent.stack import Stack


def __getattr__(name: str) -> Any:
    """`gpu_plan` and `gpu_refusal` need PyTorch."""
    if name not in ("gpu_plan", "gpu_refusal"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilestep.recurrent import gpu_calls

    return getattr(gpu_calls, name)

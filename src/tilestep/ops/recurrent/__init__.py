"""Recurrent layers of any cell. Other packages import these names from here, and nothing from the files below."""

from tilestep.ops.recurrent import cells
from tilestep.ops.recurrent.api import Cell, cell
from tilestep.ops.recurrent.arguments import (
    INDICES,
    MAX_FEATURES,
    check_weights,
    described,
    expect,
    explain_failure,
    gathered,
    initial_states,
    new_program,
    packed_batch,
    refuse_unknown,
    step_axes,
)
from tilestep.ops.recurrent.call import NOT_DIFFERENTIABLE, Form, Operation
from tilestep.ops.recurrent.cells import Gates
from tilestep.ops.recurrent.cells.activations import ACTIVATIONS, Activation
from tilestep.ops.recurrent.cells.variants import gru_cell, lstm_cell, onnx_cell, rnn_cell
from tilestep.ops.recurrent.definition import CellDefinition, Dimension, Sizes
from tilestep.ops.recurrent.forward import Results
from tilestep.ops.recurrent.layer import Direction, Layer, add_layer
from tilestep.ops.recurrent.operators import gru, lstm
from tilestep.ops.recurrent.rows import Rows, padded_rows
from tilestep.ops.recurrent.stack import TORCH_NAMES, Stack, add_call, frozen, held_by, read_layers, torch_name
from tilestep.ops.recurrent.stacking import add_stack
from tilestep.ops.recurrent.training import Training
from tilestep.ops.recurrent.words import PRECISIONS
from tilestep.ops.recurrent.worker import Extras

__all__ = [
    "ACTIVATIONS",
    "INDICES",
    "MAX_FEATURES",
    "NOT_DIFFERENTIABLE",
    "PRECISIONS",
    "TORCH_NAMES",
    "Activation",
    "Cell",
    "CellDefinition",
    "Dimension",
    "Direction",
    "Extras",
    "Form",
    "Gates",
    "Layer",
    "Operation",
    "Results",
    "Rows",
    "Sizes",
    "Stack",
    "Training",
    "add_call",
    "add_layer",
    "add_stack",
    "cell",
    "cells",
    "check_weights",
    "described",
    "expect",
    "explain_failure",
    "frozen",
    "gathered",
    "gru",
    "gru_cell",
    "held_by",
    "initial_states",
    "lstm",
    "lstm_cell",
    "new_program",
    "onnx_cell",
    "packed_batch",
    "padded_rows",
    "read_layers",
    "refuse_unknown",
    "rnn_cell",
    "step_axes",
    "torch_name",
]

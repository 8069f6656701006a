"""Recurrent layers whose step is two products and work on their gates.

`core` says what a call and a step mean; `cpu`, `cuda` and `ascend` schedule that; `layers` adds a stack to a program.
"""

# ruff: noqa: F401
from tilestep.ops.recurrent.choice import runs_as_scan
from tilestep.ops.recurrent.core.definition import CellDefinition
from tilestep.ops.recurrent.core.layer import UnsupportedOnGpu
from tilestep.ops.recurrent.core.plain import PlainCall
from tilestep.ops.recurrent.core.signature import (
    INDICES,
    NOT_DIFFERENTIABLE,
    Description,
    Signature,
    gathered,
    initial_states,
    refuse_unknown,
)
from tilestep.ops.recurrent.core.sizes import MAX_FEATURES, Declared, Sizes
from tilestep.ops.recurrent.core.weights import PRECISIONS, TORCH_NAMES, FrozenWeights, expect, torch_name

"""ONNX's operators on the graph's arrays: one function for each, named for it.

A function takes the node's inputs in order, with None for one that is left out, and its attributes by name. An input
that was an attribute in an earlier opset is thus written once. See `signature` for the annotations and for the
keywords that are not attributes.
"""

from __future__ import annotations

import inspect
from types import ModuleType

from tilestep.onnx.operators import (
    contrib,
    control,
    elementwise,
    indexing,
    normalisation,
    products,
    quantised,
    ranking,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    state_space,
    windows,
)
from tilestep.onnx.operators.signature import Signature

FAMILIES = {
    "Elementwise": elementwise,
    "Shapes": shapes,
    "Indexing": indexing,
    "Products": products,
    "Convolution and pooling": windows,
    "Resizing": resizing,
    "Reductions": reductions,
    "Ranking": ranking,
    "Normalisation": normalisation,
    "Signals": signals,
    "Recurrent": recurrent,
    "State-space": state_space,
    "Control flow": control,
    "Sequences": sequences,
    "Quantised": quantised,
}
CONTRIB_DOMAIN = "com.microsoft"
# ONNX defines these by other operators, and the importer expands them.
EXPANDED = (
    "Attention",
    "BlackmanWindow",
    "CenterCropPad",
    "GeGLU",
    "HammingWindow",
    "HannWindow",
    "MeanVarianceNormalization",
    "RotaryEmbedding",
    "Shrink",
    "SwiGLU",
)


def operators_in(module: ModuleType) -> dict[str, Signature]:
    functions = inspect.getmembers(module, inspect.isfunction)
    return {
        name: Signature(function)
        for name, function in functions
        if name[0].isupper() and function.__module__.startswith(__name__)
    }


OPERATORS = {("", name): signature for module in FAMILIES.values() for name, signature in operators_in(module).items()}
OPERATORS |= {(CONTRIB_DOMAIN, name): signature for name, signature in operators_in(contrib).items()}

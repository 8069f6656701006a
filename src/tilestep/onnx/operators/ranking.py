"""The greatest or least few along an axis."""

from __future__ import annotations

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.onnx.operators.signature import Number


def TopK(x: Array, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    if not sorted and k > 1:
        raise g.Unsupported("without sorted, the order of its results is ONNX Runtime's own")
    return g.top_k(x, k, axis, bool(largest))

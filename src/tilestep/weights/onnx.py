"""The weights of ONNX's LSTM, GRU and RNN nodes."""

from __future__ import annotations

import numpy as np

from tilestep.ops.recurrent import torch_name
from tilestep.runtime.arrays import Array

# Where PyTorch's gates stand among ONNX's, which are iofc and zrh.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_PEEPHOLES = (0, 2, 1)  # i, f and o among iof


def node_weights(
    op_type: str,
    w: Array,
    r: Array,
    b: Array | None = None,
    p: Array | None = None,
    *,
    linear_before_reset: bool = True,
    layer: int = 0,
) -> dict[str, Array]:
    """One node's W, R, B and P in PyTorch's gate order, under the names of a stack's `layer`.

    P becomes the `peepholes` of `cells.peephole_lstm`. A GRU without `linear_before_reset` gets the weights of
    `cells.reset_before_gru`. A node's second direction is named `_reverse`; its first never is.
    """
    order = _GATES[op_type]
    if w.ndim != 3 or r.ndim != 3 or len(w) not in (1, 2):
        raise ValueError(f"W and R have shapes {w.shape} and {r.shape}; expected three axes, and one or two directions")
    directions, hidden, rows = len(w), r.shape[2], len(order) * r.shape[2]
    shapes = {"W": (rows, w.shape[2]), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for (name, shape), array in zip(shapes.items(), (w, r, b, p), strict=True):
        if array is not None and array.shape != (directions, *shape):
            raise ValueError(f"{name} has shape {array.shape}; expected {(directions, *shape)} for this {op_type}")

    weights: dict[str, Array] = {}
    for d in range(directions):
        parts = {"w_ih": w[d], "w_hh": r[d]} | ({} if b is None else {"b_ih": b[d, :rows], "b_hh": b[d, rows:]})
        parts = {part: reordered(array, order) for part, array in parts.items()}
        if op_type == "GRU" and not linear_before_reset:
            parts = reset_before(parts)
        if p is not None:
            parts["peepholes"] = reordered(p[d], _PEEPHOLES).reshape(3, hidden)
        weights |= {torch_name(part, layer, d): array for part, array in parts.items()}
    return weights


def reordered(array: Array, order: tuple[int, ...]) -> Array:
    """A copy, with the gates along its first axis in another order."""
    gates = np.split(array, len(order))
    return np.concatenate([gates[gate] for gate in order])


def reset_before(parts: dict[str, Array]) -> dict[str, Array]:
    """One direction of a GRU in the order rzn, as `cells.reset_before_gru` takes it."""
    split = 2 * parts["w_hh"].shape[1]
    parts = parts | {"w_hh": parts["w_hh"][:split], "weight_hn": parts["w_hh"][split:]}
    if "b_hh" in parts:  # nothing stands between the candidate's two biases
        b_ih, b_hh = parts["b_ih"], parts["b_hh"]
        parts |= {"b_ih": np.concatenate([b_ih[:split], b_ih[split:] + b_hh[split:]]), "b_hh": b_hh[:split]}
    return parts

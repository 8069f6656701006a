"""Other frameworks' arrangements of gates, as our cells take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

Tensor = TypeVar("Tensor", bound=Any)  # an array, or a graph's value
Concatenate = Callable[[Sequence[Any]], Any]  # along the first axis


def reordered(weight: Tensor, order: Sequence[int], concatenate: Concatenate = np.concatenate) -> Tensor:
    """A copy, with the gates along its first axis in another order."""
    hidden = weight.shape[0] // len(order)
    return concatenate([weight[gate * hidden : (gate + 1) * hidden] for gate in order])


def reset_before(parts: dict[str, Tensor], concatenate: Concatenate = np.concatenate) -> dict[str, Tensor]:
    """One direction of a GRU in the order rzn, as `cells.reset_before_gru` takes it."""
    split = 2 * parts["w_hh"].shape[1]
    parts = parts | {"w_hh": parts["w_hh"][:split], "weight_hn": parts["w_hh"][split:]}
    if "b_hh" in parts:  # nothing stands between the candidate's two biases
        b_ih, b_hh = parts["b_ih"], parts["b_hh"]
        parts |= {"b_ih": concatenate([b_ih[:split], b_ih[split:] + b_hh[split:]]), "b_hh": b_hh[:split]}
    return parts

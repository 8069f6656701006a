"""Estimates of what taking a node saves, and of what leaving ONNX Runtime and coming back costs, in seconds.

They lean towards ONNX Runtime: the saving is about the least that was measured, and the costs about the most.
"""

_PER_NODE, _PER_STEP, _PER_UNIT, _PER_MULTIPLY_ADD = 2e-6, 8e-8, 1e-9, 3e-12
_PER_SESSION, _PER_VALUE, _PER_BYTE = 4e-6, 5e-7, 2e-11
_WAKING_THREADS = 25e-6  # ONNX Runtime's are put to sleep before ours start, and woken again afterwards
_SLOWDOWN = 0.04  # of the rest of a graph, when ONNX Runtime cannot optimise it and plan its memory as a whole
_NARROW, _NARROW_FOR_ONE_STEP = 180, 256  # hidden units


def saving(gates: int, directions: int, steps: int, batch: int, inputs: int, hidden: int, threads: int) -> float:
    per_unit = _PER_UNIT + gates * (inputs + hidden) * _PER_MULTIPLY_ADD
    return _PER_NODE + directions * steps * (_PER_STEP + batch * hidden * per_unit / threads)


def is_outnumbered(sequences: int, one_step: bool, hidden: int, threads: int) -> bool:
    """Whether ONNX Runtime wins by sharing among threads a cell's own product, which tilestep cannot share."""
    return sequences < threads and hidden > (_NARROW_FOR_ONE_STEP if one_step else _NARROW)


def crossing(values: int, size: int, threads: int, seconds: float = 0.0) -> float:
    """One more ONNX Runtime session, which works for `seconds` and has `values` of `size` bytes going in and out."""
    return _PER_SESSION + values * _PER_VALUE + size * _PER_BYTE + _WAKING_THREADS * (threads > 1) + seconds * _SLOWDOWN


class Ledger:
    """What one call did."""

    def __init__(self) -> None:
        self.saved = self.spent = 0.0
        self.notes: list[str] = []

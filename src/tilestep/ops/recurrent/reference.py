"""What the recurrences compute, as plain float64 NumPy. `gru` and `lstm` take and give what the operators do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ops.recurrent.core.plain import PlainCall
from tilestep.ops.recurrent.core.signature import Description
from tilestep.ops.recurrent.results import Result
from tilestep.runtime.arrays import Array, as_array

Step = Callable[..., tuple[list[Array], dict[str, Array]]]


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def gru(*tensors: Any, h0: Any = None, **options: Any) -> Result:
    def step(x: Array, u: Array, h: Array) -> tuple[list[Array], dict[str, Array]]:
        (x_r, x_z, x_n), (u_r, u_z, n_h) = np.split(x, 3, axis=1), np.split(u, 3, axis=1)
        r, z = _sigmoid(x_r + u_r), _sigmoid(x_z + u_z)
        n = np.tanh(x_n + r * n_h)
        return [(1 - z) * n + z * h], {"r": r, "z": z, "n": n, "n_h": n_h}

    return _recur(step, {"h": h0}, *tensors, **options)


def lstm(
    *tensors: Any,
    h0: Any = None,
    c0: Any = None,
    forget_bias: float = 0.0,
    gate_order: str = "ifgo",
    cell_clip: float | None = None,
    **options: Any,
) -> Result:
    def step(x: Array, u: Array, h: Array, c: Array) -> tuple[list[Array], dict[str, Array]]:
        total = dict(zip(gate_order.replace("j", "g"), np.split(x + u, 4, axis=1), strict=True))
        i, f, g, o = _sigmoid(total["i"]), _sigmoid(total["f"] + forget_bias), np.tanh(total["g"]), _sigmoid(total["o"])
        c = f * c + i * g
        if cell_clip is not None:
            c = np.clip(c, -cell_clip, cell_clip)
        return [o * np.tanh(c), c], {"i": i, "f": f, "g": g, "o": o, "tanh_c": np.tanh(c), "c": c}

    return _recur(step, {"h": h0, "c": c0}, *tensors, **options)


class _InNumpy(PlainCall):
    meanings = {  # noqa: RUF012
        **ts.MEANINGS,
        # All of every tile is valid, whatever number of rows the cell was traced with.
        "fill": lambda x, *_: x,
        **dict.fromkeys(["dot", "batched_dot"], lambda a, b, *_: a @ b),
    }

    def live_rows(self) -> Array:
        steps, batch = np.arange(self.signature.steps), np.arange(self.signature.batch)
        if "lengths" in self.arrays:
            return steps[:, None] < self.arrays["lengths"]
        return batch < self.arrays["batch_sizes"][:, None]

    def padded(self, rows: Array) -> Array:
        array = np.zeros((self.signature.steps, self.signature.batch, *rows.shape[1:]), rows.dtype)
        array[self.live_rows()] = rows
        return array

    def packed(self, array: Array) -> Array:
        return array[self.live_rows()]


def run(call: Description, arrays: Mapping[str, Array]) -> list[Array]:
    """The results of a call of any cell."""
    wide = {name: _wide(array) if array.dtype in ts.FLOATS else array for name, array in arrays.items()}
    with np.errstate(all="ignore"):  # the cell is applied to the padding too
        return _InNumpy(call.with_values(arrays).check(wide), wide, differentiated=False).results()


def _wide(value: Any, default: Any = None) -> Any:
    return default if value is None else as_array(value, "an argument").astype(np.float64)


def _recur(
    step: Step,
    initial: dict[str, Any],
    x: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    *,
    lengths: Any = None,
    batch_sizes: Sequence[int] | None = None,
    mask: Any = None,
    reset: Any = None,
    keep: Any = None,
    reverse: bool = False,
    save_gates: bool = False,
) -> Result:
    x, w_ih, w_hh, b_ih, b_hh = _wide(x), _wide(w_ih), _wide(w_hh), _wide(b_ih, 0), _wide(b_hh, 0)
    width, leading = w_hh.shape[1], x.shape[:-1]
    if batch_sizes is None:
        live = np.arange(len(x))[:, None] < _wide(lengths, np.full(x.shape[1], len(x)))
        position = np.arange(live.size).reshape(live.shape)
    else:
        live = np.arange(max(batch_sizes, default=0)) < np.asarray(batch_sizes)[:, None]
        position = live.cumsum().reshape(live.shape) - 1
    total, batch = int(np.prod(leading)), live.shape[1]

    def as_rows(array: Array) -> Array:
        return array.reshape(total, array.shape[-1] if array.ndim > len(leading) else 1)

    x, keep = as_rows(x), _wide(keep, np.ones((batch, width)))
    mask, reset = as_rows(_wide(mask, np.ones(leading))) != 0, as_rows(_wide(reset, np.zeros(leading))) != 0
    states = [_wide(state, np.zeros((batch, width))) for state in initial.values()]

    def advance(rows: Array, at: Array) -> dict[str, Array]:
        old = [np.where(reset[at], 0, state[rows]) for state in states]
        new, gates = step(x[at] @ w_ih.T + b_ih, (old[0] * keep[rows]) @ w_hh.T + b_hh, *old)
        for state, before, after in zip(states, old, new, strict=True):
            state[rows] = np.where(mask[at], after, before)
        return {name: np.where(mask[at], value, 0) for name, value in ({"y": new[0]} | gates).items()}

    no_rows = np.zeros(0, int)
    outputs = {name: np.zeros((total, value.shape[1])) for name, value in advance(no_rows, no_rows).items()}
    for t in reversed(range(len(live))) if reverse else range(len(live)):
        at = position[t, live[t]]
        for name, value in advance(live[t], at).items():
            outputs[name][at] = value

    y, *saved = (output.reshape(*leading, output.shape[1]) for output in outputs.values())
    return Result.split([y, *states, *saved], tuple(initial), tuple(outputs)[1:] if save_gates else ())

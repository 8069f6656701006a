"""What `ts.gru` and `ts.lstm` compute, as plain float64 NumPy. Arguments and results are the operators' own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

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
    hidden, leading = w_hh.shape[1], x.shape[:-1]
    if batch_sizes is None:
        live = np.arange(len(x))[:, None] < _wide(lengths, np.full(x.shape[1], len(x)))
        position = np.arange(live.size).reshape(live.shape)
    else:
        live = np.arange(max(batch_sizes, default=0)) < np.asarray(batch_sizes)[:, None]
        position = live.cumsum().reshape(live.shape) - 1
    total, batch = int(np.prod(leading)), live.shape[1]
    x, reset = x.reshape(total, x.shape[-1]), _wide(reset, np.zeros(leading)).reshape(total) != 0
    mask = _wide(mask, np.ones(leading)) != 0
    mask, keep = (
        mask.reshape(total, mask.shape[-1] if mask.ndim > len(leading) else 1),
        _wide(keep, np.ones((batch, hidden))),
    )
    states = [_wide(state, np.zeros((batch, hidden))) for state in initial.values()]
    names = step(*[np.zeros((0, len(w_ih)))] * 2, *(state[:0] for state in states))[1]
    outputs = {name: np.zeros((total, hidden)) for name in ("y", *names)}

    for t in reversed(range(len(live))) if reverse else range(len(live)):
        rows, at = live[t], position[t, live[t]]
        old = [np.where(reset[at, None], 0, state[rows]) for state in states]
        new, gates = step(x[at] @ w_ih.T + b_ih, (old[0] * keep[rows]) @ w_hh.T + b_hh, *old)
        for state, before, after in zip(states, old, new, strict=True):
            state[rows] = np.where(mask[at], after, before)
        for name, value in ({"y": new[0]} | gates).items():
            outputs[name][at] = np.where(mask[at], value, 0)

    y, *saved = (output.reshape(*leading, hidden) for output in outputs.values())
    return Result.split([y, *states, *saved], tuple(initial), tuple(names) if save_gates else ())

"""`ts.gru` and `ts.lstm`."""

from __future__ import annotations

from typing import Any

from tilestep.ops.operator import Operator, P
from tilestep.ops.recurrent.results import Result
from tilestep.recurrent import cells
from tilestep.recurrent.calls import Call, Pullback
from tilestep.recurrent.cells.variants import lstm_cell

GRU_GATES = ("r", "z", "n", "n_h")
LSTM_GATES = ("i", "f", "g", "o", "tanh_c", "c")


class Differentiable(Operator[P]):
    def vjp(self, *args: Any, recompute: bool = False, **kwargs: Any) -> tuple[Result, Pullback]:
        """The result, and a function from its gradients to those of the arguments.

        With `recompute`, memory grows as the square root of the number of steps, for one more forward pass.
        """
        call = self.request(*args, **kwargs)
        assert isinstance(call, Call)
        return call.vjp(recompute)


@Differentiable
def gru(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    *,
    h0: Any = None,
    lengths: Any = None,
    batch_sizes: Any = None,
    mask: Any = None,
    reset: Any = None,
    keep: Any = None,
    reverse: bool = False,
    save_gates: bool = False,
    out: Any = None,
) -> Call:
    """One layer and direction of a GRU, as PyTorch defines it. The result unpacks as (y, h).

    `x` is [T, B, I], or [rows, I] with `batch_sizes`. With `save_gates`, `result.gates` has r, z, n and n_h.
    """
    given = x, w_ih, w_hh, b_ih, b_hh, h0, lengths, batch_sizes, mask, reset, keep
    return Call(cells.gru, given, reverse, GRU_GATES if save_gates else (), out)


@Differentiable
def lstm(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    *,
    h0: Any = None,
    c0: Any = None,
    lengths: Any = None,
    batch_sizes: Any = None,
    mask: Any = None,
    reset: Any = None,
    keep: Any = None,
    reverse: bool = False,
    forget_bias: float = 0.0,
    gate_order: str = "ifgo",
    cell_clip: float | None = None,
    save_gates: bool = False,
    out: Any = None,
) -> Call:
    """One layer and direction of an LSTM, as PyTorch defines it. The result unpacks as (y, h, c).

    `x` is [T, B, I], or [rows, I] with `batch_sizes`. With `save_gates`, `result.gates` has i, f, g, o, tanh_c and c.
    """
    given = x, w_ih, w_hh, b_ih, b_hh, h0, c0, lengths, batch_sizes, mask, reset, keep
    plain = type(forget_bias) is float and forget_bias == 0 and gate_order == "ifgo" and cell_clip is None
    cell = cells.lstm if plain else lstm_cell(gate_order=gate_order, forget_bias=forget_bias, cell_clip=cell_clip)
    return Call(cell, given, reverse, LSTM_GATES if save_gates else (), out)

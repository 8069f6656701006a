"""The cells that come with tilestep. They use nothing that a user's cell cannot.

Their options cover ONNX's and Keras's variants. `clip` bounds each gate's pre-activation, and not c.
"""

from __future__ import annotations

import tilestep.language as ts
from tilestep.language import Tile
from tilestep.recurrent.calls import cell
from tilestep.recurrent.cells.activations import Activation, activate, clamped

Gates = tuple[Tile, ...]
Saved = dict[str, Tile]


def _summed(x: Gates, u: Gates) -> list[Tile]:
    return [a + b for a, b in zip(x, u, strict=True)]


@cell(gates=1)
def elman(x: Gates, u: Gates, h: Tile, *, nonlinearity: Activation = "tanh", clip: float | None = None) -> Tile:
    return activate(nonlinearity, x[0] + u[0], clip)


@cell(gates=3)
def gru(
    x: Gates,
    u: Gates,
    h: Tile,
    *,
    activation: Activation = "tanh",
    recurrent_activation: Activation = "sigmoid",
    clip: float | None = None,
) -> tuple[Tile, Saved]:
    r = activate(recurrent_activation, x[0] + u[0], clip)
    z = activate(recurrent_activation, x[1] + u[1], clip)
    n = activate(activation, ts.fma(r, u[2], x[2]), clip)
    return ts.fma(1 - z, n, z * h), {"r": r, "z": z, "n": n, "n_h": u[2]}


@cell(gates=3, hidden_gates=2, params={"weight_hn": ("H", "H")})
def reset_before_gru(
    x: Gates,
    u: Gates,
    h: Tile,
    *,
    weight_hn: Tile,
    activation: Activation = "tanh",
    recurrent_activation: Activation = "sigmoid",
    clip: float | None = None,
) -> Tile:
    """The GRU as first published: the reset gate acts on h, before the candidate's product."""
    r = activate(recurrent_activation, x[0] + u[0], clip)
    z = activate(recurrent_activation, x[1] + u[1], clip)
    n = activate(activation, x[2] + (r * h) @ weight_hn.T, clip)
    return ts.fma(1 - z, n, z * h)


@cell(gates=2, hidden_gates=0)
def min_gru(x: Gates, u: Gates, h: Tile) -> Tile:
    z = ts.sigmoid(x[0])
    return ts.fma(z, x[1], (1 - z) * h)


@cell(gates=4)
def lstm(
    x: Gates,
    u: Gates,
    h: Tile,
    c: Tile,
    *,
    peepholes: Tile | None = None,
    gate_order: str = "ifgo",
    forget_bias: float = 0.0,
    cell_clip: float | None = None,
    activation: Activation = "tanh",
    recurrent_activation: Activation = "sigmoid",
    output_activation: Activation | None = None,
    clip: float | None = None,
    input_forget: bool = False,
) -> tuple[Tile, Tile, Saved]:
    """`output_activation` acts on c, and is `activation` by default. With `input_forget`, f is 1 - i."""
    total = dict(zip(gate_order, _summed(x, u), strict=True))
    if forget_bias:
        total["f"] += forget_bias

    def gate(name: str, c: Tile) -> Tile:
        value = total[name] if peepholes is None else total[name] + peepholes["ifo".index(name)] * c
        return activate(recurrent_activation, value, clip)

    i, g = gate("i", c), activate(activation, total["g"], clip)
    f = 1 - i if input_forget else gate("f", c)
    c = ts.fma(i, g, f * c)
    if cell_clip is not None:
        c = clamped(c, -cell_clip, cell_clip)
    o, tanh_c = gate("o", c), activate(output_activation or activation, c)
    return o * tanh_c, c, {"i": i, "f": f, "g": g, "o": o, "tanh_c": tanh_c}


@cell(gates=4, projected=True, params={"weight_hr": ("P", "H")})
def projected_lstm(x: Gates, u: Gates, h: Tile, c: Tile, *, weight_hr: Tile, **options: object) -> tuple[Tile, Tile]:
    """Takes the options of `lstm`."""
    wide, c, _ = lstm.body(x, u, h, c, **options)
    return wide @ weight_hr.T, c


@cell(gates=4, params={"peepholes": (3, "H")})
def peephole_lstm(x: Gates, u: Gates, h: Tile, c: Tile, *, peepholes: Tile, **options: object) -> tuple[Tile, Tile]:
    """The rows of `peepholes` belong to the gates i, f and o. Takes the options of `lstm`."""
    return lstm.body(x, u, h, c, peepholes=peepholes, **options)[:2]


def _normalised(parts: Gates, gain: Tile, eps: float) -> list[Tile]:
    """Layer normalisation over all of `parts` side by side. `gain` has a row for each."""
    mean = sum(parts[1:], parts[0]).mean(-1, keepdims=True) / len(parts)
    first, *rest = centred = [part - mean for part in parts]
    variance = sum((part * part for part in rest), first * first).mean(-1, keepdims=True) / len(parts)
    scale = 1 / ts.sqrt(variance + eps)
    return [part * scale * gain[row] for row, part in enumerate(centred)]


@cell(
    gates=4, params={"gain_x": (4, "H"), "gain_u": (4, "H"), "shift": (4, "H"), "gain_c": (1, "H"), "shift_c": (1, "H")}
)
def layer_norm_lstm(
    x: Gates,
    u: Gates,
    h: Tile,
    c: Tile,
    *,
    gain_x: Tile,
    gain_u: Tile,
    shift: Tile,
    gain_c: Tile,
    shift_c: Tile,
    eps: float = 1e-5,
) -> tuple[Tile, Tile]:
    """Normalises both gate products, and c on its way out."""
    parts = zip(_normalised(x, gain_x, eps), _normalised(u, gain_u, eps), shift, strict=True)
    i, f, g, o = (a + b + bias for a, b, bias in parts)
    c = ts.sigmoid(f) * c + ts.sigmoid(i) * ts.tanh(g)
    return ts.sigmoid(o) * ts.tanh(_normalised((c,), gain_c, eps)[0] + shift_c), c


@cell(gates=4)
def slstm(x: Gates, u: Gates, h: Tile, c: Tile, n: Tile, m: Tile) -> tuple[Tile, ...]:
    """Exponential input gate, with a normaliser n and a stabiliser m. Where n is 0, the sequence is just starting."""
    i, f, z, o = _summed(x, u)
    decayed = m - ts.softplus(-f)  # m + log(sigmoid(f))
    m = ts.where(n == 0, i, ts.maximum(decayed, i))
    admit, retain = ts.exp(i - m), ts.exp(ts.where(decayed > m, 0, decayed - m))
    c, n = retain * c + admit * ts.tanh(z), retain * n + admit
    return ts.sigmoid(o) * c / n, c, n, m

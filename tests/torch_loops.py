"""Each cell as a plain PyTorch loop, written from its equations, and random problems to run on."""

import numpy as np
import torch
from torch.nn import functional as F

import tilestep as ts


def elman(x, u, h):
    return (torch.tanh(x + u),)


def gru(x, u, h):
    (x_r, x_z, x_n), (u_r, u_z, u_n) = x.chunk(3, 1), u.chunk(3, 1)
    z = torch.sigmoid(x_z + u_z)
    return ((1 - z) * torch.tanh(x_n + torch.sigmoid(x_r + u_r) * u_n) + z * h,)


def reset_before_gru(x, u, h, weight_hn):
    (x_r, x_z, x_n), (u_r, u_z) = x.chunk(3, 1), u.chunk(2, 1)
    z = torch.sigmoid(x_z + u_z)
    return ((1 - z) * torch.tanh(x_n + F.linear(torch.sigmoid(x_r + u_r) * h, weight_hn)) + z * h,)


def min_gru(x, u, h):
    z, candidate = x.chunk(2, 1)
    return (torch.lerp(h, candidate, torch.sigmoid(z)),)


def peephole_lstm(x, u, h, c, peepholes=(0, 0, 0)):
    i, f, g, o = (x + u).chunk(4, 1)
    c = torch.sigmoid(f + peepholes[1] * c) * c + torch.sigmoid(i + peepholes[0] * c) * torch.tanh(g)
    return torch.sigmoid(o + peepholes[2] * c) * torch.tanh(c), c


def projected_lstm(x, u, h, c, weight_hr):
    h, c = peephole_lstm(x, u, h, c)
    return F.linear(h, weight_hr), c


def layer_norm_lstm(x, u, h, c, gain_x, gain_u, shift, gain_c, shift_c):
    def norm(value, gain, bias=None):
        return F.layer_norm(value, value.shape[1:], gain.flatten(), None if bias is None else bias.flatten())

    i, f, g, o = (norm(x, gain_x) + norm(u, gain_u, shift)).chunk(4, 1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(norm(c, gain_c, shift_c)), c


def slstm(x, u, h, c, n, m):
    i, f, z, o = (x + u).chunk(4, 1)
    decayed = F.logsigmoid(f) + m
    m = torch.where(n == 0, i, torch.maximum(decayed, i))
    admit, retain = torch.exp(i - m), torch.exp((decayed - m).clamp(max=0))
    c, n = retain * c + admit * torch.tanh(z), retain * n + admit
    return torch.sigmoid(o) * c / n, c, n, m


@ts.cell(
    gates=2, params={"mix": (3, "H"), "gain": "H"}, step_inputs={"dt": 1, "drive": "H"}, sequence_inputs={"tag": 3}
)
def conditioned(x, u, h, *, mix, gain, dt, drive, tag):
    """Uses every kind of extra, a product with a matrix as it stands, and a slice."""
    rate = ts.sigmoid(x[0] + u[0] + tag @ mix) * ts.exp(-dt * dt) + tag[:, 1:2] * 0.1
    return h + rate * (ts.tanh(x[1] * gain + u[1] + drive + mix[2]) - h)


def conditioned_loop(x, u, h, mix, gain, dt, drive, tag):
    (x0, x1), (u0, u1) = x.chunk(2, 1), u.chunk(2, 1)
    rate = torch.sigmoid(x0 + u0 + tag @ mix) * torch.exp(-dt * dt) + tag[:, 1:2] * 0.1
    return (h + rate * (torch.tanh(x1 * gain + u1 + drive + mix[2]) - h),)


@ts.cell(gates=1, params={"leak": "H"}, step_inputs={"drive": "H"}, sequence_inputs={"tag": "H"})
def leaky(x, u, h, *, leak, drive, tag):
    """Extras that leave the hidden units independent."""
    return leak * h + ts.tanh(x[0] * tag + u[0] + drive)


def leaky_loop(x, u, h, leak, drive, tag):
    return (leak * h + torch.tanh(x * tag + u + drive),)


LOOPS = {
    ts.cells.elman: elman,
    ts.cells.gru: gru,
    ts.cells.lstm: peephole_lstm,
    ts.cells.reset_before_gru: reset_before_gru,
    ts.cells.min_gru: min_gru,
    ts.cells.peephole_lstm: peephole_lstm,
    ts.cells.projected_lstm: projected_lstm,
    ts.cells.layer_norm_lstm: layer_norm_lstm,
    ts.cells.slstm: slstm,
    conditioned: conditioned_loop,
    leaky: leaky_loop,
}


def random_arguments(cell, steps, batch, inputs, hidden, seed=0, dtype=np.float64):
    """By name, with initial states as "h0" and so on."""
    rng = np.random.default_rng(seed)
    size = {"H": hidden, "P": max(1, hidden // 2) if cell.projected else hidden}
    weights = {"w_ih": (cell.gates * hidden, inputs), "b_ih": (cell.gates * hidden,)}
    if cell.hidden_gates:
        weights |= {"w_hh": (cell.hidden_gates * hidden, size["P"]), "b_hh": (cell.hidden_gates * hidden,)}
    weights |= {name: tuple(size.get(n, n) for n in shape) for name, shape in cell.params.items()}
    data = {"x": (steps, batch, inputs)}
    data |= {name: (steps, batch, size.get(n, n)) for name, n in cell.step_inputs.items()}
    data |= {name: (batch, size.get(n, n)) for name, n in cell.sequence_inputs.items()}
    arrays = {name: rng.uniform(-1, 1, shape) * min(0.9, 2 / hidden**0.5) for name, shape in weights.items()}
    arrays |= {name: rng.standard_normal(shape) for name, shape in data.items()}
    arrays |= {f"{s}0": rng.uniform(0.1, 1, (batch, size["H" if i else "P"])) for i, s in enumerate(cell.states)}
    return {name: array.astype(dtype) for name, array in arrays.items()}


def as_keywords(cell, arrays):
    states = [f"{name}0" for name in cell.states]
    return {k: v for k, v in arrays.items() if k not in states} | {"state": tuple(map(arrays.get, states))}


def run_loop(cell, tensors, lengths=None, mask=None, reset=None, keep=None, reverse=False):
    """Gives y, the final states, and each state at every step."""
    x = tensors["x"]
    steps, batch = x.shape[:2]
    live = torch.arange(steps)[:, None] < torch.as_tensor([steps] * batch if lengths is None else lengths)
    states, history = [tensors[f"{name}0"] for name in cell.states], [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        if reset is not None:
            states = [torch.where((torch.as_tensor(reset[t]) & live[t])[:, None], 0, state) for state in states]
        fed = states[0] if keep is None else states[0] * torch.as_tensor(keep)
        u = F.linear(fed, tensors["w_hh"], tensors.get("b_hh")) if cell.hidden_gates else None
        extras = {name: tensors[name] for name in (*cell.params, *cell.sequence_inputs)}
        extras |= {name: tensors[name][t] for name in cell.step_inputs}
        new = LOOPS[cell](F.linear(x[t], tensors["w_ih"], tensors.get("b_ih")), u, *states, **extras)
        taken = live[t][:, None] & (True if mask is None else torch.as_tensor(mask[t]).reshape(batch, -1))
        history[t] = [torch.where(taken, value, 0) for value in new]
        states = [torch.where(taken, after, before) for after, before in zip(new, states, strict=True)]
    every = [torch.stack(values) for values in zip(*history, strict=True)]
    return every[0], states, every

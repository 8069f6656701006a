"""Eleven recurrences in plain PyTorch. Each `forward` takes the function that runs its loop, and then its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Scan = Callable[..., tuple[Any, Any]]


def loop(step: Any, carry: Any, xs: Any = None, length: int = 0, until: Any = None) -> tuple[Any, Tensor]:
    ys = []
    for x in [None] * length if xs is None else xs.unbind() if isinstance(xs, Tensor) else zip(*xs, strict=True):
        carry, y = step(carry, x)
        ys.append(y)
        if until and until(carry):
            break
    return carry, torch.stack(ys)


class LiGRU(nn.Module):
    """The stabilised light GRU, given its input's projections."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.u = nn.Linear(hidden, 2 * hidden, bias=False)
        self.norm = nn.LayerNorm(2 * hidden, elementwise_affine=False)

    def step(self, h: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        candidate, update = (w + self.norm(self.u(h))).chunk(2, 1)
        update = torch.sigmoid(update)
        h = update * h + (1 - update) * F.relu(candidate)
        return h, h

    def forward(self, scan: Scan, w: Tensor) -> Tensor:
        return scan(self.step, w.new_zeros(w.shape[1], self.u.in_features), w)[1]


class CfC(nn.Module):
    """A closed-form continuous-time cell, given the time since each step's last."""

    def __init__(self, inputs: int, hidden: int, backbone: int) -> None:
        super().__init__()
        self.backbone = nn.Linear(inputs + hidden, backbone)
        self.ff1, self.ff2, self.time_a, self.time_b = (nn.Linear(backbone, hidden) for _ in range(4))

    def step(self, h: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, elapsed = given
        x = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat([x, h], 1)))
        blend = torch.sigmoid(self.time_a(x) * elapsed + self.time_b(x))
        h = torch.tanh(self.ff1(x)) * (1.0 - blend) + blend * torch.tanh(self.ff2(x))
        return h, h

    def forward(self, scan: Scan, x: Tensor, elapsed: Tensor) -> Tensor:
        return scan(self.step, x.new_zeros(x.shape[1], self.ff1.out_features), (x, elapsed))[1]


class Spike(torch.autograd.Function):
    """A step function with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return gradient / (25 * excess.abs() + 1) ** 2


class LIF(nn.Module):
    """Leaky integrate-and-fire neurons that learn their decay, given their input currents."""

    def __init__(self, neurons: int) -> None:
        super().__init__()
        self.beta, self.threshold = nn.Parameter(torch.linspace(0.5, 0.95, neurons)), 1.0

    def step(self, potential: Tensor, current: Tensor) -> tuple[Tensor, Tensor]:
        reset = Spike.apply(potential - self.threshold).detach()
        potential = self.beta.clamp(0, 1) * potential + current - reset * self.threshold
        return potential, Spike.apply(potential - self.threshold)

    def forward(self, scan: Scan, currents: Tensor) -> Tensor:
        return scan(self.step, torch.zeros_like(currents[0]), currents)[1]


class RGLRU(nn.Module):
    """Griffin's real-gated linear recurrent unit, with block-diagonal gates."""

    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.w_a, self.w_x = (nn.Parameter(torch.randn(blocks, width, width) / width**0.5) for _ in range(2))
        self.b_a, self.b_x = (nn.Parameter(torch.zeros(blocks, width)) for _ in range(2))
        self.rate = nn.Parameter(torch.linspace(-5, -2, blocks * width))

    def gate(self, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return torch.sigmoid(torch.einsum("bhi,hij->bhj", x.unflatten(1, (len(w), -1)), w) + b).flatten(1)

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        log_a = -8.0 * self.gate(x, self.w_a, self.b_a) * F.softplus(self.rate)
        h = torch.exp(log_a) * h + torch.sqrt(1 - torch.exp(2 * log_a)) * (self.gate(x, self.w_x, self.b_x) * x)
        return h, h

    def forward(self, scan: Scan, x: Tensor) -> Tensor:
        return scan(self.step, torch.zeros_like(x[0]), x)[1]


class SLSTM(nn.Module):
    """xLSTM's scalar cell with a recurrent matrix for each head, given [steps, batch, 4, heads, width] projections."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.r = nn.Parameter(torch.randn(4, heads, width, width) / (2 * width**0.5))
        self.bias = nn.Parameter(torch.zeros(4, heads, width))

    def step(self, carry: tuple[Tensor, ...], x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        h, c, n, m = carry
        i, f, z, o = (x + torch.einsum("bhi,ghij->bghj", h, self.r) + self.bias).unbind(1)
        log_f = m + F.logsigmoid(f)
        m = torch.maximum(i, log_f)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return (h, c, n, m), h

    def forward(self, scan: Scan, x: Tensor) -> Tensor:
        return scan(self.step, tuple(torch.zeros_like(x[0, :, 0]) for _ in range(4)), x)[1]


class MLSTM(nn.Module):
    """xLSTM's matrix cell. Queries, keys and values are [steps, batch, heads, width], and the gates have width 1."""

    def step(self, carry: tuple[Tensor, ...], given: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Tensor]:
        (c, n, m), (q, k, v, i, f) = carry, given
        log_f = F.logsigmoid(f) + m
        m = torch.maximum(log_f, i)
        i, f, k = torch.exp(i - m), torch.exp(log_f - m), k / k.shape[-1] ** 0.5
        c = f[..., None] * c + i[..., None] * (k[..., :, None] @ v[..., None, :])
        n = f * n + i * k
        scale = torch.maximum((q * n).sum(-1, keepdim=True).abs(), torch.exp(-m)) + 1e-6
        return (c, n, m), (q[..., None, :] @ c).squeeze(-2) / scale

    def forward(self, scan: Scan, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor) -> Tensor:
        carry = q.new_zeros(*q.shape[1:], q.shape[-1]), torch.zeros_like(q[0]), torch.zeros_like(i[0])
        return scan(self.step, carry, (q, k, v, i, f))[1]


class RWKV7(nn.Module):
    """Its time mixing's state. Each input is [steps, batch, heads, width]."""

    def step(self, state: Tensor, given: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        r, w, k, v, key, rate = given
        w, key = torch.exp(-0.606531 * torch.sigmoid(w)), F.normalize(key, dim=-1)
        a, b = -key[..., :, None], (key * torch.sigmoid(rate))[..., None, :]
        state = state * w[..., None, :] + state @ a @ b + v[..., :, None] @ k[..., None, :]
        return state, (state @ r[..., :, None]).squeeze(-1)

    def forward(self, scan: Scan, *given: Tensor) -> Tensor:
        return scan(self.step, given[0].new_zeros(*given[0].shape[1:], given[0].shape[-1]), given)[1]


class ConvLSTM(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.conv, self.hidden = nn.Conv2d(inputs + hidden, 4 * hidden, 3, padding=1), hidden

    def step(self, carry: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = carry
        i, f, o, g = torch.split(self.conv(torch.cat([x, h], dim=1)), self.hidden, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), h

    def forward(self, scan: Scan, x: Tensor) -> Tensor:
        zeros = x.new_zeros(x.shape[1], self.hidden, *x.shape[3:])
        return scan(self.step, (zeros, zeros), x)[1]


class Biquad(nn.Module):
    """An IIR filter that learns its coefficients, in transposed direct form II. The input is [samples, batch]."""

    def __init__(self) -> None:
        super().__init__()
        self.b, self.a = nn.Parameter(torch.tensor([0.07, 0.13, 0.07])), nn.Parameter(torch.tensor([-1.14, 0.41]))

    def step(self, delays: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        y = self.b[0] * x + delays[0]
        return (self.b[1] * x - self.a[0] * y + delays[1], self.b[2] * x - self.a[1] * y), y

    def forward(self, scan: Scan, x: Tensor) -> Tensor:
        return scan(self.step, (torch.zeros_like(x[0]), torch.zeros_like(x[0])), x)[1]


class AttentionDecoder(nn.Module):
    """A GRU with additive attention, given the tokens to feed it and a memory [batch, positions, hidden]."""

    def __init__(self, vocabulary: int, hidden: int) -> None:
        super().__init__()
        self.embedding, self.cell = nn.Embedding(vocabulary, hidden), nn.GRUCell(2 * hidden, hidden)
        self.key, self.query = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)
        self.score, self.out = nn.Linear(hidden, 1, bias=False), nn.Linear(hidden, vocabulary)

    def forward(self, scan: Scan, tokens: Tensor, memory: Tensor) -> Tensor:
        keys = self.key(memory)

        def step(h: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
            scores = self.score(torch.tanh(keys + self.query(h).unsqueeze(1))).squeeze(2)
            context = torch.bmm(F.softmax(scores, dim=1).unsqueeze(1), memory).squeeze(1)
            h = self.cell(torch.cat([self.embedding(token), context], dim=1), h)
            return h, self.out(h)

        return scan(step, torch.zeros_like(memory[:, 0]), tokens)[1]


class GreedyDecoder(nn.Module):
    """An LSTM that is fed its own likeliest token, until every row has given token 0. It gives the logits."""

    def __init__(self, vocabulary: int, hidden: int, most: int) -> None:
        super().__init__()
        self.embedding, self.cell = nn.Embedding(vocabulary, hidden), nn.LSTMCell(hidden, hidden)
        self.out, self.most = nn.Linear(hidden, vocabulary), most

    def step(self, carry: tuple[Tensor, ...], _: None) -> tuple[tuple[Tensor, ...], Tensor]:
        h, c, token, done = carry
        h, c = self.cell(self.embedding(token), (h, c))
        logits = self.out(h)
        token = logits.argmax(-1)
        return (h, c, token, done | (token == 0)), logits

    def forward(self, scan: Scan, h: Tensor) -> Tensor:
        token, done = torch.ones(len(h), dtype=torch.long), torch.zeros(len(h), dtype=torch.bool)
        carry = h, torch.zeros_like(h), token, done
        return scan(self.step, carry, length=self.most, until=lambda carry: carry[3].all())[1]

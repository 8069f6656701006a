"""Each recorded operation and its gradient against PyTorch. The graph is given constants, so nothing is compiled."""

import random
from functools import partial

import pytest
import torch
from scan_checks import assert_all_close
from torch import nn
from torch.nn import functional as F

import tilestep.graph as g
import tilestep.torch as tt
from tilestep.bench.scans_torch import loop
from tilestep.runtime.memo import PlanCache
from tilestep.torch.scan import function, native, playback

pytestmark = pytest.mark.filterwarnings("error:scan runs")


class Folded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *tensors):
        results, ctx.pull = g.vjp(function, *[g.asarray(tensor.detach().numpy()) for tensor in tensors])
        return tuple(torch.tensor(y.constant.copy()) for y in results)

    @staticmethod
    def backward(ctx, *seeds):
        found = ctx.pull([g.asarray(seed.numpy()) for seed in seeds])
        return None, *[None if each is None else torch.tensor(each.constant.copy()) for each in found]


def folded(given, *details, sizes):
    def function(*arrays):
        return playback.in_graph(dict(zip(given, arrays, strict=True)), *details, sizes)

    return Folded.apply(function, *given.values())


def prepared(player, given, *details, sizes):
    return lambda tensors: player(dict(zip(given, tensors, strict=True)), *details, sizes=sizes)


def check(monkeypatch, step, carry, xs, weights):
    def results(scan):
        last, ys = scan(step, carry, xs)
        total = (last * last.detach().cos()).sum() + (ys * ys.detach().cos()).sum()
        return [last, ys, *torch.autograd.grad(total, [carry, xs, *weights], materialize_grads=True)]

    expected = results(loop)
    for player in (folded, playback.in_torch):
        monkeypatch.setattr(native._scans, "prepare", partial(prepared, player))
        monkeypatch.setattr(function, "_known", PlanCache())
        assert_all_close(results(tt.scan), expected, 1e-9)


def written(x):
    y = torch.zeros_like(x)
    row = y[1]
    y[:, 2:4] = x[:, :2] * 2
    y[0].add_(x[2]).mul_(3)
    y.T[5] = 1.5
    y.view(-1)[7:9].neg_()
    y[x > 1] = 0.25
    z = x * 2
    z.data.mul_(3)
    return y + row + z


def chunks_in_place(x):
    first, second = (x * 2).unsafe_chunk(2, 1)
    return torch.cat([first.sigmoid_(), second.relu_() * first], 1)


def without_gradients(x):
    with torch.no_grad():
        scale = x.abs() + 1
    return x / scale + x.data * x + x.detach().exp()


class Pair(torch.autograd.Function):
    """Saves a result, a number and a tensor on its context, and gives a gradient that is broadcast."""

    @staticmethod
    def forward(ctx, x, slope, bias):
        first = (x + bias).sin()
        ctx.save_for_backward(first, bias)
        ctx.slope, ctx.mask = slope, x > 0
        return first, x.floor()

    @staticmethod
    def backward(ctx, first, second):
        result, bias = ctx.saved_tensors
        gradient = first.clone()
        gradient[ctx.mask] = 0
        return (gradient * result + ctx.slope * second).tanh(), None, first * bias


class Through(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.5, 0.5)


INDEX = torch.tensor([[2, 0, 2], [1, 1, 0], [0, 2, 1]])
UNARY = "abs atan cos cosh erf exp exp2 expm1 neg relu sigmoid sign sin sinh tan tanh floor ceil round trunc square"
LAYERS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus softsign glu"

OPERATIONS = {
    "unary": lambda x, w: [getattr(torch, name)(x) for name in UNARY.split()],
    "positive": lambda x, w: [
        getattr(x.exp(), name)() for name in ["log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal"]
    ],
    "activations": lambda x, w: [getattr(F, name)(x) for name in LAYERS.split()],
    "options": lambda x, w: [
        F.gelu(x, approximate="tanh"),
        F.softplus(x, 2, 1),
        F.threshold(x, 0.1, 3),
        F.prelu(x, w[0]),
    ],
    "corners": lambda x, w: [
        f(x - x.detach()) for f in (F.relu, F.softplus, F.elu, abs, torch.norm, lambda z: z.clamp(0, 1), F.relu6)
    ],
    "binary": lambda x, w: [
        x + w[0],
        2 - x,
        x / w[1],
        x.atan2(w[0]),
        x.maximum(w[2]),
        x.min(w[2]),
        x.logaddexp(w[0]),
        x % 0.7,
        x.fmod(w[0]),
    ],
    "scaled": lambda x, w: [
        x.add(w[0], alpha=2),
        x.addcmul(x, w[0], value=3),
        x.addcdiv(x, w[0]),
        x.lerp(w[0], 0.3),
        x.lerp(w[0], x),
    ],
    "powers": lambda x, w: [x**2, x**3, x**-1, x**0, x.abs() ** 1.5, x.abs() ** -0.5, 2**x, x.abs() ** w[0]],
    "clamps": lambda x, w: [x.clamp(-0.5, 0.5), x.clamp(min=w[0]), x.clamp_max(0.2), x.clamp_min(0)],
    "integers": lambda x, w: [
        (n := (x * 5).long()) // 2,
        n % 3,
        n / 2,
        n.div(2, rounding_mode="trunc"),
        n & 3,
        n * 0.5,
        n > 0.5,
        n**2,
        x.detach() // 0.3,
    ],
    "logic": lambda x, w: [
        (x > 0) & ~(x >= 1),
        (x < 0) ^ (x != w[0]),
        x.logical_or(x > 0),
        (x > 0).any(1),
        (x > -9).all(),
        (x > 0).sum(1),
        x.isnan(),
        x.isfinite(),
    ],
    "choices": lambda x, w: [
        torch.where(x > 0, x, w[0]),
        torch.where(x > 0, 1.0, -1),
        x.masked_fill(x < 0, -2),
        w.tril(1),
        w.triu(),
    ],
    "sums": lambda x, w: [
        x.sum(),
        x.sum(0),
        x.mean(-1, keepdim=True),
        x.prod(1),
        x.cumsum(1),
        x.var(1),
        x.std(0, correction=0),
        x.logsumexp(1),
    ],
    "extremes": lambda x, w: [
        x.max(),
        x.amin(1),
        *x.max(1),
        *x.min(0, keepdim=True),
        x.argmax(),
        x.argmin(1),
        (x - x.detach()).max(1).values,
    ],
    "norms": lambda x, w: [
        x.norm(dim=1),
        x.norm(1),
        F.normalize(x),
        x.softmax(0),
        x.log_softmax(1),
        F.cosine_similarity(x, w[:3]),
        torch._weight_norm(x, w[:3, :1]),
    ],
    "normalisations": lambda x, w: [
        F.layer_norm(x, [6], w[0], w[1]),
        F.rms_norm(x, [6], w[0]),
        F.group_norm(x, 2, w[0], w[1]),
        F.batch_norm(x, None, None, w[0], w[1], True),
        F.batch_norm(x, w[2].detach(), w[3].detach().exp(), w[0]),
    ],
    "products": lambda x, w: [
        x @ w,
        F.linear(x, w, w[0]),
        x @ w[0],
        x[0] @ x[1],
        torch.outer(x[0], x[1]),
        torch.addmm(x, x, w, beta=0.5, alpha=2),
    ],
    "einsums": lambda x, w: [
        torch.einsum("bhi,hij->bhj", x.view(3, 2, 3), w.view(2, 3, 6)),
        x.view(3, 2, 3, 1) @ x.view(3, 2, 1, 3),
        x.view(3, 2, 3) @ w[:3],
    ],
    "attention": lambda x, w: [
        F.scaled_dot_product_attention(x[None], w[None], w[None] * 2),
        F.scaled_dot_product_attention(x[None, None], w[None, None], w[None, None]),
    ],
    "convolutions": lambda x, w: [
        F.conv1d(x[None], w.view(4, 3, 3), w[0, :4], padding=1),
        F.conv1d(x[None], w[:3, None, :2], groups=3, dilation=2),
        F.conv2d(x[None, None], w.view(6, 1, 2, 3), stride=2),
        F.conv_transpose1d(x[None], w.view(3, 4, 3), stride=2),
    ],
    "views": lambda x, w: [
        x.T,
        x[None].permute(2, 0, 1),
        x[1],
        x[:, -4::2],
        x.T.reshape(2, 9),
        x[:1].expand(4, -1),
        x[:1].squeeze(),
        x.flip(1),
        x.narrow(1, 1, 2),
        x.unfold(1, 3, 2),
    ],
    "joins": lambda x, w: [
        torch.cat([x, w]),
        torch.stack([x, x * 2], -1),
        *x.split([1, 5], 1),
        *x.unbind(),
        x.repeat(2, 1, 2),
        x.roll(2, 1),
        x.repeat_interleave(2, 1),
    ],
    "pads": lambda x, w: [
        F.pad(x, (1, -2, 0, 1), value=2),
        *[F.pad(x[None], (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    ],
    "indexing": lambda x, w: [
        x[INDEX],
        x[:, INDEX],
        x[INDEX[0], INDEX[1]],
        x.gather(1, INDEX),
        w.index_select(1, x.argmax(1)),
        F.embedding(x.argmax(1), w),
        F.embedding(INDEX, w, padding_idx=1),
        x[:, [0, 3]],
    ],
    "scatters": lambda x, w: [
        x.scatter(1, x.argmax(1, True), 2.0),
        x.scatter_add(1, INDEX, w[:3, :3]),
        x.index_put([INDEX[0]], w[:3], True),
    ],
    "factories": lambda x, w: [
        torch.arange(3),
        torch.arange(1, 2, 0.25),
        torch.eye(2),
        x.new_ones(2),
        torch.full((2,), 1.5),
        torch.tensor([1.0, 2.0]),
        torch.ones_like(x) * torch.tensor(3),
    ],
    "in place": lambda x, w: [written(x), chunks_in_place(x), x.clone().unsqueeze_(0).mul_(2)],
    "detached": lambda x, w: [without_gradients(x)],
    "functions": lambda x, w: [*Pair.apply(x, 0.3, w[0]), Through.apply(x) * Through.apply(Through.apply(w))[0]],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(monkeypatch, name):
    torch.manual_seed(0)
    carry, xs, w = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 6), (2, 3, 6), (6, 6)]
    )

    def step(h, x):
        return h + x, torch.cat([y.double().flatten() for y in OPERATIONS[name](h * x, w)])

    check(monkeypatch, step, carry, xs, [w])


def test_inference_mode_hands_over_operations_whole(monkeypatch):
    def step(h, x):
        return h.max(x) / x.var(False), F.linear(x, h).flatten()

    monkeypatch.setattr(native._scans, "prepare", partial(prepared, folded))
    with torch.inference_mode():
        carry, xs = torch.randn(3, 6), torch.randn(4, 3, 6)
        assert_all_close(tt.scan(step, carry, xs), loop(step, carry, xs))


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell, tt.GRUCell, tt.LSTMCell])
def test_cell_modules(monkeypatch, kind):
    cell = kind(4, 5).double()

    def step(h, x):
        new = cell(x, h.unbind()) if isinstance(cell, nn.LSTMCell) else [cell(x, h[0]), h[1]]
        return torch.stack(new), new[0]

    carry, xs = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3, 5), (3, 3, 4)])
    check(monkeypatch, step, carry, xs, list(cell.parameters()))


def random_step(seed, weights):
    """Each line picks an operation and two earlier values, so that work falls before, in and after the loop."""
    w, bias = weights
    choices = [
        lambda a, b: a * b,
        lambda a, b: torch.tanh(a - b + bias),
        lambda a, b: F.linear(a, w[:, :6], bias) / 3,
        lambda a, b: torch.sigmoid(F.linear(torch.cat([a, b], 1), w)),
        lambda a, b: F.layer_norm(a, [6], bias) + b.mean(0),
        lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
        lambda a, b: torch.einsum("bij,bj->bi", a[:, :, None] * b[:, None] + w[:, 6:], a.softmax(1)),
        lambda a, b: torch.where(a > b, a, b.detach()),
        lambda a, b: a.view(3, 2, 3).transpose(1, 2).flatten(1),
        lambda a, b: w[a.argmax(1), 3:9] * b,
    ]
    rng = random.Random(seed)
    lines = [(rng.choice(choices), rng.randrange(3 + count), rng.randrange(3 + count)) for count in range(7)]
    results = [rng.randrange(10) for _ in range(2)]

    def step(h, x):
        values = [*h, x]
        for operation, first, second in lines:
            values.append(operation(values[first], values[second]))
        return torch.stack([values[-1].tanh(), values[results[0]].tanh()]), values[results[1]] + values[-2]

    return step


def random_case(seed):
    torch.manual_seed(seed)
    shapes = [(2, 3, 6), (4, 3, 6), (6, 12), (6,)]
    carry, xs, *weights = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    return random_step(seed, weights), carry, xs, weights


@pytest.mark.parametrize("seed", range(16))
def test_random_steps(monkeypatch, seed):
    check(monkeypatch, *random_case(seed))


@pytest.mark.parametrize("seed", range(100, 102))
def test_random_steps_compiled(seed):
    step, carry, xs, weights = random_case(seed)

    def results(scan):
        last, ys = scan(step, carry, xs)
        return [
            last,
            ys,
            *torch.autograd.grad(last.sum() + ys.sin().sum(), [carry, xs, *weights], materialize_grads=True),
        ]

    assert_all_close(results(tt.scan), results(loop), 1e-9)

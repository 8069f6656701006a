"""Scans and cells meet: a step of a cell's form runs on the cells' schedules, and a cell can be a scan's step."""

import pytest
import torch
from scan_checks import assert_all_close, assert_like_loop
from torch import nn

import tilestep as ts
import tilestep.torch as tt
from tilestep.bench.scans_torch import loop
from tilestep.ops.recurrent import layers as gated

pytestmark = pytest.mark.filterwarnings("error:scan runs")


@pytest.fixture
def layers(monkeypatch):
    """The cells that programs are built with."""
    torch.manual_seed(0)
    cells, add = [], gated.add_forward
    monkeypatch.setattr(gated, "add_forward", lambda *args: cells.append(args[1].call.cell) or add(*args))
    return cells


class Peephole(nn.Module):
    """An LSTM with a product for each gate, its cell state first, and an embedding and a head around it."""

    def __init__(self):
        super().__init__()
        self.embedding, self.peep = nn.Embedding(7, 4), nn.Parameter(torch.randn(6))
        self.gates = nn.ModuleList(nn.Linear(4 + 6, 6) for _ in range(3))

    def step(self, carry, given):
        (c, h), (token, rate) = carry, given
        both = torch.cat([self.embedding(token), h], 1)
        f, g, o = (gate(both) for gate in self.gates)
        c = torch.lerp(c, g.tanh(), torch.sigmoid(f + self.peep * c.detach()) * rate)
        return (c, 0.5 * o.sigmoid() * c), c * 2

    def forward(self, scan, tokens, rates, c, h):
        (c, h), ys = scan(self.step, (c, h), (tokens, rates))
        return ys + c * h


def test_a_step_of_a_cell_s_form_becomes_a_cell(layers):
    assert_like_loop(Peephole(), torch.randint(7, (5, 3)), torch.rand(5, 3, 1), *torch.randn(2, 3, 6))
    assert [(cell.gates, len(cell.states)) for cell in layers] == [(3, 2)]


def test_pytorch_s_cell_with_lengths_in_reverse(layers):
    cell, x, lengths = nn.GRUCell(4, 6), torch.randn(5, 3, 4), torch.tensor([5, 2, 3])
    layer = nn.GRU(4, 6, bidirectional=True)
    layer.load_state_dict({f"{name}_l0_reverse": weight for name, weight in cell.state_dict().items()}, strict=False)
    packed, last = layer(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    expected = last[1], nn.utils.rnn.pad_packed_sequence(packed)[0][..., 6:]
    found = tt.scan(lambda h, x: (cell(x, h),) * 2, torch.zeros(3, 6), x, lengths=lengths, reverse=True)
    assert_all_close(found, expected)
    theirs = torch.autograd.grad(expected[1].sum(), [*layer.parameters()][4:])
    assert_all_close(torch.autograd.grad(found[1].sum(), cell.parameters()), theirs)
    assert len(layers) == 1


def test_a_cell_is_a_step_of_a_scan_that_feeds_it_back():
    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = tt.Recurrent(ts.cells.layer_norm_lstm, 4, 6), nn.Linear(6, 4)

        def step(self, carry, noise):
            x, state = carry
            y, state = self.layer((x + noise)[None], state)
            return (self.head(y[0]), state), y[0]

        def forward(self, scan, noise):
            state = noise.new_zeros(1, 3, 6)
            return scan(self.step, (noise[0], (state, state)), noise)[1]

    torch.manual_seed(0)
    with torch.no_grad():
        model, noise = Generator(), torch.randn(4, 3, 4)
        assert_all_close([model(tt.scan, noise)], [model(loop, noise)], 1e-4)

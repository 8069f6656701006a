"""Lengths that change from call to call are served by replayed plans, on raw addresses."""

import pytest
import torch

import tilestep.torch


@pytest.mark.parametrize("hidden", [5, 16])
def test_as_torch_nn(hidden):
    torch.manual_seed(0)
    theirs, ours = (library.GRU(3, hidden, 2, batch_first=True) for library in (torch.nn, tilestep.torch))
    ours.load_state_dict(theirs.state_dict())
    for steps in (40, 50, 45, 32, 63, 33, 57):
        x = torch.randn(2, steps, 3, requires_grad=True)
        with torch.no_grad():
            torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(*(torch.autograd.grad(module(x)[0].square().sum(), x) for module in (ours, theirs)))


def test_packed_batches():
    torch.manual_seed(0)
    theirs, ours = (library.LSTM(3, 5, bidirectional=True) for library in (torch.nn, tilestep.torch))
    ours.load_state_dict(theirs.state_dict())
    for _ in range(12):
        lengths = torch.randint(10, 30, (6,))
        x = torch.nn.utils.rnn.pack_padded_sequence(torch.randn(30, 6, 3), lengths, enforce_sorted=False)
        found = [torch.autograd.grad(m(x)[0].data.square().sum(), list(m.parameters())) for m in (ours, theirs)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)

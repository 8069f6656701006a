"""Lengths that change from call to call are served by replayed plans."""

import re

import pytest
import torch

import tilestep.torch
from tilestep.torch import calls, forwards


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


@pytest.mark.parametrize("trains", [False, True])
def test_a_new_length_takes_the_shortcut_and_is_still_checked(trains, monkeypatch):
    theirs, ours = (library.GRU(3, 5, 2, batch_first=True) for library in (torch.nn, tilestep.torch))
    ours.load_state_dict(theirs.state_dict())
    h = torch.randn(2, 2, 5)

    def check(steps):
        x = torch.randn(2, steps, 3, requires_grad=trains)
        found = [module(x, h)[0] for module in (ours, theirs)]
        torch.testing.assert_close(*found)
        if trains:
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in found))

    with torch.set_grad_enabled(trains):
        check(40), check(50)
        with monkeypatch.context() as patch:
            patch.setattr(forwards, "_checked_run", None)
            patch.setattr(calls, "run_backward", None)
            check(47)
        for shape, state in [((2, 0, 3), h), ((2, 45, 4), h), ((2, 45, 3), h[:, :1]), ((2, 45, 3), h[:1])]:
            with pytest.raises(RuntimeError) as expected:
                theirs(torch.randn(shape), state)
            with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
                ours(torch.randn(shape, requires_grad=trains), state)
        x = torch.randn(3, 45, 3, requires_grad=trains)[1:]
        x.untyped_storage().resize_(x.untyped_storage().nbytes() - 4)
        with pytest.raises(RuntimeError, match="storage"):
            ours(x, h)

"""Lengths that change from call to call are served by fitted plans, on raw addresses."""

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

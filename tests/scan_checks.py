"""Small steps, and checks of a module that takes a scan function against the same with a plain loop in float64."""

import copy

import torch
from torch import nn

import tilestep.torch as tt
from tilestep.bench.scans_torch import loop

SCALE = 0.5


class Elman(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4 + 6, 6), nn.Identity()

    def step(self, h, x):
        h = self.norm(torch.tanh(self.linear(torch.cat([x, h], 1))))
        return h, h

    def forward(self, scan, x):
        return scan(self.step, x.new_zeros(x.shape[1], 6), x)[1]


def decay(h, x):
    h = SCALE * h + x
    return h, h


def assert_same(step, carry, xs, **options):
    torch.testing.assert_close(tt.scan(step, carry, xs, **options), loop(step, carry, xs, **options))


def outputs_and_gradients(module, scan, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = module(scan, *inputs)
    seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, seed, materialize_grads=True)]


def assert_all_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        scale = max(1, theirs.detach().abs().max()) if theirs.numel() and theirs.is_floating_point() else 0
        torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=0, atol=tolerance * float(scale))


def assert_like_loop(module, *inputs):
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = outputs_and_gradients(copy.deepcopy(module).double(), loop, wide)
    assert_all_close(outputs_and_gradients(module, tt.scan, inputs), expected)

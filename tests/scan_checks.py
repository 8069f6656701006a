"""Compares a module that takes a scan function, run with ours, against the same with a plain loop in float64."""

import copy

import torch

import tilestep.torch as tt
from tilestep.bench.scans_torch import loop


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

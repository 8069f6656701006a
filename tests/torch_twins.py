"""A module of torch.nn beside ours, and a comparison of everything that they compute."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import tilestep.torch as tt

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # PyTorch 2.16 has none


def twins(kind, *args, **kwargs):
    theirs, ours = (getattr(source, kind)(*args, **kwargs) for source in (nn, tt))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def flat(result):
    if isinstance(result, PackedSequence):
        return [result.data]
    if isinstance(result, dict):
        return flat(list(result.values()))
    return [leaf for part in result for leaf in flat(part)] if isinstance(result, tuple | list) else [result]


def outputs_and_gradients(module, *args, seed=0, **kwargs):
    torch.manual_seed(seed)
    outputs = flat(module(*args, **kwargs))
    leaves = [t for t in [*flat(args), *module.parameters()] if isinstance(t, torch.Tensor) and t.requires_grad]
    loss = sum((output * (i + 1)).sin().sum() for i, output in enumerate(outputs))
    return outputs, torch.autograd.grad(loss, leaves)


def assert_same(theirs, ours, *args, **tolerances):
    torch.testing.assert_close(outputs_and_gradients(ours, *args), outputs_and_gradients(theirs, *args), **tolerances)


class Doubled(nn.GRU):
    """A user's subclass. A stored pickle names it."""

    def forward(self, x):
        return super().forward(x)[0] * 2, None

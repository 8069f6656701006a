"""A user's kernel as an operator. The tutorial's own check covers `opcheck` and the usual case."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend

import tilestep as ts
import tilestep.torch as tt


@ts.kernel
def scaled_product(a, b, out, factor, *, exponential):
    mine = ts.span(ts.worker() * 8, 8)
    product = a[mine] * b[mine].astype(a.dtype) * factor
    out[mine] = ts.exp(product) if exponential else product


@tt.custom_op("tests::growth_backward")
def growth_backward(seed: Tensor, output: Tensor, counts: Tensor, rate: float) -> Tensor:
    gradient = torch.empty_like(output)
    tt.launch(scaled_product, ts.cdiv(seed.shape[0], 8), seed * output, counts, gradient, rate, exponential=False)
    return gradient


def growth(counts: Tensor, x: Tensor, rate: float = 0.5) -> Tensor:
    out = torch.empty_like(x)
    tt.launch(scaled_product, ts.cdiv(x.shape[0], 8), x, counts, out, rate, exponential=True)
    return out


def test_integers_numbers_and_the_output_reach_backward_for_any_length():
    torch._dynamo.reset()
    operator, counter = (
        tt.custom_op("tests::growth", backward=growth_backward)(growth),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(lambda *arguments: operator(*arguments), backend=counter, fullgraph=True, dynamic=True)
    for size in (5, 19, 40):
        counts, x = torch.randint(3, (size,)), torch.randn(size, requires_grad=True)
        results = operator(counts, x), compiled(counts, x), torch.exp(x * counts * 0.5)
        *found, expected = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in results]
        torch.testing.assert_close(found, [expected] * 2)
    assert counter.frame_count == 1


def test_a_backward_pass_that_does_not_fit_is_named():
    @tt.custom_op("tests::stranger")
    def stranger(seed: Tensor, weight: Tensor) -> Tensor:
        return seed * weight

    counts, x = torch.ones(3), torch.ones(3, requires_grad=True)
    with ts.interpreted(), pytest.raises(TypeError, match="takes 'weight'; expected some of output, counts, x, rate"):
        tt.custom_op("tests::unknown", backward=stranger)(growth)(counts, x)
    with ts.interpreted(), pytest.raises(ValueError, match="gave 1 gradients; expected 2"):
        tt.custom_op("tests::too_few", backward=growth_backward)(growth)(counts, x).sum().backward()

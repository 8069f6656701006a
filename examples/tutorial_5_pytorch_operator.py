"""Tutorial 5: a kernel as a PyTorch operator.

Motive. A gated activation, silu(gate) * value, takes PyTorch two passes over memory, and it keeps a third array for the
backward pass. One kernel each way needs neither. As an operator, it also works under `torch.compile` and
`torch.export`.
"""

import timeit

import torch
from torch import Tensor

import tilestep as ts
import tilestep.torch as tt

BLOCK = 4096

# The kernels.


@ts.kernel
def forward_kernel(gate, value, out):
    mine = ts.span(ts.worker() * BLOCK, BLOCK)
    out[mine] = ts.silu(gate[mine]) * value[mine]


@ts.kernel
def backward_kernel(seed, gate, value, d_gate, d_value):
    mine = ts.span(ts.worker() * BLOCK, BLOCK)
    g, sigmoid = gate[mine], ts.sigmoid(gate[mine])
    d_gate[mine] = seed[mine] * value[mine] * sigmoid * (1 + g * (1 - sigmoid))
    d_value[mine] = seed[mine] * g * sigmoid


# The operators. Each allocates its results and launches a kernel. While PyTorch compiles, `launch` does nothing, so
# the same lines also give the shapes. The backward one takes the result's gradient, and then arguments by name.


def launch_flat(kernel, *tensors):
    tt.launch(kernel, ts.cdiv(tensors[0].numel(), BLOCK), *(tensor.reshape(-1) for tensor in tensors))


@tt.custom_op("tutorial::swiglu_backward")
def swiglu_backward(seed: Tensor, gate: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_value = gate.new_empty(gate.shape), value.new_empty(value.shape)
    launch_flat(backward_kernel, seed, gate, value, d_gate, d_value)
    return d_gate, d_value


@tt.custom_op("tutorial::swiglu", backward=swiglu_backward)
def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    if gate.shape != value.shape:
        raise ValueError(f"value has shape {tuple(value.shape)}; expected {tuple(gate.shape)}, as gate has")
    out = gate.new_empty(gate.shape)
    launch_flat(forward_kernel, gate, value, out)
    return out


def plain(gate, value):
    return torch.nn.functional.silu(gate) * value


def train(function, *inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, out.detach())


def check():
    inputs = [torch.randn(37, 300, requires_grad=True) for _ in range(2)]
    torch.testing.assert_close(train(swiglu, *inputs), train(plain, *inputs))
    torch.library.opcheck(swiglu, inputs)


def benchmark():
    for shape in ((64, 1024), (1024, 1024), (2048, 4096)):
        inputs = [torch.randn(shape, requires_grad=True) for _ in range(2)]
        for name, function in {"tilestep": swiglu, "PyTorch": plain}.items():
            seconds = min(timeit.repeat(lambda: train(function, *inputs), number=1, repeat=20))  # noqa: B023
            print(f"{shape!s:13} {name:8} {seconds * 1e6:9.0f} us")


if __name__ == "__main__":
    check()
    benchmark()

"""A new cell from scratch: a gated unit whose memory fades with the time between irregular observations.

    python examples/write_a_cell.py

The one function below becomes a module to train, an operator on NumPy arrays and a frozen stack.
"""

import torch
from torch.nn import functional

import tilestep as ts
import tilestep.torch


@ts.cell(gates=2, params={"log_rate": "H"}, step_inputs={"elapsed": 1})
def fading(x, u, h, *, log_rate, elapsed):
    """x and u hold each gate's product with the input and with h. Each unit learns how fast it forgets."""
    faded = h * ts.exp(-ts.exp(log_rate) * elapsed)
    update = ts.sigmoid(x[0] + u[0])
    return faded + update * (ts.tanh(x[1] + u[1]) - faded)


def as_a_loop(layer, x, elapsed):
    """The same in plain PyTorch, to check against."""
    h, outputs = x.new_zeros(x.shape[1], layer.hidden_size), []
    for from_x, gap in zip(functional.linear(x, layer.weight_ih_l0, layer.bias_ih_l0), elapsed, strict=True):
        update, candidate = (from_x + functional.linear(h, layer.weight_hh_l0, layer.bias_hh_l0)).chunk(2, 1)
        h = torch.lerp(h * torch.exp(-layer.log_rate_l0.exp() * gap), candidate.tanh(), update.sigmoid())
        outputs.append(h)
    return torch.stack(outputs)


def draw(steps=40, batch=16):
    """Deposits into a leaky tank at random times, the gaps between them, and the tank's level."""
    deposits, elapsed, levels = torch.randn(steps, batch, 1), torch.rand(steps, batch, 1) * 2, [0.0]
    for deposit, gap in zip(deposits, elapsed, strict=True):
        levels.append(levels[-1] * torch.exp(-0.7 * gap) + deposit)
    return deposits, elapsed, torch.stack(levels[1:])


def main():
    torch.manual_seed(0)
    layer, head = tilestep.torch.Recurrent(fading, 1, 16, init={"log_rate": -1.0}), torch.nn.Linear(16, 1)
    print(layer)

    x, elapsed, _ = draw()
    fused, looped = layer(x, elapsed=elapsed)[0], as_a_loop(layer, x, elapsed)
    gradients = [torch.autograd.grad(y.square().mean(), list(layer.parameters())) for y in (fused, looped)]
    torch.testing.assert_close((fused, gradients[0]), (looped, gradients[1]))
    print("outputs and gradients match the loop")

    optimiser, losses = torch.optim.Adam([*layer.parameters(), *head.parameters()], 2e-2), []
    for _ in range(200):
        x, elapsed, level = draw()
        optimiser.zero_grad()
        loss = functional.mse_loss(head(layer(x, elapsed=elapsed)[0]), level)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")

    expected, weights = layer(x, elapsed=elapsed)[0], {k: v.numpy() for k, v in layer.state_dict().items()}
    w_ih, w_hh, b_ih, b_hh, log_rate = weights.values()
    from_operator, _ = fading(x.numpy(), w_ih, w_hh, b_ih, b_hh, log_rate=log_rate, elapsed=elapsed.numpy())
    from_stack, _ = ts.Stack(fading, weights)(x.numpy(), elapsed=elapsed.numpy())
    torch.testing.assert_close([torch.from_numpy(y) for y in (from_operator, from_stack)], [expected] * 2)
    print("the operator and the frozen stack give the same, from NumPy")
    return losses


if __name__ == "__main__":
    main()

"""Trains one model twice from the same weights, with torch.nn and then accelerated, and compares losses and times.

    python examples/train_with_pytorch.py [--steps N]

The task is to add the two marked numbers of a sequence, which takes memory over its whole length.
"""

import argparse
import copy
import sys
import time

import torch
from torch import nn

import tilestep.torch

LENGTH, BATCH, HIDDEN = 50, 32, 64
TOLERANCE = 0.02  # rounding differs between the two, and training magnifies that


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.GRU(2, HIDDEN), nn.Linear(HIDDEN, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, h = self.rnn(x)
        return self.head(h[0])[:, 0]


def draw() -> tuple[torch.Tensor, torch.Tensor]:
    numbers = torch.rand(LENGTH, BATCH)
    marks = torch.zeros(LENGTH, BATCH).scatter(0, torch.rand(LENGTH, BATCH).argsort(0)[:2], 1)
    return torch.stack([numbers, marks], 2), (numbers * marks).sum(0)


def train(model: nn.Module, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, float, float]:
    """The loss at each step, the seconds of the first step, and those of all."""
    optimiser, losses, times = torch.optim.Adam(model.parameters(), 5e-3), [], [time.perf_counter()]
    for x, target in batches:
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        times.append(time.perf_counter())
    return torch.tensor(losses), times[1] - times[0], times[-1] - times[0]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    if (steps := parser.parse_args(arguments).steps) < 1:
        parser.error(f"--steps is {steps}; expected at least 1")
    torch.manual_seed(0)
    model, batches = Adder(), [draw() for _ in range(steps)]
    models = {"torch.nn": model, "tilestep": tilestep.torch.accelerate(copy.deepcopy(model))}
    runs = {name: train(each, batches) for name, each in models.items()}

    theirs, ours = (losses for losses, _, _ in runs.values())
    print(" step  torch.nn  tilestep")
    for step in range(steps)[:: -max(1, steps // 10)][::-1]:
        print(f"{step + 1:5}  {theirs[step]:8.5f}  {ours[step]:8.5f}")
    difference = (ours / theirs - 1).abs().max()
    print(f"largest relative difference in loss: {difference:.1e}")
    for name, (_, first, total) in runs.items():
        print(f"{name}: {total:.2f} s, of which the first step, with any compiling, took {first:.2f} s")
    return int(not difference < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

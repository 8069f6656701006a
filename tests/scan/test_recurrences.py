"""The benchmark's recurrences through `scan`, against PyTorch's loop and autograd in float64."""

import pytest
import torch
from scan_checks import assert_like_loop

from tilestep.bench import scans_torch as models
from tilestep.bench import suites
from tilestep.bench.rows import Settings

pytestmark = pytest.mark.filterwarnings("error:scan runs")
randn = torch.randn

CASES = {
    "li-gru": lambda: (models.LiGRU(12), randn(7, 3, 24)),
    "cfc": lambda: (models.CfC(5, 12, 20), randn(7, 3, 5), torch.rand(7, 3, 1)),
    "lif": lambda: (models.LIF(20), randn(9, 3, 20)),
    "rg-lru": lambda: (models.RGLRU(2, 8), randn(7, 3, 16)),
    "slstm": lambda: (models.SLSTM(2, 8), randn(7, 3, 4, 2, 8)),
    "mlstm": lambda: (models.MLSTM(), *randn(3, 32, 3, 2, 16), *randn(2, 32, 3, 2, 1)),
    "rwkv-7": lambda: (models.RWKV7(), *randn(6, 32, 3, 2, 16)),
    "conv-lstm": lambda: (models.ConvLSTM(3, 4), randn(5, 2, 3, 9, 10)),
    "iir": lambda: (models.Biquad(), randn(50, 3)),
    "attention": lambda: (models.AttentionDecoder(11, 12), torch.randint(11, (7, 3)), randn(3, 5, 12)),
    "greedy": lambda: (models.GreedyDecoder(3, 12, 9), randn(2, 12)),
}


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_match_the_loop(name):
    torch.manual_seed(0)
    assert_like_loop(*CASES[name]())


def test_the_benchmark_races_the_loop():
    row, _ = suites.select(["scan"], ["iir"], Settings(1, budget=0.01, peers=["pytorch"]))
    result = row.measure()
    assert result.ours.failure is None
    assert result.baseline.way == "loop"

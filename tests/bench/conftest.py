import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilestep as ts
from tilestep.bench import limits, onnx_calls, race
from tilestep.bench.problem import Problem, as_state, layer_by_layer, layerwise_answer, numpy_operator, state_parts
from tilestep.bench.workloads import Recurrent


class NumpyStack:
    def __init__(self, weights):
        self.weights = {name: weight.astype(np.float32) for name, weight in weights.items()}

    @classmethod
    def from_weights(cls, weights, precision=None):
        return cls(weights)

    def __call__(self, x, state=None, lengths=None):
        directions = 1 + ("weight_hh_l0_reverse" in self.weights)
        shape = Recurrent("", "", "", *x.shape, 0, len(self.weights) // 4 // directions, directions)
        state = () if state is None else tuple(part.astype(np.float32) for part in state_parts(state))
        problem = Problem(shape, self.weights, x.astype(np.float32), state, lengths)
        y, *final = layerwise_answer(layer_by_layer(problem, numpy_operator)())
        return y, as_state(final)


@pytest.fixture
def hurried(monkeypatch):
    """No pauses and no measured peak: these tests are about what is run and reported, not how fast."""
    monkeypatch.setattr(race, "settle", lambda: None)
    monkeypatch.setattr(limits, "flop_rate", lambda threads: 1e11)


@pytest.fixture
def stand_in(monkeypatch):
    """Peers in the place of tilestep's public names, which tests the harness apart from the operators."""
    import torch

    threads = [2]
    names = {"LSTM": NumpyStack, "GRU": NumpyStack, "lstm": numpy_operator, "gru": numpy_operator}
    names |= {"repeat_interleave": np.repeat, "set_num_threads": threads.append, "get_num_threads": lambda: threads[-1]}
    for name, value in names.items():
        monkeypatch.setattr(ts, name, value, raising=False)
    layers = {name: getattr(torch.nn, name) for name in ("LSTM", "GRU", "LSTMCell", "GRUCell")}
    adapter = SimpleNamespace(**layers, repeat_interleave=torch.repeat_interleave)
    monkeypatch.setitem(sys.modules, "tilestep.torch", adapter)
    monkeypatch.setitem(sys.modules, "tilestep.onnx", onnx_calls.import_runtime("onnxruntime"))

"""Frozen stacks from saved weights. `load(path)` gives an LSTM, GRU or RNN, whichever the file holds."""

from tilestep.weights.stacks import GRU, LSTM, RNN, Stack

load = Stack.load

__all__ = ["GRU", "LSTM", "RNN", "Stack", "load"]

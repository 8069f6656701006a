"""Drop-in replacements for PyTorch's recurrent modules, and a module for any cell."""

from tilestep.torch.modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

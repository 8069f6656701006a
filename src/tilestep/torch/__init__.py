"""Drop-in replacements for PyTorch's recurrent modules and `repeat_interleave`, and a module for any cell."""

from tilestep.torch.gpu import force_gpu_kernels
from tilestep.torch.modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from tilestep.torch.recurrent import Recurrent
from tilestep.torch.repeat import repeat_interleave
from tilestep.torch.swap import accelerate, report

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "accelerate",
    "force_gpu_kernels",
    "repeat_interleave",
    "report",
]

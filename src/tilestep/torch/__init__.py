"""Drop-in replacements for PyTorch's recurrent modules and `repeat_interleave`, and a module for any cell."""

from tilestep.torch.acceleration import Acceleration, accelerate, install, report, uninstall
from tilestep.torch.custom import custom_op, launch
from tilestep.torch.freezing import freeze
from tilestep.torch.gpu import force_gpu_kernels
from tilestep.torch.modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from tilestep.torch.recurrent import Recurrent
from tilestep.torch.repeat import repeat_interleave
from tilestep.torch.scan import scan
from tilestep.torch.state_space import causal_conv, linear_attention, selective_scan

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Acceleration",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "accelerate",
    "causal_conv",
    "custom_op",
    "force_gpu_kernels",
    "freeze",
    "install",
    "launch",
    "linear_attention",
    "repeat_interleave",
    "report",
    "scan",
    "selective_scan",
    "uninstall",
]

"""A tile-kernel language, its compiler, and fast recurrent networks written in it."""

import typing

from tilestep import migration
from tilestep.backends import Gpu, Target
from tilestep.language import *  # noqa: F403
from tilestep.ops.repeat_interleave.operators import repeat_interleave, repeat_interleave_gradient
from tilestep.recurrent import Cell, cell, cells, gru, lstm
from tilestep.runtime import sizes
from tilestep.runtime.kernel import Kernel, kernel
from tilestep.runtime.memo import interpreted
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Buffer, Layout, Program
from tilestep.runtime.threads import get_num_threads, set_num_threads
from tilestep.version import __version__
from tilestep.weights import GRU, LSTM, RNN, Stack

# These need the graph layer, which would add a sixth to the start of every program.
_STATE_SPACE = ("causal_conv", "linear_attention", "selective_scan")
if typing.TYPE_CHECKING:
    from tilestep.graph.state_space.on_numpy import causal_conv, linear_attention, selective_scan
else:

    def __getattr__(name: str) -> object:
        if name not in _STATE_SPACE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tilestep.graph.state_space import on_numpy

        return globals().setdefault(name, getattr(on_numpy, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_STATE_SPACE})

"""Back ends: each runs or compiles the IR. Operators see only these descriptions of their machines."""

from tilestep.backends.cpu.target import Target, host
from tilestep.backends.cuda.target import Gpu

__all__ = ["Gpu", "Target", "host"]

"""The oracle: runs the IR in NumPy, and reports what native code would get silently wrong."""

from tilestep.backends.interpreter.memory import Memory
from tilestep.backends.interpreter.run import interpret

__all__ = ["Memory", "interpret"]

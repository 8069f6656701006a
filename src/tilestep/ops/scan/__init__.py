"""Statements, and loops around them, as one kernel."""

from tilestep.ops.scan.inlined import Inlined, Repeat
from tilestep.ops.scan.kernel import add_inlined

__all__ = ["Inlined", "Repeat", "add_inlined"]

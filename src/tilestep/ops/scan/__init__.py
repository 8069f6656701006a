"""Statements, and loops around them, as one kernel."""

from tilestep.ops.scan.inlined import Condition, Inlined, Repeat
from tilestep.ops.scan.kernel import add_inlined

__all__ = ["Condition", "Inlined", "Repeat", "add_inlined"]

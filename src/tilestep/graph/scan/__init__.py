"""Any recurrence: a step of the graph's own operators, run along time."""

from tilestep.graph.scan import gradient
from tilestep.graph.scan.function import Scanned, scan

__all__ = ["Scanned", "gradient", "scan"]

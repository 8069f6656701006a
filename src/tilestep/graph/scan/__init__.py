"""Any recurrence: a step of the graph's own operators, run along time."""

from tilestep.graph.scan import cell_gradient, gradient
from tilestep.graph.scan.function import Scanned, scan

__all__ = ["Scanned", "cell_gradient", "gradient", "scan"]

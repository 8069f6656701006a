"""ATen's operations on the graph's arrays. Where a function has a corner, its gradient there is PyTorch's."""

from tilestep.torch.scan.aten.elementwise import COMPARISONS, ELEMENTWISE
from tilestep.torch.scan.aten.others import OTHERS
from tilestep.torch.scan.aten.reductions import REDUCTIONS

OPERATIONS = ELEMENTWISE | REDUCTIONS | OTHERS

__all__ = ["COMPARISONS", "ELEMENTWISE", "OPERATIONS", "REDUCTIONS"]

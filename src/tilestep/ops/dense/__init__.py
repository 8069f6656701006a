"""Dense operators. Each is a statement, a formula over loop axes, which one of two kernels computes."""

from tilestep.ops.dense.indexing import add_cumsum, add_scatter
from tilestep.ops.dense.loops import add_copy, add_loops
from tilestep.ops.dense.products import add_product, cost_in_vectors
from tilestep.ops.dense.ranking import add_top_k

__all__ = ["add_copy", "add_cumsum", "add_loops", "add_product", "add_scatter", "add_top_k", "cost_in_vectors"]

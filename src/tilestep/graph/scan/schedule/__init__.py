"""A scan as one kernel: blocks of its state, divided among threads, each go through the whole sequence in cache."""

from tilestep.graph.scan.schedule.fused import add_fused, is_inlinable

__all__ = ["add_fused", "is_inlinable"]

"""Schedules for CPUs: threads take directions, groups of sequences, shares of the hidden units, or layers."""

from tilestep.ops.recurrent.cpu.pipeline import add_forward
from tilestep.ops.recurrent.cpu.rows import add_batch
from tilestep.ops.recurrent.cpu.training import add_backward

__all__ = ["add_backward", "add_batch", "add_forward"]

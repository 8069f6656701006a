"""Schedules for NVIDIA GPUs: blocks keep their states in registers and, where they fit, their weights on the chip."""

from tilestep.ops.recurrent.cuda.layer import add_backward, add_batch, add_forward

__all__ = ["add_backward", "add_batch", "add_forward"]

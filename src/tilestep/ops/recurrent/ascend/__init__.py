"""The schedule for Ascend NPUs: one large input product, then steps that alternate between cube and vector cores."""

from tilestep.ops.recurrent.ascend.layer import AscendProgram, add_backward, add_batch, add_forward

__all__ = ["AscendProgram", "add_backward", "add_batch", "add_forward"]

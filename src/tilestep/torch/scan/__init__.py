"""`scan`: a loop over a step that is written in PyTorch, as one native call."""

from tilestep.torch.scan.function import scan

__all__ = ["scan"]

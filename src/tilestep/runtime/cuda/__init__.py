"""Programs and plans for NVIDIA GPUs. Importing this imports PyTorch."""

from tilestep.runtime.cuda.device import synchronize
from tilestep.runtime.cuda.plan import CudaPlan, CudaProgram

__all__ = ["CudaPlan", "CudaProgram", "synchronize"]

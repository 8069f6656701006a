"""NVIDIA GPUs: the IR as Triton source. A worker is a thread block."""

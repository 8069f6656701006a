"""The runtime's own machine code, generated as kernels are: the thread team, and the entry point from Python."""

"""The CPU compiler: tile IR to explicit vectors in LLVM IR, and from there to machine code."""

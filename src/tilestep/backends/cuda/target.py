"""The GPU that code is generated for."""

from typing import NamedTuple


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int  # blocks that are sure to be resident together
    shared_bytes: int  # that one block may use
    tf32: bool = False  # products of float32 may round their operands to 10 bits


A100 = Gpu(80, 108, 163 << 10)
H100 = Gpu(90, 132, 227 << 10)

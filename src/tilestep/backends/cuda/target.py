"""The GPU that code is generated for."""

from typing import NamedTuple

from tilestep.ir.types import HALVES, DType, float32


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int  # blocks that are sure to be resident together
    shared_bytes: int  # that one block may use
    tf32: bool = False  # products of float32 may round their operands to 10 bits

    @property
    def operand_bytes(self) -> int:
        """Of one operand of a product, which passes through shared memory."""
        return min(64 << 10, 1 << (self.shared_bytes * 2 // 5).bit_length() - 1)

    def uses_tensor_cores(self, dtype: DType) -> bool:
        return dtype in HALVES or (self.tf32 and dtype == float32)


A100 = Gpu(80, 108, 163 << 10)
H100 = Gpu(90, 132, 227 << 10)

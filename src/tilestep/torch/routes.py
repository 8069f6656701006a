"""Which way a call goes, given its tensors and what PyTorch is in the middle of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Literal, TypeVar

import torch
from torch import Tensor

from tilestep.torch import internals

Name = TypeVar("Name")
Route = Literal["direct", "operator", "transformed", "foreign"]
DIRECT: Route = "direct"  # straight to a plan: the dispatcher takes longer than a short call does
OPERATOR: Route = "operator"  # through torch.library, for compilers and exporters to see
TRANSFORMED: Route = "transformed"  # as ordinary PyTorch operations, which vmap and forward mode have rules for
FOREIGN: Route = "foreign"  # the same, as there is no back end, or whatever looks on knows nothing of tilestep

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
PLAIN = frozenset([Tensor, torch.nn.Parameter])
_layout = attrgetter("layout")


def route_of(tensors: Sequence[Tensor], backward: bool = False) -> Route:
    first, compiling = tensors[0], torch.compiler.is_compiling()
    if (compiling or not first.is_cpu) and first.device.type not in ("cpu", "cuda"):
        return FOREIGN
    if internals.is_in_transform():
        return TRANSFORMED
    if compiling or internals.count_dispatch_modes():
        return FOREIGN if torch.onnx.is_in_onnx_export() or (not compiling and internals.is_watched()) else OPERATOR
    if internals.is_tracing() or not PLAIN.issuperset(map(type, tensors)):
        return FOREIGN
    if {*map(_layout, tensors)} != {torch.strided} or any(map(internals.stands_for_zeros, tensors)):
        return FOREIGN  # its values do not lie at its address
    if any(map(internals.is_from_transform, tensors)) or (
        backward and any(map(internals.is_batched_gradient, tensors))
    ):
        return TRANSFORMED
    return DIRECT


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def in_memory(seed: Tensor) -> Tensor:
    """Autograd may hand on a gradient that only stands for zeros, or that is sparse."""
    if internals.stands_for_zeros(seed):
        return seed.clone()
    return seed if seed.layout is torch.strided else seed.to_dense()


def autocast_type(x: Tensor) -> torch.dtype | None:
    """The type that autocast asks for on x's device, if it is on and applies to x."""
    if not internals.is_autocast_on() or x.dtype == torch.float64 or x.is_meta:
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def promoted(narrow: torch.dtype, tensors: Sequence[Tensor]) -> torch.dtype:
    """Autocast narrows only the operands of products. This is the type of a product combined with the tensors."""
    is_wider = any([tensor.is_floating_point() and tensor.dtype != narrow for tensor in tensors])
    return torch.float32 if is_wider else narrow


def cast(tensors: Mapping[Name, Tensor], dtype: torch.dtype) -> dict[Name, Tensor]:
    """As autocast does it, leaving float64 alone."""
    kept = dtype, torch.float64
    return {name: t.to(dtype) if t.dtype not in kept and t.is_floating_point() else t for name, t in tensors.items()}

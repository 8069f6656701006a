"""`kernel[grid](...)`, when the arrays are on a GPU."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from tilestep.language.definition import constants_key, is_scalar
from tilestep.language.nests import leaves, rebuilt, structure
from tilestep.runtime.cuda.device import declare, layout, on_one_device, overlap
from tilestep.runtime.cuda.plan import CudaPlan, CudaProgram
from tilestep.runtime.encoding import bits_of
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.program import Launchable

_plans: PlanCache[CudaPlan] = PlanCache()


def launch_kernel(kernel: Launchable, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    named = dict(zip(kernel.definition.labels(args), leaves(args), strict=True))
    device, tensors = on_one_device({name: leaf for name, leaf in named.items() if not is_scalar(leaf)})
    aliased = any(itertools.starmap(overlap, itertools.combinations(tensors.values(), 2)))

    def build() -> CudaPlan:
        program = CudaProgram(aliased, gpu=device.gpu)
        buffers = [declare(program, name, tensors[name]) if name in tensors else leaf for name, leaf in named.items()]
        program.launch(kernel, grid, *rebuilt(args, iter(buffers)), constants=constants)
        for name, buffer in zip(tensors, program.inputs, strict=True):
            given = named[name]
            if buffer.allocation.written and isinstance(given, Tensor) and given.is_neg():
                raise ValueError(f"{name} is written to, but it is a negated view; pass {name}.resolve_neg()")
        return CudaPlan(program, device)

    def kind(name: str, leaf: Any) -> tuple[Any, Any]:
        if name in tensors:
            return layout(tensors[name]), isinstance(leaf, Tensor) and leaf.is_neg()
        return type(leaf), bits_of(leaf)

    key = kernel, device, grid, aliased, structure(args), constants_key(constants), *map(kind, named, named.values())
    _plans.get(key, build).run(list(tensors.values()))

"""Exported C as a contestant: the object file is linked into a shared library by the system's C compiler."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tilestep import weights
from tilestep.backends.cpu import binding, machine
from tilestep.backends.cpu.emit import Module
from tilestep.backends.cpu.target import host
from tilestep.bench.problem import Problem
from tilestep.bench.race import Prepared
from tilestep.export import to_c
from tilestep.runtime.arrays import aligned_empty


def stack(problem: Problem, threads: int) -> Prepared:
    shape, dtype = problem.shape, problem.x.dtype
    layer = weights.Stack.from_weights(problem.weights)
    lengths = [] if problem.lengths is None else [problem.lengths.astype(np.int64)]
    exported = to_c(layer, "model", batch=shape.batch, inputs=["lengths"] * len(lengths))
    state_shape = (shape.layers * shape.directions, shape.batch, shape.hidden)
    outputs = [aligned_empty((shape.steps, shape.batch, shape.directions * shape.hidden), dtype)]
    outputs += [aligned_empty(state_shape, dtype) for _ in layer.cell.states]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _, object_file = exported.save(folder)
        caller, path = Path(folder, "caller.o"), Path(folder, "model.so")
        caller.write_bytes(_caller(3 + len(lengths) + 2 * len(layer.cell.states) + 2))
        subprocess.run(["cc", "-shared", "-o", path, object_file, caller], check=True)
        library = ctypes.CDLL(str(path))
    size = ctypes.c_size_t()
    library.model_workspace_size(ctypes.c_int64(shape.steps), ctypes.byref(size))
    initial = problem.state or [None] * len(layer.cell.states)
    arrays = [problem.x, *initial, *lengths, *outputs, np.empty(size.value, np.uint8)]
    words = [shape.steps, *(0 if array is None else array.ctypes.data for array in arrays), size.value]
    (ctypes.c_uint64 * len(words)).in_dll(library, "words")[:] = words
    library.call.arrays = arrays  # type: ignore[attr-defined]

    def answer(status: int) -> list[np.ndarray]:
        if status:
            raise RuntimeError(f"the exported stack returned status {status}")
        return outputs

    return Prepared(library.call, answer)


def _caller(count: int) -> bytes:
    """`call()` passes the global `words` to `model_run`. ctypes would spend longer on them than a small step takes."""
    module = Module()
    module.declarations["words"] = f'@"words" = global [{count} x i64] zeroinitializer'
    code = module.function("call", "i32", [])
    code.give(
        code.call("model_run", "i32", *(code.load(code.offset(code.address_of("words"), i)) for i in range(count)))
    )
    with binding.LOCK:
        return machine.object_code(str(module), host(), for_this_process=False)

"""Runs a layer down the whole launch path: our real `Device`, Triton's compiler and its launcher in C, and then a stub
of libcuda that hands each launch to Triton's interpreter. The argument is a folder that is on LD_LIBRARY_PATH."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from emulated_gpu import Pretended, interpret
from torch_loops import random_arguments

import tilestep as ts
from tilestep.ops.recurrent import reference
from tilestep.runtime.cuda import device as cuda_device

NVIDIA = Path(triton.__file__).parent / "backends" / "nvidia"
STREAM = 0x7E57_0000_0040
STUB = """
#include <cuda.h>
void (*on_launch)(long blocks, long threads, long shared, void *stream, long cooperative, void **words);
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **words, void **extra) {
  long cooperative = 0;
  for (unsigned i = 0; i < c->numAttrs; i++) cooperative |= c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
  long blocks = (long)c->gridDimX * c->gridDimY * c->gridDimZ;
  on_launch(blocks, c->blockDimX, c->sharedMemBytes, c->hStream, cooperative, words);
  return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)8; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { *value = 64 << 10; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction f) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)8; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) { *f = (CUfunction)8; return 0; }
"""


def build_stub(folder):
    """Every other function that Triton names does nothing, and succeeds."""
    names = set(re.findall(r"\bcu[A-Z]\w+", (NVIDIA / "driver.c").read_text() + (NVIDIA / "driver.py").read_text()))
    rest = [
        f"__attribute__((weak)) int {name}() {{ return 0; }}" for n in names for name in {n, f"{n}_v2"} - (names - {n})
    ]
    (folder / "stub.c").write_text(STUB)
    (folder / "rest.c").write_text("\n".join(rest))
    options = ["-shared", "-fPIC", f"-I{NVIDIA / 'include'}", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run(["gcc", *options, "stub.c", "rest.c"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


def pretend_pytorch_has_a_gpu():
    @contextmanager
    def device(place):
        yield

    cuda = torch.cuda
    cuda.device, cuda.current_device, cuda.get_device_capability = device, lambda: 0, lambda *_: (9, 0)
    cuda.current_stream, cuda.is_current_stream_capturing = lambda: SimpleNamespace(cuda_stream=STREAM), lambda: False
    cuda.get_device_properties = lambda place: SimpleNamespace(
        major=9, minor=0, multi_processor_count=4, shared_memory_per_block_optin=64 << 10
    )
    torch.Tensor.pin_memory = lambda tensor: tensor
    from triton.backends.nvidia.driver import CudaDriver

    triton.runtime.driver.set_active(CudaDriver())


def main(folder):
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library, launches = build_stub(folder), []
    pretend_pytorch_has_a_gpu()
    arrays = random_arguments(ts.cells.lstm, 3, 2, 8, 72, dtype=np.float16)
    tensors = {name: torch.from_numpy(array).as_subclass(Pretended) for name, array in arrays.items()}
    steps = ts.lstm.plan(**tensors, lengths=[3, 1]).steps

    @ctypes.CFUNCTYPE(None, *[ctypes.c_long] * 5, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
    def on_launch(blocks, threads, shared, stream, cooperative, pointers):
        kernel = steps[len(launches)].kernel
        launches.append((blocks, threads, stream, cooperative))
        interpret(kernel, [1] * len(kernel.words), blocks, [pointers[i][0] for i in range(len(kernel.words))])

    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    found = ts.lstm(**tensors, lengths=[3, 1])
    assert type(cuda_device.device_at(torch.device("cpu"))) is cuda_device.Device
    assert launches == [(step.blocks, 32 * step.kernel.warps, STREAM, step is steps[-1]) for step in steps]
    weights = [arrays[name] for name in ("x", "w_ih", "w_hh", "b_ih", "b_hh")]
    for value, expected in zip(
        found, reference.lstm(*weights, h0=arrays["h0"], c0=arrays["c0"], lengths=[3, 1]), strict=True
    ):
        np.testing.assert_allclose(value.numpy(), expected, atol=3e-3)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

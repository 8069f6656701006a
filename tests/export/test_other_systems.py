"""Exports for WebAssembly under Node, for 32-bit Arm under QEMU, and for Windows under Wine."""

import os
import shutil
import subprocess
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
from language import programs

import tilestep as ts
from tilestep.export import to_c

CORTEX_M = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"]
BOARD = ["qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-nodefaults", "-semihosting", "-kernel"]
SYSTEMS = {  # the export's options, the C compiler, and what runs its programs
    "wasm": ({"cpu": "wasm"}, [], ["node"]),
    "neon32": ({"cpu": "neon32"}, ["arm-linux-gnueabihf-gcc", "-static"], ["qemu-arm", "-cpu", "cortex-a7"]),
    "cortex-m": ({"cpu": "cortex-m"}, ["arm-none-eabi-gcc", *CORTEX_M], BOARD),
    "windows": ({"cpu": "sse2,avx2", "system": "windows"}, ["x86_64-w64-mingw32-gcc"], ["wine"]),
}
NODE_CALLER = """
import { readFileSync, writeFileSync } from "node:fs";
import { load } from "./model.mjs";
const [sizes, starts] = process.argv.slice(2).map(JSON.parse);
const model = await load({ sizes });
const memory = readFileSync("arrays");
const arrays = Object.values({ ...model.inputs, ...model.outputs });
const bytes = arrays.map((array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
bytes.forEach((array, i) => array.set(memory.subarray(starts[i], starts[i] + array.length)));
model.run();
bytes.forEach((array, i) => memory.set(array, starts[i]));
writeFileSync("arrays", memory);
"""


@pytest.fixture(params=SYSTEMS)
def run(request, tmp_path, tmp_path_factory):
    """Exports something, and runs it on dense arrays, in place."""
    options, compiler, runner = SYSTEMS[request.param]
    if missing := [tool for tool in compiler[:1] + runner[:1] if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    wine = {"WINEPREFIX": str(tmp_path_factory.getbasetemp() / "wine"), "WINEDEBUG": "-all"}

    def run(what, arrays, **sizes):
        *starts, end = accumulate((array.nbytes + -array.nbytes % 8 for array in arrays), initial=0)
        (tmp_path / "arrays").write_bytes(b"".join(array.tobytes() + bytes(-array.nbytes % 8) for array in arrays))
        to_c(what, "model", **options).save(tmp_path)
        if compiler:
            macros = {"BYTES": end, "SIZES": "".join(f"{size}," for size in sizes.values())}
            macros["ARRAYS"] = "".join(f"(void *)(memory + {start})," for start in starts)
            flags = [f"-D{name}={text}" for name, text in macros.items()] + [
                "-I.",
                "-Wall",
                "-Werror",
                "-o",
                "caller.exe",
            ]
            source = Path(__file__).with_name("portable_caller.c")
            subprocess.run([*compiler, *flags, source, "model.o"], cwd=tmp_path, check=True)
            command = ["./caller.exe"]
        else:
            (tmp_path / "caller.mjs").write_text(NODE_CALLER)
            command = ["caller.mjs", str(sizes).replace("'", '"'), str(starts)]
        subprocess.run([*runner, *command], cwd=tmp_path, check=True, env=os.environ | wine, timeout=120)
        memory = (tmp_path / "arrays").read_bytes()
        return [
            np.frombuffer(memory, a.dtype, a.size, at).reshape(a.shape) for a, at in zip(arrays, starts, strict=True)
        ]

    return run


@ts.kernel(flush_subnormals=True)
def functions(x, words, out):
    """Its tiles take several pages of stack."""
    tile, counts = x[...], words[...]
    results = [ts.tanh(tile), ts.erf(tile), ts.sin(tile), tile % 0.75, ts.floor(tile), ts.rint(tile), tile.cumsum(1)]
    results += [tile.astype(ts.float16), tile.T, tile.T * 2 @ tile.cumsum(0), ts.take(x[0, :4], counts)]
    results += [ts.dot_packed(counts, counts, *types) % 1000 for types in ((ts.int16, ts.int16), (ts.uint8, ts.int8))]
    for i, result in enumerate(results):
        out[i] = result.astype(out.dtype)


def test_the_language_means_the_same(run):
    rng, program, arrays = np.random.default_rng(0), ts.Program(aliased=True), []

    def declared(array):
        arrays.append(array)
        buffer = program.input(f"a{len(arrays)}", array.shape, array.dtype)
        buffer.allocation.written = True  # so that JavaScript lists the arrays in this order
        return buffer

    x, words = rng.normal(0, 3, (16, 16)).astype(np.float32), rng.integers(-(2**31), 2**31, (16, 16), np.int32)
    program.launch(functions, 1, *map(declared, (x, words, np.zeros((13, 16, 16), np.float32))))
    for seed in range(6):
        generated = programs.Generator(seed)
        memory = [array.copy() for array, _ in generated.memory]
        buffers, args = [declared(array) for array in memory], [declared(np.array(generated.run_time))]
        for base, view in generated.views.values():
            part = view(memory[base])
            strides = tuple(stride // part.itemsize for stride in part.strides)
            offset = part.ctypes.data - memory[base].ctypes.data
            args.append(buffers[base]._replace(shape=part.shape, strides=strides, offset=offset))
        program.launch(programs.kernel_of(generated, seed), 1, *args)
    found = run(program, arrays)
    with ts.interpreted():
        ts.Plan(program)(*arrays)
    np.testing.assert_allclose(found[2], arrays[2], 1e-5, 1e-4)
    for one, other in zip(found[3:], arrays[3:], strict=True):
        programs.assert_same(one, other)


def test_a_stack_takes_any_number_of_steps(run):
    torch.manual_seed(0)
    lstm, x, h, c = torch.nn.LSTM(5, 24), torch.randn(37, 1, 5), torch.randn(1, 1, 24), torch.randn(1, 1, 24)
    with torch.no_grad():
        y, state = lstm(x, (h, c))
    expected = [tensor.numpy() for tensor in (y, *state)]
    stack = ts.Stack.from_weights({name: weight.numpy() for name, weight in lstm.state_dict().items()})
    found = run(stack, [x.numpy(), h.numpy(), c.numpy(), *map(np.zeros_like, expected)], steps=37)
    for one, other in zip(found[3:], expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)

"""Programs for an NPU with their inputs and right answers, by name. Each is a function of the number of cores."""

import functools
import runpy
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilestep as ts
from tilestep.ops.ascend import schedule
from tilestep.ops.recurrent import reference

EXAMPLES = Path(__file__).parents[2] / "examples"
TOLERANCES = {ts.float32: 2e-6, ts.float16: 2e-3, ts.bfloat16: 1.6e-2}  # the 16-bit ones are 2 units in the last place
CASES = {}


class Case(NamedTuple):
    program: ts.Program
    inputs: list
    expected: list  # each input that is written, and then each output
    tolerance: float = 0

    def check(self, inputs, outputs):
        written = [x for x, buffer in zip(inputs, self.program.inputs, strict=True) if buffer.allocation.written]
        for found, expected in zip([*written, *outputs], self.expected, strict=True):
            if self.tolerance:
                np.testing.assert_allclose(found.astype(np.float64), expected, self.tolerance, self.tolerance)
            else:
                np.testing.assert_array_equal(found, expected, strict=True)


def cases(**variants):
    def register(make):
        CASES.update({f"{make.__name__}-{k}": functools.partial(make, *args) for k, args in variants.items()})
        return make

    return register


@functools.cache
def tutorial(name):
    return runpy.run_path(str(EXAMPLES / f"tutorial_{name}.py"))


@cases(
    int16=(ts.int16, (64, 64), (64, 64)),
    int32=(ts.int32, (16, 256), (16, 256)),
    int16_split=(ts.int16, (64, 64), (8, 64)),
    int32_split=(ts.int32, (16, 256), (4, 64)),
    ragged=(ts.int16, (70, 131), (64, 64)),
)
def bitwise_or(dtype, shape, tile, cores):
    a, b, out = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, (3, *shape), dtype)
    grid = tuple(map(ts.cdiv, shape, tile))
    program = tutorial("1_or")["or_tiles"].program(grid, a, b, out, rows=tile[0], columns=tile[1])
    return Case(program, [a, b, out], [a | b])


@cases(short=((37, 10), 16), long=((5, 1000), 1))
def softmax(shape, rows, cores):
    x = np.random.default_rng(0).standard_normal(shape, np.float32) * 10 + 500
    e, out = np.exp(x.astype(np.float64) - x.max(1, keepdims=True)), np.zeros_like(x)
    program = tutorial("2_softmax")["softmax_rows"].program(ts.cdiv(len(x), rows), x, out, rows=rows)
    return Case(program, [x, out], [e / e.sum(1, keepdims=True)], 1e-6)


@cases(float32=(ts.float32,), float16=(ts.float16,), bfloat16=(ts.bfloat16,))
def matmul(dtype, cores):
    a, b = (np.random.default_rng(0).uniform(-0.3, 0.3, shape).astype(dtype) for shape in [(200, 600), (600, 270)])
    out = np.zeros((200, 270), np.float32)
    program = tutorial("3_matmul")["matmul_blocks"].program((2, 2), a, b, out, m=128, n=256, k=256)
    return Case(program, [a, b, out], [a.astype(np.float64) @ b.astype(np.float64)], 5e-6)


def layer_arguments(gates, dtype, steps, batch, inputs, hidden, states):
    rng, scale = np.random.default_rng(0), hidden**-0.5
    shapes = {"w_ih": (gates * hidden, inputs), "w_hh": (gates * hidden, hidden)}
    shapes |= dict.fromkeys(("b_ih", "b_hh"), (gates * hidden,))
    arrays = {"x": rng.standard_normal((steps, batch, inputs))}
    arrays |= {name: rng.uniform(-scale, scale, shape) for name, shape in shapes.items()}
    arrays |= {name: rng.uniform(-1, 1, (batch, hidden)) for name in states}
    return {name: array.astype(dtype) for name, array in arrays.items()}


def recurrence(name, arrays, options, cores):
    program = schedule(getattr(ts, name), cores=cores, **arrays, **options)
    named = {key: value for key, value in arrays.items() if key not in ("x", "w_ih", "w_hh", "b_ih", "b_hh")}
    result = getattr(reference, name)(*list(arrays.values())[:5], **named, **options)
    saved = [buffer.allocation.name.partition(".")[2] for buffer in program.outputs[len(result) :]]
    inputs = [arrays[buffer.allocation.name] for buffer in program.inputs]
    return Case(program, inputs, [*result, *(result.gates[gate] for gate in saved)], TOLERANCES[arrays["x"].dtype])


@cases(
    float32=(ts.float32, "whole", False, 24),
    float16=(ts.float16, "whole", False, 24),
    float32_packed=(ts.float32, "packed", False, 70),
    float16_packed_reverse=(ts.float16, "packed", True, 70),
    float32_lengths_reverse=(ts.float32, "lengths", True, 24),
    float32_wide=(ts.float32, "whole", True, 300),
)
def gru(dtype, rows, reverse, hidden, cores):
    batch = 3 if hidden > 100 else 19
    arrays = layer_arguments(3, dtype, 5, batch, 21, hidden, ["h0"])
    if rows == "packed":
        sizes = np.array([19, 17, 16, 3, 1])
        arrays |= {"x": np.concatenate([x[:n] for x, n in zip(arrays["x"], sizes, strict=True)]), "batch_sizes": sizes}
    elif rows == "lengths":
        arrays["lengths"] = np.arange(batch) * 7 % 6
        arrays["x"][np.arange(5)[:, None] >= arrays["lengths"]] = np.nan
    return recurrence("gru", arrays, {"reverse": reverse, "save_gates": True}, cores)


@cases(
    float16_mask=(ts.float16, (5, 19), 40),
    float16_unit_mask=(ts.float16, (5, 3, 200), 200),
    bfloat16_mask=(ts.bfloat16, (5, 19), 40),
    float32_mask=(ts.float32, (5, 1), 40),
)
def lstm(dtype, mask, hidden, cores):
    arrays = layer_arguments(4, dtype, 5, mask[1], 150, hidden, ["h0", "c0"])
    arrays["mask"] = np.random.default_rng(1).random(mask) < 0.7
    return recurrence("lstm", arrays, {"save_gates": True, "forget_bias": 1.0, "gate_order": "ijfo"}, cores)


REPEATS = {
    "blocks": (ts.float16, (3, 50, 128), 1, 4, "one count, by rows"),
    "few_rows": (ts.int64, (2, 2500), 0, 7, "one count, by rows"),
    "periodic": (ts.float32, (9, 1000), 1, 2, "one count, by shuffles"),
    "periodic_bytes": (ts.uint8, (7, 501, 3), 1, 3, "one count, by shuffles"),
    "rows": (ts.float32, (2, 40, 70), 1, range(12), "a count per row, by rows"),
    "slabs": (ts.float16, (23, 100), 1, range(6), "a count per row, by shuffles"),
    "many": (ts.int64, (1100,), 0, range(4), "many counts, by a parallel prefix sum"),
    "indices": (None, (50,), None, range(4), "a count per row, by rows"),
}


@cases(**REPEATS)
def repeat_interleave(dtype, shape, axis, counts, named, cores):
    rng = np.random.default_rng(0)
    counts = counts if isinstance(counts, int) else rng.choice(counts, shape[axis or 0])
    x = np.arange(shape[0]) if dtype is None else rng.uniform(0, 250, shape).astype(dtype)
    args = [counts] if dtype is None else [x, counts]
    program = schedule(ts.repeat_interleave, *args, axis=axis, cores=cores)
    assert program.notes[0].startswith(f"schedule: {named},")
    return Case(program, [arg for arg in args if isinstance(arg, np.ndarray)], [np.repeat(x, counts, axis)])

"""Exported code, and its header, work out sizes as Python does."""

import math
import subprocess

import numpy as np

import tilestep as ts
from tilestep.backends import host
from tilestep.export import Exported
from tilestep.export.driver import Driver
from tilestep.export.header import header
from tilestep.export.variants import Source
from tilestep.runtime.sizes import maximum, minimum


@ts.kernel
def store(numbers, scratch, out):
    for i, number in enumerate(numbers):
        scratch[scratch.shape[0] - 1] = number
        out[i] = scratch[scratch.shape[0] - 1]


def numbers(a, b):
    """The last two give several cases, each with a schedule of its own."""
    arithmetic = [(a - 9) // 4, (a - 9) % 4, -a // b, a % -b, a * b, minimum(a, b) - maximum(a, 7), abs(a - b)]
    return [*arithmetic, math.floor((a - 9) * 0.3), math.ceil(a / b), int(a % 2 == 0), min(a, 3).bit_length()]


def exported():
    def build(sizes, target):
        program, (a, b) = ts.Program(target=target), sizes.values()
        out = program.output("out", [len(numbers(1, 1))], ts.int64)
        program.output("shaped", [maximum(0, -((3 - a) // 2)), (a - 9) % 4 + minimum(a, b)], ts.int8)
        program.launch(store, 1, numbers(a, b), program.temporary([a * (9 if a % 2 else 90)], ts.int64), out)
        return program

    driver = Driver("model", Source(build, {"a": range(1, 99), "b": range(1, 9)}, is_bounded=True), [host()])
    return Exported("model", header(driver), driver.object_code())


def test_arithmetic_and_cases(link, tmp_path):
    made, points = exported(), [(1, 1), (2, 3), (3, 8), (8, 3), (9, 2), (97, 5), (98, 7)]
    run, checks = link(made), ""
    for a, b in points:
        count = max(0, -((3 - a) // 2)) * ((a - 9) % 4 + min(a, b))
        assert run(out := np.zeros(11, np.int64), np.zeros(count, np.int8), steps=(a, b))[0] == 0
        assert out.tolist() == numbers(a, b)
        checks += f"if (MODEL_SHAPED_COUNT({a}, {b}) != {count}) return 1;\n"
    # An odd size needs less workspace than the even one before it, and must ask for enough for both.
    checks += """
        size_t before = 0, size;
        for (int a = 1; a < 99; a++, before = size)
            if (model_workspace_size(a, 1, &size) || size < before || size > MODEL_WORKSPACE_SIZE) return 2;"""
    (tmp_path / "main.c").write_text(f'#include "model.h"\nint main(void) {{ {checks}\nreturn 0; }}\n')
    assert subprocess.run(link(made, source=tmp_path / "main.c").command).returncode == 0

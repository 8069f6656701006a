"""Exported code, and its header, work out sizes as Python does."""

import math
import subprocess

import numpy as np
import pytest

import tilestep as ts
from tilestep.backends import host
from tilestep.export import Exported
from tilestep.export.driver import Driver
from tilestep.export.header import header
from tilestep.export.variants import Source, variants
from tilestep.runtime.sizes import is_same, maximum, minimum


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


def source_of(number, *sizes):
    """Stores `number(program, *sizes)`."""

    def build(named, target):
        program = ts.Program(target=target)
        out, scratch = program.output("out", [1], ts.int64), program.temporary([1], ts.int64)
        program.launch(store, 1, [number(program, *named.values())], scratch, out)
        return program

    return Source(build, dict(zip("abc", sizes, strict=False)))


def test_cases_are_found_wherever_they_lie(link):
    def case(program, a):
        if a < 1200 or a % 160:
            raise ValueError("not whole frames")
        return 1 if a == 16_000 else 2 if a < 70_000 else 3 if a < 70_300 else 4

    driver = Driver("model", source_of(case, range(1, 1_000_000)), [host()])
    assert driver.interface.sizes["a"][0] == 1280
    run = link(Exported("model", header(driver), driver.object_code()))
    for a, expected in {1120: 0, 1280: 2, 1281: 0, 16_000: 1, 69_920: 2, 70_080: 3, 999_840: 4}.items():
        assert run(out := np.zeros(1, np.int64), steps=a)[0] == (0 if expected else 2) and out.item() == expected


def test_sizes_that_must_be_equal_are_not_bounded_by_the_search():
    def equal(program, a, b, c):
        if a != c or not 300 < b < 400:
            raise ValueError("they do not fit")
        return 0

    (variant,) = variants(source_of(equal, *[range(1, 1 << 31)] * 3), host())
    assert (variant.least, variant.most) == ([1, 301, 1], [(1 << 31) - 1, 399, (1 << 31) - 1])


def test_sizes_whose_product_wraps_around_are_refused(link):
    def cubic(program, a, b):
        program.launch(store, 1, [0], program.temporary([a * a * b], ts.int64), program.outputs[0])
        return 0

    driver = Driver("model", source_of(cubic, *[range(1, 1 << 31)] * 2), [host()])
    run, out = link(Exported("model", header(driver), driver.object_code())), np.zeros(1, np.int64)
    assert [run(out, steps=sizes)[0] for sizes in [(9, 9), (1 << 22, 1 << 20), (1 << 20, 1 << 24)]] == [0, 2, 2]


def test_a_pinned_size_is_named_at_once_and_a_shortcut_costs_no_case():
    built = []
    with pytest.raises(ValueError, match=r"exact values of its free sizes \(b\)"):
        variants(source_of(lambda _, a, b: built.append(a) or len(range(b // 2)), *[range(1, 999)] * 2), host())
    assert len(built) == 1
    assert len(variants(source_of(lambda _, a: int(is_same(a, 64)), range(1, 999)), host())) == 1


def test_where_outputs_follow_two_formulas_the_largest_sizes_are_served():
    def clipped(program, a):
        program.output("y", [min(a, 100)], ts.int8)
        return int(a == 1) + int(a == 2)

    assert Driver("model", source_of(clipped, range(1, 999)), [host()]).interface.sizes["a"] == range(101, 999)

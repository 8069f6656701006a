"""Stacks, cells and options on the NPU's schedules, held to the CPU's; and the files that an export writes."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ascend.cases import CASES, layer_arguments

import tilestep as ts
from tilestep.cli import main
from tilestep.export.ascend import to_ascend
from tilestep.ops.ascend import schedule


def assert_matches_cpu(operator, arrays, **options):
    program = schedule(operator, cores=4, **arrays, **options)
    given = {f"{name}0": x for name, x in zip("hc", arrays.get("state", ()), strict=False)} | arrays
    found = to_ascend(program, "910B", cores=4).simulate(*[given[b.allocation.name] for b in program.inputs])
    for one, other in zip(found, operator(**arrays, **options), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["elman", "reset_before_gru", "min_gru", "projected_lstm", "peephole_lstm", "layer_norm_lstm", "slstm"]
)
def test_any_cell(name):
    cell, rng = getattr(ts.cells, name), np.random.default_rng(0)
    sizes = {"H": 70, "P": 9 if cell.projected else 70}
    shapes = {"x": (3, 5, 6), "w_ih": (cell.gates * 70, 6), **cell.params}
    shapes |= {"w_hh": (cell.hidden_gates * 70, "P")} if cell.hidden_gates else {}
    arrays = {k: rng.uniform(-0.3, 0.3, [sizes.get(n, n) for n in v]).astype(np.float32) for k, v in shapes.items()}
    assert_matches_cpu(cell, arrays | {"lengths": np.array([3, 0, 1, 2, 3])})


@pytest.mark.parametrize("rows", ["whole", "lengths", "packed"])
@pytest.mark.parametrize("reverse", [False, True])
def test_reset_mask_and_keep_together(rows, reverse):
    arrays, rng = layer_arguments(4, ts.float32, 4, 18, 5, 12, ["h0", "c0"]), np.random.default_rng(1)
    arrays |= {"mask": rng.random((4, 18)) < 0.7, "reset": rng.random((4, 18)) < 0.3}
    arrays["keep"] = rng.random((18, 12), np.float32)
    if rows == "lengths":
        arrays["lengths"] = rng.integers(0, 5, 18)
    elif rows == "packed":
        arrays["batch_sizes"] = sizes = np.array([18, 17, 5, 1])
        for name in ("x", "mask", "reset"):
            arrays[name] = np.concatenate([x[:n] for x, n in zip(arrays[name], sizes, strict=True)])
    assert_matches_cpu(ts.lstm, arrays, reverse=reverse, cell_clip=0.5)


@pytest.mark.parametrize(("steps", "batch", "inputs", "hidden"), [(0, 2, 3, 4), (2, 0, 3, 4), (1, 1, 1, 1)])
def test_least_sizes(steps, batch, inputs, hidden):
    assert_matches_cpu(ts.gru, layer_arguments(3, ts.float32, steps, batch, inputs, hidden, ["h0"]))


def test_bad_lengths_and_counts_are_found_on_the_device():
    arrays = layer_arguments(3, ts.float32, 3, 2, 4, 4, []) | {"lengths": np.array([3, 1])}
    plan = to_ascend(schedule(ts.gru, **arrays), "950")
    with pytest.raises(ValueError, match="lengths must lie between"):
        plan.simulate(*(arrays | {"lengths": np.array([4, 1])}).values())
    x = np.ones((3, 20), np.float32)
    plan = to_ascend(schedule(ts.repeat_interleave, x, np.array([1, 2, 3]), 0), "950")
    for counts in ([-1, 4, 3], [1, 2, 4], [1 << 62, 1 << 62, 6]):
        with pytest.raises(ValueError, match="repeats must not be negative, and must add up"):
            plan.simulate(x, np.array(counts))


@pytest.mark.parametrize(
    ("x", "counts"),
    [
        (np.ones(3), 0),
        (np.ones(0), 2),
        (np.ones(3), np.array([0, 0, 0])),
        (np.arange(3) > 0, np.array([700])),
        (np.array([4]), None),
    ],
)
def test_edges_of_repeat_interleave(x, counts):
    plan = to_ascend(schedule(ts.repeat_interleave, x, counts), "910B")
    (y,) = plan.simulate(*[array for array in (x, counts) if isinstance(array, np.ndarray)])
    np.testing.assert_array_equal(y, ts.repeat_interleave(x, counts), strict=True)


def test_plans_choose_the_width_of_their_offsets():
    for count, bits in [(1000, 32), (1 << 20, 64)]:
        plan = to_ascend(schedule(ts.repeat_interleave, np.ones((4, 1024), np.float32), count, 0), "910B")
        assert f"using Offset = int{bits}_t;".encode() in plan.files("m")["m.cpp"]
        assert f"{bits}-bit offsets" in str(plan)


def stack_weights():
    import torch

    torch.manual_seed(0)
    module = torch.nn.LSTM(7, 20, 3, bidirectional=True, batch_first=True)
    return module, {name: value.numpy() for name, value in module.state_dict().items()}


def test_a_stack_matches_pytorch():
    import torch

    module, weights = stack_weights()
    x, h, c = torch.randn(2, 4, 7), torch.randn(6, 2, 20), torch.randn(6, 2, 20)
    plan = to_ascend(ts.LSTM.from_weights(weights, batch_first=True), "910_93", batch=2, steps=4)
    with torch.no_grad():
        y, states = module(x, (h, c))
    for found, expected in zip(plan.simulate(x, h, c), (y, *states), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_command_line_writes_a_header_that_c_accepts(tmp_path, capsys):
    np.savez(tmp_path / "model.npz", **stack_weights()[1])
    command = ["export", str(tmp_path / "model.npz"), "--name", "amp", "-o", str(tmp_path / "out")]
    for wrong, complaint in [
        (["--ascend", "310P", "--steps", "4"], "910B, 910_93, 950"),
        (["--ascend", "950"], "steps is missing"),
        (["--cores", "2"], "without --ascend"),
    ]:
        with pytest.raises(SystemExit):
            main(command + wrong)
        assert complaint in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*command, "--ascend", "950", "--steps", "4", "--inputs", "lengths"]) == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["amp.constants", "amp.cpp", "amp.h"]
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", tmp_path / "out/amp.h"], check=True)


@pytest.mark.parametrize(("chip", "signal"), [("910B", "ffts_cross_core_sync"), ("950", "set_intra_block")])
def test_the_source_has_the_chips_own_signals_and_a_device_launch(chip, signal):
    text = to_ascend(CASES["gru-float16"](1).program, chip).files("m")["m.cpp"].decode()
    assert all(part in text for part in (signal, "TMATMUL(", "<<<blocks, nullptr, stream>>>", "return M_NO_WORKSPACE"))


def test_a_wait_for_another_core_holds_up_the_whole_core():
    """A signal has an id but no pipeline, and the idle vector core has no flags that would hold its others back."""
    text = to_ascend(CASES["gru-float16"](1).program, "950").files("m")["m.cpp"].decode()
    assert set(re.findall(r"wait_intra_block\((\w+)", text)) == {"PIPE_S"}


def test_no_two_arguments_share_a_name_in_the_code():
    @ts.kernel
    def add(x, x_bytes, raw_gm_x, x_, room):
        room[:] = x[:] + x_bytes[:] + raw_gm_x[:] + x_[:]

    text = to_ascend(add.program(1, *np.zeros((5, 8), np.float32)), "950").files("m")["m.cpp"].decode()
    declared = re.findall(r"__gm__ \w+ \*(\w+)", text)
    assert len(set(declared)) == len(declared) == 12


def test_a_users_text_stays_out_of_the_code():
    def body(x):
        x[:] = x[:] + 1

    body.__name__ = "a */ b\n#error"
    program = ts.Program()
    program.launch(ts.kernel(body), 1, program.input("x */ \\\n#error", [8], ts.float32))
    plan = to_ascend(program, "950")
    assert not any(b"#error" in text for text in plan.files("m").values())
    with pytest.raises(ValueError, match="expected a C identifier"):
        plan.files("../m")


@pytest.mark.parametrize("file", ["m.h", "m.cpp"])
def test_saving_replaces_only_our_own_files(file, tmp_path):
    plan = to_ascend(schedule(ts.repeat_interleave, np.ones(4), 2), "950")
    assert plan.save("m", tmp_path) == plan.save("m", tmp_path)
    (tmp_path / file).write_text("mine")
    with pytest.raises(FileExistsError, match="tilestep did not write it"):
        plan.save("m", tmp_path)
    assert (tmp_path / file).read_text() == "mine"


def test_bad_arguments():
    x = np.ones(4, np.float32)
    program = schedule(ts.repeat_interleave, x, 2)
    for call, error, complaint in [
        (lambda: to_ascend(program, "910"), ValueError, "chip is '910'; expected one of 910B, 910_93, 950"),
        (lambda: to_ascend(program, "950", cores=0), ValueError, "cores is 0"),
        (lambda: to_ascend(program, "950", steps=3), TypeError, "are for stacks"),
        (lambda: to_ascend(ts.repeat_interleave.plan(x, 2), "950"), TypeError, "cannot export a Plan"),
        (lambda: to_ascend(program, "950").simulate(), TypeError, "expected 1: x"),
        (lambda: to_ascend(program, "950").simulate(x[:3]), ValueError, r"x is float32\[3\]; expected float32\[4\]"),
        (lambda: schedule(np.add, x, x), TypeError, "has no schedule"),
        (lambda: schedule(ts.gru, **layer_arguments(3, ts.float64, 1, 1, 1, 1, [])), TypeError, "float64"),
    ]:
        with pytest.raises(error, match=complaint):
            call()


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/ascend.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), encoding="utf-8")
    runpy.run_path("example.py")
    assert (tmp_path / "build/encode.cpp").exists()

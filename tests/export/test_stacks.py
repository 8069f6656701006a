"""Exported stacks, called from C and judged by PyTorch in float64."""

import copy
import itertools
import platform
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tilestep as ts
from tilestep.cli import main
from tilestep.export import to_c

EXAMPLES = Path(__file__).parents[2] / "examples"


def model(kind, *args, **options):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(*args, **options).requires_grad_(False)
    return module, getattr(ts, kind).from_weights(module.state_dict(), batch_first=module.batch_first)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def expected(module, x, state=None, lengths=None):
    x, state = torch.tensor(x).double(), state and [torch.tensor(part).double() for part in state]
    state = state and (state[0] if len(state) == 1 else tuple(state))
    layout = {"batch_first": module.batch_first}
    given = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False, **layout)
    y, state = copy.deepcopy(module).double()(given, state)
    y = y if lengths is None else pad_packed_sequence(y, total_length=x.shape[module.batch_first], **layout)[0]
    return [part.numpy() for part in (y, *(state if isinstance(state, tuple) else [state]))]


def check(run, inputs, answer, steps, dtype=np.float32, tolerance=2e-6):
    outputs = [np.full(part.shape, np.nan, dtype) for part in answer]
    assert run(*inputs, *outputs, steps=steps) == (0, "success")
    for found, wanted in zip(outputs, answer, strict=True):
        np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("cpu", ["native", "sse2", "avx2", "avx512", "neon"])
def test_one_export_takes_any_number_of_steps(link, cpu):
    module, stack = model("LSTM", 5, 37, 2)
    run = link(to_c(stack, "model", cpu=cpu), cpu)
    state = [normal(2, 1, 37), normal(2, 1, 37) * 2]
    for steps in (1, 2, 97, 300):
        x = normal(steps, 1, 5)
        check(run, [x, *state], expected(module, x, state), steps)
    check(run, [x, None, None], expected(module, x), steps)


@pytest.mark.parametrize("cpu", ["avx2", "avx512", "neon"])
def test_ragged_bidirectional_batches(link, cpu):
    module, stack = model("GRU", 7, 21, bidirectional=True, batch_first=True)
    run = link(to_c(stack, "model", cpu=cpu, batch=67, inputs=["lengths"]), cpu)
    for steps in (3, 260):
        x, state = normal(67, steps, 7), [normal(2, 67, 21)]
        lengths = np.random.default_rng(0).integers(1, steps, 67, endpoint=True)
        check(run, [x, *state, lengths], expected(module, x, state, lengths), steps)
    lengths[5] = steps + 1
    status, message = run(x, None, lengths, normal(67, steps, 42), normal(2, 67, 21), steps=steps)
    assert status >= 5 and "lengths must lie" in message


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs QEMU on x86")
def test_levels_of_x86_are_chosen_and_checked_at_run_time(link):
    module, stack = model("GRU", 3, 21)
    x, several = normal(5, 1, 3), link(to_c(stack, "model", cpu="avx512,sse2,avx2"))
    for cpu in ("core2duo", "Haswell-noTSX", None):
        check(partial(several, on=cpu), [x, None], expected(module, x), 5)
    one, y, h = link(to_c(stack, "model", cpu="avx2")), normal(5, 1, 21), normal(1, 1, 21)
    for cpu in ("core2duo", "SandyBridge", "Haswell,-xsave"):
        assert one(x, None, y, h, steps=5, on=cpu) == (-1, "this CPU lacks instructions that the code was compiled for")


@pytest.mark.parametrize("cpu", ["sse2,avx2", "neon"])
def test_weights_at_run_time(link, cpu):
    _, stack = model("LSTM", 2, 20, 2)
    exported = to_c(stack, "model", cpu=cpu, weights_at_run_time=True, max_sizes={"steps": 64})
    assert exported.weight_bytes < 500 < exported.packed_bytes
    run = link(exported, cpu.partition(",")[0])
    other = torch.nn.LSTM(2, 20, 2).requires_grad_(False)
    weights = [other.state_dict()[name].numpy() for name in stack.weights()]
    for steps in (1, 64):
        x = normal(steps, 1, 2)
        check(lambda *arrays, steps: run(*arrays, *weights, steps=steps), [x, None, None], expected(other, x), steps)
    assert run(x, None, None, x, x, x, *weights, steps=65)[0] == 2


def test_state_is_updated_in_place(link):
    module, stack = model("LSTM", 1, 18, 3)
    run, x = link(to_c(stack, "model")), normal(150, 1, 1)
    y, h, c = np.empty((150, 1, 18), np.float32), np.zeros((3, 1, 18), np.float32), np.zeros((3, 1, 18), np.float32)
    for block in np.split(np.arange(150), [64, 64, 65]):
        part = y[block]
        assert run(x[block], h, c, part, h, c, steps=len(block))[0] == 0
        y[block] = part
    for found, wanted in zip((y, h, c), expected(module, x), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-6)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_cell_with_a_matrix_of_its_own(link, steps):
    module, stack = model("LSTM", 4, 9, 2, proj_size=3)
    x, state = normal(2, 3, 4), [normal(2, 3, 3), normal(2, 3, 9)]
    check(link(to_c(stack, "model", batch=3, steps=steps)), [x, *state], expected(module, x, state), 2)


@pytest.mark.parametrize(
    ("dtype", "cpu", "tolerance"),
    [(np.float64, "sse2", 1e-12), (np.float16, "neon", 1e-3), (ml_dtypes.bfloat16, "native", 8e-3)],
)
def test_other_types(link, dtype, cpu, tolerance):
    module, _ = model("RNN", 3, 5)
    stack, x = ts.RNN.from_weights(module.state_dict(), dtype=dtype), normal(6, 1, 3, dtype=dtype)
    module.load_state_dict({name: torch.tensor(w.astype(np.float32)) for name, w in stack.weights().items()})
    answer = expected(module, x.astype(np.float64))
    check(link(to_c(stack, "model", cpu=cpu), cpu), [x, None], answer, 6, dtype, tolerance)


@ts.cell(gates=1, step_inputs={"rate": "H"}, sequence_inputs={"level": "H"})
def leaky(x, u, h, *, rate, level):
    return h + rate * (ts.tanh(x[0] + u[0]) + level - h)


def test_a_users_cell_with_every_optional_input(link):
    w_ih, w_hh, x, rate = normal(6, 3), normal(6, 6) / 3, normal(5, 2, 3), normal(5, 2, 6) / 4
    level, keep, mask, reset = normal(2, 6), normal(1, 2, 6), normal(5, 2) > -0.5, normal(2, 5).T.copy() > 0.5
    h, y = np.zeros((2, 6)), []
    for t in range(5):
        h = h * ~reset[t, :, None]
        new = h + rate[t] * (np.tanh(x[t] @ w_ih.T + (h * keep[0]) @ w_hh.T) + level - h)
        h = np.where(mask[t, :, None], new, h)
        y.append(new * mask[t, :, None])
    stack = ts.Stack(leaky, {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh})
    run = link(to_c(stack, "model", batch=2, inputs=["keep", "reset", "mask"]))
    check(run, [x, None, mask, reset, keep, rate, level], [np.array(y), h[None]], 5)


@pytest.mark.parametrize("cpu", ["native", "neon"])
def test_statuses(link, cpu):
    exported = to_c(model("GRU", 3, 5, 2)[1], "model", cpu=cpu)
    assert subprocess.run(link(exported, cpu, Path(__file__).with_name("statuses.c")).command).returncode == 0


def test_command(link, tmp_path, capsys):
    module, _ = model("RNN", 3, 5, nonlinearity="relu")
    torch.save({"epoch": 3, "a": module.state_dict(), "b": torch.nn.GRU(2, 2).state_dict()}, tmp_path / "m.pt")
    command = ["export", str(tmp_path / "m.pt"), "-o", str(tmp_path / "out")]
    for options, message in [([], r"'a.' (RNN), 'b.' (GRU)"), (["--prefix=a", "--option=tint=1"], "no option 'tint'")]:
        with pytest.raises(SystemExit):
            main(command + options)
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert main([*command, "--prefix=a", "--option", "nonlinearity=relu", "--batch=2"]) == 0
    exported = ts.export.Exported(
        "model", (tmp_path / "out/model.h").read_text(), (tmp_path / "out/model.o").read_bytes()
    )
    check(link(exported), [normal(4, 2, 3), None], expected(module, normal(4, 2, 3)), 4)


def test_the_example_streams(link, tmp_path):
    link(to_c(model("RNN", 3, 5)[1], "model"))  # skips without a C compiler
    command = [sys.executable, EXAMPLES / "stream_amp.py", "--seconds", "0.1"]
    assert "real-time factor" in subprocess.check_output(command, text=True, cwd=tmp_path)


def test_the_benchmark_runs_exported_c(link):
    from tilestep.bench import exported
    from tilestep.bench.problem import Problem
    from tilestep.bench.workloads import StackShape

    link(to_c(model("RNN", 3, 5)[1], "model"))
    problem = Problem.draw(StackShape("batch", "small", "gru", 5, 3, 7, 21, 1, 2, shortest=1))
    prepared = exported.stack(problem, 1)
    for found, wanted in zip(prepared.answer(prepared.call()), problem.expected(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-6)


@pytest.mark.parametrize("cpu", ["sse2", "avx2", "avx512-vnni", "neon", "neon-dot"])
@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 2e-3), ("int8", 5e-2)])
def test_integer_precision(link, cpu, precision, tolerance):
    module, _ = model("GRU", 7, 37)
    stack, x = ts.GRU.from_weights(module.state_dict(), precision=precision), normal(9, 5, 7)
    run = link(to_c(stack, "model", cpu=cpu, batch=5), cpu)
    check(run, [x, None], expected(module, x), 9, tolerance=tolerance)
    check(run, [x, None], stack(x), 9, tolerance=tolerance / 10)


@ts.cell(gates=1, hidden_gates=0, shapes={"s": ("H", "K"), "y": "H"}, params={"keys": ("V", "K")},
         step_inputs={"token": ()}, dtypes={"token": np.int32})  # fmt: skip
def remembering(x, u, s, *, keys, token):
    key = (token[:, None] == ts.arange(keys.shape[0])).astype(s.dtype) @ keys
    s = 0.9 * s + x[0][:, :, None] * key[:, None, :]
    return s, {"y": ts.tanh((s @ key[:, :, None])[..., 0])}


def test_a_cell_with_a_matrix_state_and_tokens(link):
    w_ih, keys = normal(20, 5) / 4, normal(9, 17) / 4
    run = link(to_c(ts.Stack(remembering, {"weight_ih_l0": w_ih, "keys_l0": keys}), "model", batch=2))
    for steps in (1, 40):
        x, tokens = normal(steps, 2, 5), np.arange(2 * steps, dtype=np.int32).reshape(steps, 2) % 9
        s, y = (first := normal(1, 2, 20, 17))[0].astype(np.float64), []
        for row, key in zip(x @ w_ih.T, keys[tokens], strict=True):
            s = 0.9 * s + np.einsum("bh,bk->bhk", row, key)
            y.append(np.tanh(np.einsum("bhk,bk->bh", s, key)))
        check(run, [x, first, tokens], [np.stack(y), s[None]], steps, tolerance=1e-5)


@ts.cell(gates=0, shapes={"x": ("N", "K"), "h": ("N", "K")}, params={"decay": ("N", "K")})
def averaging(x, u, h, *, decay):
    return decay * h + x


def test_a_cell_whose_input_has_two_axes(link):
    decay, x = normal(3, 5) / 4, normal(7, 2, 3, 5)
    run = link(to_c(ts.Stack(averaging, {"decay_l0": decay}), "model", batch=2))
    y = np.stack([*itertools.accumulate(x.astype(np.float64), lambda h, row: decay * h + row)])
    check(run, [x, None], [y, y[-1:]], len(x))

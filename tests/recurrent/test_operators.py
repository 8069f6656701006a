"""`ts.gru` and `ts.lstm` against PyTorch and the references, and the contracts on their arguments."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence
from torch_loops import random_arguments

import tilestep as ts
from tilestep.ops.recurrent import reference

WEIGHTS = ("w_ih", "w_hh", "b_ih", "b_hh")
each_kind = pytest.mark.parametrize("kind", ["gru", "lstm"])


def arguments(kind, *shape, **options):
    return random_arguments(getattr(ts.cells, kind), *shape, **options)


def run_reference(kind, given, **options):
    states = {name: given[name] for name in ("h0", "c0") if name in given}
    return getattr(reference, kind)(given["x"], *map(given.get, WEIGHTS), **states, **options)


def assert_matches_reference(kind, given, tolerance=1e-12, **options):
    found, expected = getattr(ts, kind)(**given, **options), run_reference(kind, given, **options)
    for value, wanted in zip(found + (found.gates or ()), expected + (expected.gates or ()), strict=True):
        assert value.dtype == given["x"].dtype
        np.testing.assert_allclose(value.astype(np.float64), wanted, rtol=tolerance, atol=tolerance)


def run_torch(kind, given, x=None):
    module = getattr(torch.nn, kind.upper())(given["w_ih"].shape[1], given["w_hh"].shape[1])
    tensors = {name: torch.from_numpy(array) for name, array in given.items()}
    module.to(tensors["x"].dtype).load_state_dict(
        dict(zip(module.state_dict(), map(tensors.get, WEIGHTS), strict=True))
    )
    state = tensors["h0"][None] if kind == "gru" else (tensors["h0"][None], tensors["c0"][None])
    with torch.no_grad():
        y, state = module(tensors["x"] if x is None else x, state)
    return [y.data.numpy(), *(part[0].numpy() for part in ([state] if kind == "gru" else state))]


@each_kind
def test_the_reference_and_the_operator_are_pytorchs_on_packed_rows(kind, backend):
    given = arguments(kind, 6, 4, 3, 5)
    packed = pack_padded_sequence(torch.from_numpy(given["x"]), [6, 4, 4, 1])
    expected, rows = run_torch(kind, given, packed), given | {"x": packed.data.numpy()}
    sizes = packed.batch_sizes.numpy()
    for result in (run_reference(kind, rows, batch_sizes=sizes), getattr(ts, kind)(**rows, batch_sizes=sizes)):
        for value, wanted in zip(result, expected, strict=True):
            np.testing.assert_allclose(value, wanted, atol=1e-12)


@settings(max_examples=25)
@given(st.data())
def test_any_size_and_options(data):
    kind = data.draw(st.sampled_from(["gru", "lstm"]))
    steps, batch = data.draw(st.integers(0, 40)), data.draw(st.sampled_from([0, 1, 2, 7, 65, 130]))
    inputs, hidden = data.draw(st.integers(1, 70)), data.draw(st.integers(1, 150))
    given, rng = arguments(kind, steps, batch, inputs, hidden), np.random.default_rng(hidden)
    for name in data.draw(st.sets(st.sampled_from(["b_ih", "b_hh", "h0", "c0"]))):
        given.pop(name, None)
    choices = {
        "lengths": rng.integers(0, steps + 1, batch),
        "mask": rng.random((steps, batch, hidden)[: rng.integers(2, 4)]) < 0.8,
        "reset": rng.random((steps, batch)) < 0.1,
        "reverse": True,
        "save_gates": True,
    }
    assert_matches_reference(kind, given, **{k: choices[k] for k in data.draw(st.sets(st.sampled_from(list(choices))))})


@each_kind
@pytest.mark.parametrize("scale", [1, 20])
def test_float32_error_is_within_four_times_pytorchs(kind, scale):
    given = arguments(kind, 200, 4, 40, 96, dtype=np.float32)
    given["w_ih"] *= scale
    exact = run_reference(kind, given)
    for ours, theirs, wanted in zip(getattr(ts, kind)(**given), run_torch(kind, given), exact, strict=True):
        assert np.abs(ours - wanted).max() <= 4 * np.abs(theirs - wanted).max() + 1e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(ts.float16, 1e-3), (ts.bfloat16, 8e-3)])
@pytest.mark.parametrize("steps", [1, 30])
def test_sixteen_bit_storage(dtype, tolerance, steps):
    assert_matches_reference("lstm", arguments("lstm", steps, 3, 37, 45, dtype=dtype), tolerance)


@pytest.mark.parametrize("shape", [(30, 3, 5, 40), (2, 3, 5, 35), (1, 16, 5, 40), (40, 1, 5, 200), (9, 1, 1, 18)])
def test_sizes_that_fill_part_of_a_vector(shape):
    assert_matches_reference("lstm", arguments("lstm", *shape, dtype=np.float32), 2e-6)


def test_lstm_options(backend):
    given = arguments("lstm", 9, 3, 4, 6)
    options = {"gate_order": "ijfo", "forget_bias": 1.0, "cell_clip": 0.4, "save_gates": True}
    assert_matches_reference("lstm", given, **options)
    result = ts.lstm(**given, **options)
    assert (result.gates.c.min(), result.gates["c"].max()) == (-0.4, 0.4)
    np.testing.assert_array_equal(result.gates.c[-1], result.c)


def test_each_reversed_row_starts_at_its_own_last_step_whatever_the_padding_holds():
    given, lengths = arguments("gru", 7, 4, 3, 5), [7, 4, 1, 0]
    for row, length in enumerate(lengths):
        given["x"][length:, row] = np.nan
    plan = ts.gru.plan(**given, lengths=lengths, reverse=True)
    inputs = [(given | {"lengths": lengths})[buffer.allocation.name] for buffer in plan.program.inputs]
    y, h = plan(*inputs, workspace=np.full(plan.workspace_bytes, 0xFF, np.uint8))
    for row, length in enumerate(lengths[:3]):
        alone = given | {"x": given["x"][:length, row : row + 1][::-1].copy(), "h0": given["h0"][row : row + 1]}
        wanted_y, wanted_h = run_torch("gru", alone)
        np.testing.assert_allclose(y[:length, row], wanted_y[::-1, 0], atol=1e-12)
        np.testing.assert_allclose(h[row], wanted_h[0], atol=1e-12)
        assert not y[length:, row].any()
    assert not y[:, 3].any() and (h[3] == given["h0"][3]).all()


def test_long_ragged_batches_are_sorted_right():
    lengths = np.random.default_rng(0).integers(0, 700, 9).astype(np.uint16)
    assert_matches_reference("gru", arguments("gru", 700, 9, 3, 5), lengths=lengths, reverse=True)


def test_activations_saturate_and_nan_passes_on():
    given = arguments("lstm", 30, 2, 4, 8, dtype=np.float32)
    given["b_ih"][:], given["c0"][:] = 60, 134
    y, _, c = ts.lstm(**given)
    assert (y == 1).all() and (c == 164).all()
    given["x"][5, 0, 0] = np.nan
    assert np.isnan(ts.lstm(**given).y).any(-1).tolist() == [[step >= 5, False] for step in range(30)]


def test_a_reset_equals_separate_runs():
    given, reset = arguments("gru", 4, 2, 3, 5), np.zeros((4, 2), bool)
    reset[2, 0] = True
    (y, _), pullback = ts.gru.vjp(**given, reset=reset)
    np.testing.assert_allclose(y[2:, :1], ts.gru(given["x"][2:, :1], *map(given.get, WEIGHTS)).y, atol=1e-12)
    crossing = pullback(None, np.ones((2, 5))).x[:2]
    assert not crossing[:, 0].any() and crossing[:, 1].all()


@pytest.mark.parametrize("steps", [2, 30])
def test_weights_are_never_stale(steps):
    given = arguments("gru", steps, 2, 3, 5)
    ts.gru(**given)
    given["b_hh"][2:4], given["w_hh"][0] = 3, -1
    assert_matches_reference("gru", given)


def unaligned(array):
    raw = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    raw[...] = array
    return raw


def in_a_record(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: torch.tensor(a, requires_grad=True),
        lambda a: a.tolist(),
        unaligned,
        in_a_record,
    ],
)
@pytest.mark.parametrize("steps", [2, 30])
def test_arrays_as_they_come(form, steps):
    given = arguments("gru", steps, 2, 3, 5)
    for found, wanted in zip(ts.gru(**{k: form(v) for k, v in given.items()}), ts.gru(**given), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_offsets_past_32_bits():
    given = arguments("gru", 3, 2, 3, 5, dtype=np.float16)
    far = np.empty((3, 1 << 31), np.float16)  # only the pages that are touched take memory
    x, y = far[:, :6].reshape(3, 2, 3), far[:, 6:16].reshape(3, 2, 5)
    x[...] = given["x"]
    found = ts.gru(**given | {"x": x}).y
    np.testing.assert_array_equal(found, ts.gru(**given).y)
    assert ts.gru(**given, out=y).y is y and (y == found).all()


def test_out_may_be_an_input():
    given = arguments("gru", 30, 2, 5, 5)
    expected = ts.gru(**given, reverse=True)
    ts.gru(**given, reverse=True, out=(given["x"], given["h0"]))
    np.testing.assert_array_equal(given["x"], expected.y)
    np.testing.assert_array_equal(given["h0"], expected.h)


def test_a_held_plan_allocates_no_arrays_and_its_workspace_does_not_grow_with_time():
    given = arguments("lstm", 2000, 4, 8, 16)
    plan, longer = ts.lstm.plan(**given), ts.lstm.plan(**arguments("lstm", 200_000, 4, 8, 16))
    assert longer.workspace_bytes == plan.workspace_bytes and "hidden units" in str(plan)
    inputs = [given[buffer.allocation.name] for buffer in plan.program.inputs]
    out, workspace = plan(*inputs), np.empty(plan.workspace_bytes, np.uint8)
    tracemalloc.start()
    plan(*inputs, out=out, workspace=workspace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"h0": np.zeros((4, 1, 1))}, ValueError, r"h0 has shape \(4, 1, 1\); expected \(2, 5\)"),
        ({"x": np.zeros((6, 2, 4))}, ValueError, r"x has shape \(6, 2, 4\); expected \(6, 2, 3\)"),
        ({"x": np.zeros((6, 3))}, ValueError, r"x has shape \(6, 3\); expected \(steps, batch, 3\)"),
        ({"x": np.zeros((6, 2, 3), np.float32)}, TypeError, "x has type float32; expected float64"),
        ({"x": "speech.wav"}, TypeError, "x has type <U10"),
        ({"x": None}, TypeError, "x is None"),
        ({"w_ih": np.zeros((20, 3), int)}, TypeError, "w_ih has type int64"),
        ({"w_ih": np.zeros((3, 20))}, ValueError, r"w_ih has shape \(3, 20\); expected \(4 \* hidden"),
        ({"w_hh": np.zeros((5, 20))}, ValueError, r"w_hh has shape \(5, 20\); expected \(20, 5\)"),
        ({"w_hh": None}, TypeError, "w_hh is missing"),
        ({"b_hh": np.zeros(5)}, ValueError, r"b_hh has shape \(5,\); expected \(20,\)"),
        ({"lengths": [6, 7]}, ValueError, r"lengths\[1\] is 7; expected 0 to 6"),
        ({"lengths": [-1, 2]}, ValueError, r"lengths\[0\] is -1"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths has type float64"),
        ({"lengths": [1]}, ValueError, r"lengths has shape \(1,\); expected \(2,\)"),
        ({"x": np.zeros((5, 3)), "batch_sizes": [2, 1, 2]}, ValueError, r"batch_sizes\[2\] is 2"),
        ({"x": np.zeros((5, 3)), "batch_sizes": [2, 2]}, ValueError, "adds up to 4; expected 5"),
        ({"x": np.zeros((4, 3)), "batch_sizes": [2, 2], "lengths": [2, 2]}, ValueError, "both given"),
        ({"mask": np.ones((2, 6))}, ValueError, r"mask has shape \(2, 6\); expected \(6, 2\) or \(6, 2, 5\)"),
        ({"gate_order": "iffo"}, ValueError, "gate_order is 'iffo'"),
        ({"cell_clip": -1}, ValueError, "cell_clip is -1"),
        ({"out": np.zeros((6, 2, 4))}, ValueError, r"out is float64\[6, 2, 4\]; expected float64\[6, 2, 5\]"),
        ({"out": np.broadcast_to(0.0, (6, 2, 5))}, ValueError, "read-only"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    given = arguments("lstm", 6, 2, 3, 5)
    ts.lstm(**given)
    with pytest.raises(error, match=message):
        ts.lstm(**given | change)


def test_a_held_plan_checks_lengths_itself():
    given = arguments("gru", 6, 2, 3, 5) | {"lengths": np.array([6, 2])}
    plan = ts.gru.plan(**given)
    given["lengths"][1] = 1 << 40
    with pytest.raises(ValueError, match="lengths must lie between"):
        plan(*(given[buffer.allocation.name] for buffer in plan.program.inputs))


def test_out_that_would_lose_a_result_is_refused():
    given = arguments("lstm", 3, 2, 5, 5)
    state = np.zeros((2, 5))
    with pytest.raises(ValueError, match="share memory"):
        ts.lstm(**given, out=(None, state, state))
    with pytest.raises(ValueError, match="share memory"):
        ts.lstm(**given, out=np.lib.stride_tricks.as_strided(state, (3, 2, 5), (0, 40, 8)))
    with pytest.raises(ValueError, match="shares memory with x"):
        ts.lstm.vjp(**given, out=given["x"])
    assert not state.any()
    both = np.zeros((2, 5, 2))
    ts.lstm(**given, out=(None, both[..., 0], both[..., 1]))
    np.testing.assert_array_equal(both, np.stack(ts.lstm(**given)[1:], -1))


@pytest.mark.parametrize(("dtype", "tolerance"), [(ts.float32, 1e-6), (ts.float16, 1e-3)])
@pytest.mark.parametrize("batch", [16, 45, 128])
def test_a_single_step_of_many_rows(backend, dtype, tolerance, batch):
    lengths = np.arange(batch) % 5 > 0
    assert_matches_reference("gru", arguments("gru", 1, batch, 19, 21, dtype=dtype), tolerance, lengths=lengths * 1)


@pytest.mark.parametrize(
    ("shape", "ways"),
    [
        ((26, 1, 150, 190), "read where they lie, and the hidden ones are read"),  # strips, and rows left over
        ((2, 19, 90, 67), "read where they lie, and the hidden ones are read"),
        ((60, 3, 700, 9), "read where they lie, and the hidden ones are packed"),
        ((900, 1, 3, 50), "packed on each call, and the hidden ones are packed"),
    ],
)
def test_each_matrix_is_packed_only_if_that_pays(threads, shape, ways):
    threads(1)
    given = arguments("gru", *shape)
    assert ways in str(ts.gru.plan(**given))
    assert_matches_reference("gru", given)
    assert_matches_reference("gru", given, lengths=np.linspace(shape[0] - 1, 1, shape[1]).astype(int), reverse=True)

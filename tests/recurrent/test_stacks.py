"""Frozen stacks against torch.nn, in floats and in integers."""

import base64
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tilestep as ts
from tilestep.language.definition import leaves
from tilestep.ops.recurrent import reference

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def pair(kind, *sizes, precision=None, **options):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(*sizes, **options).requires_grad_(False)
    shared = {name: options[name] for name in ("batch_first", "nonlinearity") if name in options}
    return module, getattr(ts, kind).from_weights(module.state_dict(), precision=precision, **shared)


def assert_same(found, expected, tolerance=2e-6):
    for value, wanted in zip(leaves(found), leaves(expected), strict=True):
        assert value.shape == wanted.shape
        np.testing.assert_allclose(value, wanted, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"bidirectional": True, "batch_first": True}),
        ("LSTM", {"proj_size": 4, "bidirectional": True}),
        ("GRU", {"bias": False}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_as_torch_nn(kind, options):
    module, stack = pair(kind, 5, 19, 4, **options)
    x = torch.randn(6, 6, 5)
    state = module(x)[1]
    for arguments in [(x,), (x, state), (x[0],)]:
        assert_same(stack(*arguments), module(*arguments))
    lengths = [3, 6, 1, 6, 2, 5]
    y, final = module(pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False), state)
    assert_same(stack(x, state, lengths), (pad_packed_sequence(y, module.batch_first)[0], final))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_streaming_equals_one_call(kind, backend):
    _, stack = pair(kind, 3, 8, 2)
    x, state, pieces = np.random.default_rng(0).standard_normal((9, 1, 3), np.float32), None, []
    for piece in np.split(x, [1, 2, 3, 3, 7]):
        y, state = stack(piece, state)
        pieces.append(y)
    assert_same((np.concatenate(pieces), state), stack(x))


def test_state_is_updated_in_place_through_out():
    _, stack = pair("LSTM", 3, 8, 2)
    x = np.ones((2, 1, 3), np.float32)
    y, state = stack(x)
    expected = stack(x, state)
    found = stack(x, state, out=(y, state))
    assert all(a is b for a, b in zip(leaves(found), leaves((y, state)), strict=True))
    assert_same(found, expected, 0)


@pytest.mark.parametrize("precision", [None, "int16"])
def test_a_stack_owns_its_weights_and_pickles(precision):
    module, stack = pair("LSTM", 40, 33, precision=precision, batch_first=True)
    x = torch.randn(2, 3, 40)
    expected = stack(x)
    module.weight_hh_l0.zero_()
    for twin in (stack, pickle.loads(pickle.dumps(stack)), copy.deepcopy(stack)):
        assert type(twin) is ts.LSTM
        assert_same(twin(x), expected, 0)


def test_calls_from_many_threads_give_the_same_bits():
    _, stack = pair("LSTM", 16, 256)
    inputs = [torch.randn(50 + i % 3, 1, 16).numpy() for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(stack, inputs)), [stack(x) for x in inputs], 0)


def test_lengths_are_read_and_checked_on_every_call():
    _, stack = pair("GRU", 4, 8)
    x, lengths = np.ones((5, 2, 4), np.float32), np.array([5, 2])
    stack(x, None, lengths)
    lengths[:] = 1, 4
    assert stack(x, None, lengths)[0].any(-1).sum(0).tolist() == [1, 4]
    lengths[1] = 6
    with pytest.raises(ValueError, match=r"lengths\[1\] is 6"):
        stack(x, None, lengths)


def test_a_wrong_state_is_named_even_after_a_right_one():
    _, stack = pair("LSTM", 4, 8, 3)
    x = np.zeros((5, 10, 4), np.float32)
    h, c = stack(x, stack(x)[1])[1]
    with pytest.raises(ValueError, match=r"h0 has shape \(4, 1, 1\); expected \(3, 10, 8\)"):
        stack(x, (np.zeros((4, 1, 1), np.float32), c))
    for state in (h, (h,), (h, c, x)):
        with pytest.raises(TypeError, match=r"expected a tuple \(h, c\)"):
            stack(x, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_hh_l1": None}, "weight_hh_l1 is missing"),
        ({"bias_ih_l1": None}, "one of bias_ih_l0 and bias_ih_l1"),
        ({"weight_ih_l1": torch.zeros(24, 5)}, r"weight_ih_l1 has shape \(24, 5\); expected \(24, 8\)"),
        ({"gain_l0": torch.zeros(8)}, "weights has 'gain_l0'"),
    ],
)
def test_wrong_weights_are_named(change, message):
    weights = {k: v for k, v in (torch.nn.GRU(4, 8, 2).state_dict() | change).items() if v is not None}
    with pytest.raises((ValueError, TypeError), match=message):
        ts.Stack(ts.cells.gru, weights)


def relative_error(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize(("precision", "bound"), [("int16", 1e-3), ("int8", 3e-2)])
def test_integer_products_are_close(precision, bound, backend):
    module, stack = pair("GRU", 71, 67, precision=precision, bidirectional=True)
    x = torch.randn(5, 3, 71)
    assert 1e-6 < relative_error(stack(x)[0], module(x)[0]) < bound


@pytest.mark.parametrize(("precision", "bound"), [("int16", 2e-3), ("int8", 1e-2)])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
def test_integer_products_cannot_overflow(precision, bound, size):
    """Inputs that line up with a row of weights make the largest sums there are."""
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), 4096)
    rows = np.stack([np.ones(4096, np.float32), signs, np.eye(1, 4096, dtype=np.float32)[0], 0 * signs])
    weights = {"weight_ih_l0": rows, "weight_hh_l0": np.zeros((4, 4), np.float32)}
    x = np.concatenate([rows, -rows])[None] * np.float32(size)
    y, _ = ts.RNN.from_weights(weights, nonlinearity="relu", precision=precision)(x)
    expected = np.maximum(x.astype(np.float64) @ rows.T, 0)
    assert np.abs(y - expected).max() < bound * expected.max()


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_integer_products_pass_nan_on(precision):
    _, stack = pair("GRU", 71, 67, precision=precision, bidirectional=True)
    x = np.ones((5, 3, 71), np.float32)
    x[0, 1, 9] = np.nan
    assert np.isnan(stack(x)[1][0]).all(-1).tolist() == [False, True, False]


# An LSTM with one unit, batch_first and forget_bias=1, as the first release pickled it. It must always open.
FORMAT_1 = """
gASVuwEAAAAAAACMF3RpbGVzdGVwLndlaWdodHMuc3RhY2tzlIwETFNUTZSTlCmBlH2UKIwGZm9ybWF0lEsBjARjZWxslIwadGlsZXN0ZXAub3BzLnJl
Y3VycmVudC5hcGmUjAVfZmluZJSTlIwcdGlsZXN0ZXAub3BzLnJlY3VycmVudC5jZWxsc5SMBGxzdG2UfZSMC2ZvcmdldF9iaWFzlEc/8AAAAAAAAHOH
lFKUjAd3ZWlnaHRzlH2UKIwMd2VpZ2h0X2loX2wwlIwWbnVtcHkuX2NvcmUubXVsdGlhcnJheZSMDF9yZWNvbnN0cnVjdJSTlIwFbnVtcHmUjAduZGFy
cmF5lJOUSwCFlEMBYpSHlFKUKEsBSwRLAYaUaBaMBWR0eXBllJOUjAJmNJSJiIeUUpQoSwOMATyUTk5OSv////9K/////0sAdJRiiUMQAACAPgAAAD8A
AEA/AACAP5R0lGKMDHdlaWdodF9oaF9sMJRoFWgYSwCFlGgah5RSlChLAUsESwGGlGgiiUMQAACAPwAAQD8AAAA/AACAPpR0lGJ1jAtiYXRjaF9maXJz
dJSIjAlwcmVjaXNpb26UTnViLg==
"""


def test_a_pickle_of_format_1_opens():
    stack = pickle.loads(base64.b64decode(FORMAT_1))
    w_ih, x = np.float32([[0.25], [0.5], [0.75], [1]]), np.ones((1, 3, 1), np.float32)
    expected = reference.lstm(x.swapaxes(0, 1), w_ih, w_ih[::-1], forget_bias=1.0).y.swapaxes(0, 1)
    assert_same(stack(x)[0], expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_changing_lengths_share_a_program(batch_first):
    module, stack = pair("GRU", 3, 5, 3, batch_first=batch_first, bidirectional=True)
    for steps in (40, 50, 45, 32, 63, 33, 64, 57):
        x = torch.randn((2, steps, 3) if batch_first else (steps, 2, 3))
        assert_same(stack(x), module(x))
    assert "program" not in vars(stack.plan(x)) and "[57, " in str(stack.plan(x)).replace("[2, ", "[")
    with pytest.raises(ValueError, match=r"out is float32\[3\]"):
        stack(x, out=np.zeros(3, np.float32))


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 2), (np.float32, 3), (np.float32, 16), (np.float16, 2)])
def test_a_pipeline_of_layers_gives_the_bits_of_one_thread(threads, dtype, count):
    module, _ = pair("LSTM", 3, 18, 4)
    stack = ts.LSTM.from_weights({name: value.numpy().astype(dtype) for name, value in module.state_dict().items()})
    rng = np.random.default_rng(0)
    for steps in (700, 650, 601):
        x, h, c = (rng.standard_normal(shape).astype(dtype) for shape in [(steps, 1, 3), (4, 1, 18), (4, 1, 18)])
        threads(1)
        expected = stack(x, (h, c), [steps - 90])
        threads(count)
        assert "pipeline" in str(stack.plan(x, (h, c), [steps - 90]))
        assert_same(stack(x, (h, c), [steps - 90]), expected, tolerance=0)


def test_a_pipeline_of_layers_is_torch_nn(backend, threads):
    threads(2)
    module, stack = pair("GRU", 3, 40, 3)
    x = torch.randn(130, 1, 3)
    assert "pipeline" in str(stack.plan(x))
    assert_same(stack(x), module(x))

"""`accelerate(frozen=True)`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch_twins import flat

import tilestep as ts
import tilestep.torch as tt


class Decoder(nn.Module):
    """Its loop stays in Python."""

    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.GRU(4, 8, batch_first=True), nn.LSTMCell(16, 8)

    def forward(self, x):
        memory, state = self.encoder(x)[0], (torch.zeros(len(x), 8),) * 2
        for _ in range(3):
            attention = torch.softmax(memory @ state[0][..., None], 1)
            state = self.cell(torch.cat([(attention * memory).sum(1), state[0]], 1), state)
        return state


@pytest.fixture
def x():
    return torch.randn(2, 5, 4)


def test_it_and_its_copies_match_and_hold_their_own_weights(x, launches):
    plain = Decoder()
    frozen, expected = tt.accelerate(copy.deepcopy(plain), frozen=True), plain(x)
    assert all(entry.reason.endswith("frozen") for entry in tt.report(frozen))
    for model in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), frozen):
        torch.testing.assert_close(model(x), expected)
        model.cell.weight_hh.data.zero_()
        with torch.no_grad():
            torch.testing.assert_close(model(x), expected)
    assert set(launches) == {"inference"}


def test_weights_that_pytorch_changed_are_packed_again(x):
    frozen, other = tt.accelerate(Decoder(), frozen=True), Decoder()
    with torch.no_grad():
        frozen(x), frozen.load_state_dict(other.state_dict())
        torch.testing.assert_close(frozen(x), other(x))
        frozen.cell.bias_hh = other.cell.bias_hh = nn.Parameter(torch.ones(32))
        torch.testing.assert_close(frozen(x), other(x))
        with ts.interpreted():
            torch.testing.assert_close(frozen.encoder.double()(x.double()), other.encoder.double()(x.double()))


def test_it_refuses_to_train_until_it_is_thawed(x):
    model = tt.accelerate(Decoder(), frozen=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot be trained"):
            model(x)[0].sum().backward()
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model.train()(x)
    with ts.interpreted():
        tt.accelerate(model)(x)[0].sum().backward()
    assert model.encoder.weight_hh_l0.grad.any()


@pytest.mark.parametrize(
    "build", [lambda: nn.LSTMCell(128, 128), lambda: tt.Recurrent(ts.cells.peephole_lstm, 128, 128)]
)
def test_integer_products(build):
    plain, x = build(), torch.randn(3, 128)
    with torch.no_grad(), ts.interpreted():
        found, expected = flat(tt.accelerate(copy.deepcopy(plain), True, "int8")(x)), flat(plain(x))
    assert 1e-5 < (found[0] - expected[0]).abs().max() < 0.02


def test_a_refusal_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.GRU(4, 8), nn.GRU(8, 8).double())
    for options, message in [
        ({"precision": "int8"}, "needs frozen=True"),
        ({"frozen": True, "precision": "int4"}, "expected 'int16'"),
        ({"frozen": True, "precision": "int8"}, "float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            tt.accelerate(model, **options)
    assert model[0].training and not any(entry.taken for entry in tt.report(model))


def test_a_model_that_was_made_in_inference_mode_is_packed_again(x):
    with torch.inference_mode():
        frozen, other = tt.accelerate(Decoder(), frozen=True), Decoder()
        frozen(x), frozen.load_state_dict(other.state_dict())
        torch.testing.assert_close(frozen(x), other(x))
    assert b"tilestep.torch." not in pickle.dumps(frozen)

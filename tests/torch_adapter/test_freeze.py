"""`freeze`, against the module itself. Exporting is slow, so each model covers much."""

import copy
import ctypes
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import tilestep as ts
import tilestep.torch as tt
from tilestep.export import to_c


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU())
        self.lstm = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, dropout=0.5, proj_size=2)
        self.own, self.cell = tt.Recurrent(ts.cells.min_gru, 4, 8, batch_first=True), nn.RNNCell(8, 3)

    def forward(self, x, lengths, state, scale):
        y, _ = self.lstm(self.front(x.transpose(1, 2)).transpose(1, 2))
        y, _ = self.own(y, lengths=lengths)
        h = self.cell(y.mean(1), state["h"])
        return {"tags": tt.repeat_interleave(y * scale, 2, 2).log_softmax(2), "state": (h, None, h)}


def inputs(batch, steps):
    return torch.randn(batch, steps, 4), torch.randint(steps + 1, (batch,)), {"h": torch.randn(batch, 3)}, 2.0


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model, batch = Tagger(), {0: Dim("batch")}
    shapes = batch | {1: Dim("steps", max=50)}, batch, {"h": batch}, None
    frozen = tt.freeze(model, inputs(2, 5), dynamic_shapes=shapes)
    assert model.front[2].training and not tt.report(model)[0].taken
    plain = copy.deepcopy(model).eval().requires_grad_(False)
    nn.init.zeros_(model.lstm.weight_hh_l0), nn.init.zeros_(model.front[0].weight)  # it has a copy of its own
    return plain, frozen


def test_one_native_call_for_any_free_size(pair, launches):
    plain, frozen = pair
    for sizes in [(2, 5), (2, 5), (1, 9)]:
        x, lengths, state, scale = inputs(*sizes)
        with ts.interpreted():
            expected = plain(x, lengths, state, scale)
        launches.clear()
        torch.testing.assert_close(frozen(x, lengths, scale=scale, state=state), expected)
        assert launches == ["inference"]


def test_wrong_calls_are_named(pair):
    x, lengths, state, scale = inputs(2, 5)
    for arguments, error, message in [
        ((x[..., :3], lengths, state, scale), ValueError, r"x has shape \(2, 5, 3\).*\('batch', 'steps', 4\)"),
        ((x.double(), lengths, state, scale), TypeError, "x has type torch.float64"),
        ((x, lengths[:1], state, scale), ValueError, "not among those"),
        (inputs(2, 51), ValueError, "<= 50"),
        ((x, lengths, state, 3.0), TypeError, "3.0.*frozen for.*2.0"),
        ((x, lengths + 6, state, scale), ValueError, "lengths"),
    ]:
        with pytest.raises(error, match=message):
            pair[1](*arguments)
    with pytest.raises(RuntimeError, match="cannot be trained"):
        pair[1](x.requires_grad_(), lengths, state, scale)["tags"].sum().backward()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(pair[1])


def test_inside_a_compiled_function(pair):
    arguments = inputs(2, 5)
    compiled = torch.compile(lambda: pair[1](*arguments)["tags"] + 1, backend="eager")
    torch.testing.assert_close(compiled(), pair[1](*arguments)["tags"] + 1)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it links with gcc")
def test_exported_to_c(pair, tmp_path):
    _, object_file = to_c(pair[1], "tagger", sizes={"batch": 2, "steps": 5}).save(tmp_path)
    subprocess.run(["gcc", "-shared", object_file, "-o", tmp_path / "tagger.so"], check=True)
    x, lengths, state, scale = inputs(2, 5)
    tags, (h, again), workspace = torch.empty(2, 5, 16), torch.empty(2, 2, 3), torch.empty(1 << 20, dtype=torch.uint8)
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, lengths, state["h"], tags, h, again, workspace)]
    assert ctypes.CDLL(tmp_path / "tagger.so").tagger_run(*addresses, ctypes.c_size_t(len(workspace))) == 0
    torch.testing.assert_close({"tags": tags, "state": (h, None, again)}, pair[1](x, lengths, state, scale))


class Stateful(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.last = how, torch.zeros(3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if self.how == "last":
            self.last = x = x + self.last
        return self.total.add_(x) * 1 if self.how == "total" else x.outer(x).det()


@pytest.mark.parametrize(
    ("how", "message"), [("last", "changes.*last"), ("total", "changes total"), ("det", "no Det operator")]
)
def test_what_cannot_be_frozen_is_refused_at_once(how, message):
    with pytest.raises(ValueError, match=message):
        tt.freeze(Stateful(how), torch.ones(3))


def test_an_embedding_refuses_what_pytorchs_does():
    model, words = nn.Embedding(5, 4, padding_idx=0), torch.tensor([[0, 4, 2]])
    frozen = tt.freeze(model, words)
    assert torch.equal(frozen(words), model(words))
    for wrong in (words - 1, words + 1):
        with pytest.raises(IndexError):
            frozen(wrong)

"""A trained speaker encoder, whose weights reach 61."""

import copy
import io
import subprocess
import sys
import zipfile

import torch
from torch import nn

import tilestep.torch as tt


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)

    def forward(self, mels):
        return nn.functional.normalize(self.linear(self.lstm(mels)[1][0][-1]).relu())


def test_the_embeddings_are_the_same(tmp_path, launches):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", tmp_path]
    subprocess.run([*download, "Resemblyzer==0.1.4"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        weights = torch.load(io.BytesIO(wheel.read("resemblyzer/pretrained.pt")), "cpu")["model_state"]
    model = Encoder()
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    mels = (torch.randn(4, 160, 1) + torch.randn(4, 160, 40) - torch.linspace(3, 9, 40)).exp()  # falling, like speech
    with torch.no_grad():
        exact, before = copy.deepcopy(model).double()(mels.double()), model(mels)
        after = tt.accelerate(model)(mels)
    assert launches == ["inference"]
    assert (after - exact).abs().max() <= 4 * (before - exact).abs().max() + 1e-6

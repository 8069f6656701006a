"""A user's own definitions, and how the files in recurrent/stored were made: by `store()`, under the first release."""

import pickle
from pathlib import Path

import numpy as np
import torch

import tilestep as ts
import tilestep.torch as tt

FOLDER = Path(__file__).parent / "recurrent" / "stored"


@ts.cell(gates=1, params={"leak": "H"})
def leaky(x, u, h, *, leak, scale=1.0):
    return leak * h + scale * ts.tanh(x[0] + u[0])


class Tagger(torch.nn.GRU):
    pass


def _stacks():
    def weights(kind, **options):
        return {name: array.numpy() for name, array in kind(3, 4, **options).state_dict().items()}

    nn, keras = torch.nn, {"activation": "relu", "recurrent_activation": "hard_sigmoid"}
    return {
        "lstm": ts.LSTM.from_weights(weights(nn.LSTM, num_layers=2, bidirectional=True), batch_first=True),
        "options": ts.LSTM.from_weights(weights(nn.LSTM), gate_order="ijfo", forget_bias=1.0, cell_clip=0.2),
        "projected": ts.LSTM.from_weights(weights(nn.LSTM, proj_size=2), precision="int16"),
        "keras_lstm": ts.LSTM.from_weights(weights(nn.LSTM), recurrent_activation="keras2_hard_sigmoid"),
        "keras_gru": ts.GRU.from_weights(weights(nn.GRU), **keras),
        "keras_reset_before_gru": ts.GRU.from_weights(weights(nn.GRU), reset_after=False, **keras),
        "keras_rnn": ts.RNN.from_weights(weights(nn.RNN), nonlinearity="linear"),
        "own": ts.Stack(leaky.with_options(scale=2.0), weights(nn.RNN) | {"leak_l0": np.full(4, 0.5, np.float32)}),
    }


def _modules():
    return {
        "lstm": tt.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        "subclass": tt.accelerate(Tagger(3, 4)),
        "step": tt.GRUCell(3, 4),
        "library": tt.Recurrent(ts.cells.elman.with_options(nonlinearity="relu"), 3, 4),
        "own": tt.Recurrent(leaky, 3, 4),
    }


def store():
    torch.manual_seed(0)
    x, stacks, modules = torch.randn(5, 2, 3), _stacks(), _modules()
    results = {name: stack(x.numpy())[0] for name, stack in stacks.items()}
    (FOLDER / "stacks.pickle").write_bytes(pickle.dumps((x.numpy(), stacks, results)))
    inputs = {name: x[0] if name == "step" else x for name in modules}
    results = {name: module(inputs[name])[0].detach() for name, module in modules.items()}
    torch.save((inputs, modules, results), FOLDER / "modules.pt")
    for name in ("lstm", "step", "library", "own"):
        program = torch.export.export(modules[name], (inputs[name].clone(),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, FOLDER / f"{name}.pt2")

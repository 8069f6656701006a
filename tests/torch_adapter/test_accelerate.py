import abc
import copy
import inspect
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch_twins import HAS_TORCHSCRIPT, Doubled, assert_same, twins

import tilestep.torch as tt


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.ModuleDict({"rnn": Doubled(4, 8)}), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.inner.rnn(x)[0])


def test_parameters_hooks_and_forward_are_kept(launches):
    model, calls = Model(), []
    before, parameters = copy.deepcopy(model), list(model.parameters())
    model.inner.rnn.register_forward_hook(lambda *_: calls.append(1))
    assert tt.accelerate(tt.accelerate(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert isinstance(model.inner.rnn, Doubled) and repr(model) == repr(before)
    assert_same(before, model, torch.randn(5, 3, 4))
    assert calls == [1] and launches == ["forward", "backward"]


@pytest.mark.parametrize("build", [Model, lambda: nn.GRU(4, 8)])
def test_copies_stay_accelerated(build, launches):
    before, file = build(), io.BytesIO()
    model = tt.accelerate(copy.deepcopy(before))
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=False)):
        assert_same(before, twin, torch.randn(5, 3, 4))
    assert launches == ["forward", "backward"] * 3


@pytest.mark.parametrize("early", [False, True])
def test_parametrisations_and_pruning(early, launches):
    def build(ours):
        torch.manual_seed(0)
        module = tt.accelerate(nn.GRU(4, 8)) if ours and early else nn.GRU(4, 8)
        prune.l1_unstructured(parametrizations.weight_norm(module, "weight_hh_l0"), "weight_ih_l0", 0.5)
        return tt.accelerate(module) if ours else module

    theirs, ours, x = build(False), build(True), torch.randn(5, 3, 4)
    assert_same(theirs, ours, x)
    for module in (theirs, ours):
        parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert_same(theirs, ours, x)
    assert type(ours) is nn.GRU and launches == ["forward", "backward"] * 2


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch cannot script")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_report():
    parts = {"plain": nn.LSTMCell(4, 8), "own": Doubled(4, 8), "patched": nn.GRU(4, 8), "linear": nn.Linear(1, 1)}
    parts |= {"script": torch.jit.script(nn.RNN(4, 8)), "meta": nn.GRU(4, 8, device="meta")}
    model = nn.ModuleDict(parts)
    model.patched.forward = print
    assert not any(entry.taken for entry in tt.report(model))
    entries = tt.report(tt.accelerate(model))
    expected = {"plain": "runs on", "own": "own forward", "patched": "instance", "script": "Script", "meta": "on meta"}
    assert [entry.name for entry in entries] == list(expected)
    assert all(expected[entry.name] in entry.reason for entry in entries)
    assert [entry.name for entry in entries if not entry.taken] == ["patched", "script"]


TRAIN = """
import sys, torch, tilestep.torch
from torch.nn.parallel import DistributedDataParallel

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
weights, batches = torch.load(f"{folder}/given.pt")
model = tilestep.torch.accelerate(torch.nn.GRU(4, 8))
model.load_state_dict(weights)
wrapped, optimiser = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.5)
for x in batches:
    optimiser.zero_grad()
    wrapped(x.chunk(2, 1)[rank].contiguous())[0].square().mean().backward()
    optimiser.step()
torch.save(model.state_dict(), f"{folder}/{rank}.pt")
del wrapped  # or the group may deadlock as it ends
torch.distributed.destroy_process_group()
"""


def test_two_processes_train_as_one(tmp_path):
    model, batches = nn.GRU(4, 8), torch.randn(3, 5, 6, 4)
    torch.save((model.state_dict(), batches), tmp_path / "given.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [subprocess.Popen([sys.executable, "-c", TRAIN, rank, tmp_path], env=environment) for rank in "01"]
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for x in batches:
        optimiser.zero_grad()
        model(x)[0].square().mean().backward()
        optimiser.step()
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())


def test_a_wrapper_with_the_name_of_a_recurrent_module_is_not_reported():
    wrapper, by_hand = (type("LSTM", (nn.Sequential,), {})(part) for part in (nn.LSTM(4, 8), nn.Linear(4, 8)))
    entries = tt.report(tt.accelerate(nn.Sequential(wrapper, by_hand)))
    assert [(entry.name, entry.taken) for entry in entries] == [("0.0", True), ("1", False)]


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_fx_records_one_call(kind, launches):
    theirs, x = nn.Sequential(getattr(nn, kind)(4, 8)), torch.randn(5, 4)
    theirs[0].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    ours = tt.accelerate(copy.deepcopy(theirs))
    traced = torch.fx.symbolic_trace(ours)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert_same(theirs, traced, x)
    assert launches == ["forward", "backward"]


def test_a_replica_runs_on_its_own_weights(launches):
    (theirs, ours), x = twins("GRU", 4, 8), torch.randn(5, 3, 4)
    replica = ours._replicate_for_data_parallel()
    with torch.no_grad():
        for name, weight in theirs.named_parameters():
            setattr(replica, name, weight.neg_().clone())
        torch.testing.assert_close(replica(x), theirs(x))
        ours._flat_weights = list(theirs.parameters())  # as code for meta-learning does
        torch.testing.assert_close(ours(x), theirs(x))
    assert launches


def test_a_subclass_of_a_drop_in_keeps_its_class(launches):
    class Own(tt.GRU, abc.ABC):
        pass

    own = Own(4, 8)
    own(torch.randn(5, 3, 4))
    assert type(copy.deepcopy(own)) is Own and isinstance(own, tt.GRU) and launches == ["forward"]
    assert isinstance(tt.GRU(4, 8), tt.GRU) and not isinstance(tt.GRU(4, 8), Own | tt.LSTM)
    assert not isinstance(nn.GRU(4, 8), tt.GRU) and isinstance(nn.utils.skip_init(tt.GRUCell, 4, 8), tt.GRUCell)


def test_install_reaches_modules_old_and_new(launches):
    old, x = Model(), torch.randn(5, 3, 4)
    expected, kept = old(x), tt.GRU(4, 8)
    try:
        tt.install()
        stored = pickle.dumps(old)
        torch.testing.assert_close([old(x), pickle.loads(stored)(x)], [expected] * 2)
        assert launches == ["forward"] * 2 and tt.report(nn.LSTMCell(4, 8))[0].taken and b"tilestep" not in stored
    finally:
        tt.uninstall()
    old(x), kept(x)
    assert launches == ["forward"] * 3


def test_torch_nn_is_untouched_until_asked_and_after_uninstall():
    script = """if True:
        import sys, torch
        before = torch.nn.LSTM.forward
        import tilestep.torch as tt
        assert torch.nn.LSTM.forward is before and "torch._dynamo" not in sys.modules
        tt.install(), tt.install(), tt.uninstall(), tt.uninstall()
        assert torch.nn.LSTM.forward is before

        x = torch.ones(2, 1, 4, device="meta")
        ours, plain = tt.GRU(4, 8, device="meta"), torch.nn.GRU(4, 8, device="meta")
        torch.compile(lambda x: x + ours.bias_ih_l0[0], fullgraph=True, backend="eager")(x)
        print("ours is admitted")
        torch.compile(lambda x: plain(x), fullgraph=True, backend="eager")(x)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ours is admitted" in result.stdout and "does not support RNN" in result.stderr, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_small_calls_between_pytorchs_own_start_no_threads():
    """OpenMP ends the threads that a smaller team leaves out, and starts them again for the next full one."""
    script = """if True:
        import os, torch, tilestep as ts, tilestep.torch as tt
        torch.set_num_threads(8), ts.set_num_threads(2)
        module, x, large, seen = tt.GRU(8, 8, bidirectional=True), torch.ones(3000, 1, 8), torch.ones(1 << 20), []
        with torch.no_grad():
            for _ in range(20):
                module(x), large.exp()
                seen.append(set(os.listdir("/proc/self/task")))
        assert set.union(*seen) == seen[0], len(set.union(*seen) - seen[0])
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_patches_of_torch_nn_are_kept():
    script = """if True:
        import functools, torch, tilestep.torch as tt
        from unittest import mock
        from torch import nn

        seen, own, x = [], nn.GRU.forward, torch.ones(2, 1, 4, device="meta")
        theirs = functools.partialmethod(lambda *arguments: seen.append(1) or own(*arguments))
        with mock.patch.object(nn.GRU, "forward", theirs):
            module = tt.accelerate(nn.GRU(4, 8, device="meta"))
            tt.install(), module(x), tt.uninstall()
            assert seen == [1] and "another package" in tt.report(module)[0].reason
        assert tt.report(tt.accelerate(module))[0].taken and nn.GRU.forward is not own
        nn.GRU.forward = own  # as one that had kept it would, to undo its patch
        assert not tt.report(module)[0].taken and tt.report(tt.accelerate(module))[0].taken
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_modules_that_were_not_asked_for_are_unharmed(launches):
    class Borrower(nn.RNNCellBase):
        forward = type(tt.GRUCell(4, 8)).forward

    plain, x = nn.GRUCell(4, 8), torch.randn(3, 4)
    borrower = Borrower(4, 8, True, num_chunks=3)
    borrower.load_state_dict(plain.state_dict())
    assert torch.equal(borrower(x), plain(input=x, hx=None)) and not launches
    assert inspect.getfullargspec(plain.forward).args == ["self", "input", "hx"]
    with pytest.raises(TypeError, match="unexpected keyword argument 'reset'"):
        plain(x, reset=torch.ones(3))


def test_no_reset_may_be_spelt_out_where_pytorch_runs_the_call():
    module, x = tt.LSTM(4, 8, device="meta"), torch.ones(5, 3, 4, device="meta")
    assert module(x, reset=None)[0].shape == (5, 3, 8)
    with pytest.raises(TypeError, match="expected two tensors"):
        module(x, x, reset=x[..., 0])


def test_a_parametrisation_with_a_state_advances_as_in_pytorch():
    def build():
        torch.manual_seed(0)
        return parametrizations.spectral_norm(nn.GRU(4, 8), "weight_hh_l0")

    theirs, ours = build(), tt.accelerate(build())
    assert_same(theirs, ours, torch.randn(5, 3, 4))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

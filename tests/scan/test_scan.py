"""`tilestep.torch.scan` means what the loop means, whatever the step does and whatever changes between calls."""

import argparse
import copy
import cProfile
import functools
import gc
import io
import itertools
import math
import os
import pstats
import random
import sys
import types
import warnings
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scan_checks import assert_all_close, assert_like_loop, outputs_and_gradients
from torch import nn

import tilestep as ts
import tilestep.torch as tt
from tilestep.bench.scans_torch import loop
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.program import Program
from tilestep.torch.scan import function

pytestmark = pytest.mark.filterwarnings("error:scan runs")
SCALE = 0.5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def probes(monkeypatch):
    """Grows with each call that runs the step in Python to record it."""
    calls, probe = [], function.probe
    monkeypatch.setattr(function, "probe", lambda *args: calls.append(1) or probe(*args))
    return calls


class Elman(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4 + 6, 6), nn.Identity()

    def step(self, h, x):
        h = self.norm(torch.tanh(self.linear(torch.cat([x, h], 1))))
        return h, h

    def forward(self, scan, x):
        return scan(self.step, x.new_zeros(x.shape[1], 6), x)[1]


class Bound(Elman):
    def forward(self, x):
        return super().forward(tt.scan, x)


def decay(h, x):
    h = SCALE * h + x
    return h, h


def assert_same(step, carry, xs, **options):
    torch.testing.assert_close(tt.scan(step, carry, xs, **options), loop(step, carry, xs, **options))


def test_nests_of_any_type_and_reverse():
    class Count(NamedTuple):
        total: torch.Tensor
        seen: torch.Tensor

    def step(carry, x):
        count = Count(carry["count"].total + x[0], carry["count"].seen | (x[0] > 2))
        return {"count": count, "label": carry["label"]}, [count.total, None]

    carry = {"count": Count(torch.tensor(0), torch.tensor(False)), "label": "sum"}
    last, ys = tt.scan(step, carry, (torch.arange(4), None), reverse=True)
    assert last == {"count": Count(6, True), "label": "sum"}
    assert [ys[0].tolist(), ys[1]] == [[6, 6, 5, 3], None]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_short_sequences(steps):
    last, ys = tt.scan(decay, torch.ones(3), torch.zeros(steps, 3))
    assert last.tolist() == [SCALE**steps] * 3
    assert ys.shape == (steps, 3)


def test_an_empty_batch_has_gradients():
    assert_like_loop(Elman(), torch.zeros(5, 0, 4))


@pytest.mark.parametrize("first", [0.0, torch.zeros(1), torch.zeros(3, dtype=torch.int64)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_carry_may_take_its_form_at_the_first_step(first, reverse):
    xs = torch.randn(5, 3)
    last, ys = loop(decay, first, xs.flip(0) if reverse else xs)
    torch.testing.assert_close(tt.scan(decay, first, xs, reverse=reverse), (last, ys.flip(0) if reverse else ys))


def test_an_early_end_with_gradients():
    xs = torch.ones(50, 3, requires_grad=True)
    ours, theirs = (scan(decay, torch.zeros(3), xs, until=lambda h: h.sum() > 5.5) for scan in (tt.scan, loop))
    assert len(ours[1]) == 4
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*[torch.autograd.grad(ys.sum(), xs) for _, ys in (ours, theirs)])


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_reset_are_as_for_a_cell(reverse):
    cell, x, h = nn.RNNCell(4, 6), torch.randn(5, 3, 4), torch.randn(3, 6)
    lengths, reset = torch.tensor([5, 0, 3]), torch.rand(5, 3) < 0.3
    x[3:, 2] = torch.nan
    weights = [weight.detach().numpy() for weight in cell.parameters()]
    options = {"lengths": lengths.numpy(), "reset": reset.numpy(), "reverse": reverse}
    y, last = ts.cells.elman(x.numpy(), *weights, state=h.numpy(), **options)
    found = tt.scan(lambda h, x: (cell(x, h),) * 2, h, x, lengths=lengths, reset=reset, reverse=reverse)
    assert_all_close(found, [torch.tensor(last), torch.tensor(y)])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(found[1].sum(), cell.parameters()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"xs": None}, ValueError, "give xs, or the number of steps"),
        ({"length": 4}, ValueError, r"must agree on a number of steps, but they give \[5, 4\]"),
        ({"xs": [1, 2]}, TypeError, "xs holds a int"),
        ({"lengths": [1, 2, 9]}, ValueError, "lengths run from 1 to 9; expected 0 to 5"),
        ({"lengths": [1, 2]}, ValueError, "lengths and reset are for 2 rows"),
        ({"step": lambda h, x: h + x}, TypeError, r"step must return \(carry, y\)"),
        ({"xs": torch.zeros(5, 2)}, RuntimeError, "The size of tensor a"),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        tt.scan(**{"step": decay, "carry": torch.zeros(3), "xs": torch.zeros(5, 3)} | arguments)


@pytest.mark.parametrize("token", [7, -1])
def test_a_bad_token_at_a_late_step_raises(token):
    embedding = nn.Embedding(7, 3)
    with pytest.raises(IndexError), torch.no_grad():
        tt.scan(lambda h, x: decay(h, embedding(x)), torch.zeros(3), torch.tensor([1, 2, 3, token]))


def test_whatever_the_step_closes_over_is_read_on_every_call(monkeypatch, probes):
    model, x, settings = Elman(), torch.randn(5, 3, 4), {"gain": np.ones(1)}

    class Options:
        is_negated = False

    def forward(scan):
        bias = x.mean()  # a new tensor each time

        def step(h, x):
            h, y = model.step(h * SCALE, x * float(settings["gain"][0]) + bias)
            return h, -y if Options.is_negated else y

        return scan(step, torch.zeros(3, 6), x)

    changes = [
        lambda: model.linear.weight.data.mul_(2),
        lambda: setattr(model.linear, "bias", nn.Parameter(torch.ones(6))),
        lambda: x.add_(1),
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.25),
        lambda: settings["gain"].fill(3),
        lambda: setattr(Options, "is_negated", True),
        lambda: setattr(model, "norm", nn.Hardtanh(-0.5, 0.5)),
        lambda: setattr(model.norm, "max_val", 0.1),
        lambda: model.linear.register_forward_hook(lambda module, args, y: y + 1),
        lambda: monkeypatch.setattr(Elman, "step", lambda self, h, x: (h + x.sum(), h)),
    ]
    with torch.no_grad():
        forward(tt.scan)
        for number, change in enumerate(changes):
            change()
            torch.testing.assert_close(forward(tt.scan), forward(loop))
            assert len(probes) == 1 + max(0, number - 2)


def indirect_reads(settings):
    """Each gives a function of no arguments, and what changes its result."""
    name, weight, gains, zeros = "gain", torch.ones(1), nn.ParameterDict({"gain": 0.5}), [0.0]
    table, holder = {"gain": 0.5}, types.SimpleNamespace(gain=0.5)
    view, objects, weight.gain = table.values(), np.array([holder]), 0.5
    cached, bounded = functools.cache(lambda: holder.gain), functools.lru_cache(2)(lambda _: weight * holder.gain)
    cached(), bounded(0)  # so that the step never runs their code
    tied, usual = [weight, weight], types.SimpleNamespace(gain=0.5)
    options, defaults = argparse.Namespace(gain=0.5), argparse.Namespace(gain=0.5)

    def imported():
        import scan_settings

        return scan_settings.gain

    def matched():
        match holder:
            case object(gain=gain):
                return gain

    def lowered(owner):
        return lambda: setattr(owner, name, 0.25)

    return {
        "import": (imported, lowered(settings)),
        "getattr": (lambda: getattr(settings, name), lowered(settings)),
        "hasattr": (lambda: 0.5 if hasattr(holder, name) else 0.25, lambda: delattr(holder, name)),
        "match": (matched, lowered(holder)),
        "tensor": (lambda: weight.gain, lowered(weight)),
        "parameters": (lambda: gains[name], lowered(gains)),
        "objects": (lambda: objects[0].gain, lowered(holder)),
        "view": (lambda: sum(view), lambda: table.update(gain=0.25)),
        "cache": (lambda: cached(), lambda: lowered(holder)() or cached.cache_clear()),
        "refilled": (lambda: bounded(0), lambda: lowered(holder)() or bounded.cache_clear() or bounded(0)),
        "cached tensor": (lambda: bounded(1), lambda: weight.mul_(0.5)),
        "tied": (lambda: 0.5 if tied[0] is tied[1] else 0.25, lambda: tied.__setitem__(1, weight.clone())),
        "equal": (lambda: 0.5 if holder == usual else 0.25, lowered(holder)),
        "among": (lambda: 0.5 if holder in [usual] else 0.25, lowered(holder)),
        "formatted": (lambda: len(f"{holder}") / 100, lowered(holder)),
        "arguments": (lambda: 0.5 if options == defaults else 0.25, lowered(options)),
        "sign": (lambda: math.copysign(0.5, zeros[0]), lambda: zeros.__setitem__(0, -0.0)),
    }


@pytest.mark.parametrize("way", indirect_reads(None))
def test_what_is_read_indirectly_is_read_on_every_call(way, monkeypatch):
    settings = types.ModuleType("scan_settings")
    settings.__file__, settings.gain = "scan_settings.py", 0.5
    monkeypatch.setitem(sys.modules, "scan_settings", settings)
    monkeypatch.setattr(function, "_known", PlanCache(1))
    read, change = indirect_reads(settings)[way]

    def step(h, x):
        return (read() * h + x,) * 2

    assert_same(step, torch.zeros(3), torch.ones(5, 3))
    change()
    assert_same(step, torch.zeros(3), torch.ones(5, 3))


def test_a_step_may_ask_which_objects_the_carry_holds():
    start, other, xs = torch.ones(3), torch.ones(3), torch.ones(6, 3)

    def from_start(h, x):
        return decay(-h if h is start else h, x)

    def of_pair(pair, x):
        h, y = decay(pair[0], x if pair[0] is pair[1] else -x)
        return (h, h if merges else h + 1), y

    for first in (other, start, other):
        assert_same(from_start, first, xs)
    merges = False
    for first in ((start, other), (start, start)):
        assert_same(of_pair, first, xs)
    merges = True
    with pytest.warns(UserWarning, match="which objects the carry's tensors are"):
        assert_same(of_pair, (start, other), xs)


def test_a_carry_that_holds_a_tensor_twice_is_recorded_once(probes):
    start, xs = torch.ones(3, requires_grad=True), torch.ones(6, 3)

    def step(pair, x):
        h, y = decay(pair[0] * start - 2 * pair[1], x)
        return (h, h), y

    ours, _, theirs = (scan(step, (start, start), xs)[1] for scan in (tt.scan, tt.scan, loop))
    assert_all_close(*[[y, *torch.autograd.grad(y.sum(), start)] for y in (ours, theirs)])
    assert len(probes) == 1


def test_a_step_may_ask_whether_the_carry_requires_grad():
    def step(h, x):
        return decay(h.detach() if h.requires_grad else h, x)

    xs = torch.ones(6, 3, requires_grad=True)
    assert_all_close(*[torch.autograd.grad(scan(step, torch.zeros(3), xs)[1].sum(), xs) for scan in (tt.scan, loop)])


def test_a_debugger_and_a_profiler_go_on_afterwards():
    def scanned():
        assert_same(lambda h, x: decay(h, x + offset), torch.zeros(3), torch.ones(5, 3))

    def afterwards():
        pass

    def debugger(frame, event, _):
        if frame.f_code is afterwards.__code__:
            scanned()  # as at its prompt
            stops.append(event)

    stops, offset, before = [], 0.0, sys.gettrace()
    with cProfile.Profile() as profile:
        sys.settrace(debugger)
        try:
            scanned()
            offset = torch.ones(3)
            afterwards()
        finally:
            sys.settrace(before)
    assert stops == ["call"]
    assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles


def test_lengths_and_numbers_that_change_compile_nothing(monkeypatch):
    def run(scan, steps, positions, temperature):
        torch.manual_seed(steps)
        memory = torch.randn(3, positions, 8)

        def step(h, x):
            weights = torch.softmax((memory @ h[..., None]) / temperature, 1)
            return (x + (weights * memory).sum(1),) * 2

        return scan(step, torch.zeros(3, 8), torch.randn(steps, 3, 8))

    builds, taking = [], Program.taking
    monkeypatch.setattr(Program, "taking", lambda *args, **kwargs: builds.append(1) or taking(*args, **kwargs))
    for case in [(9, 17, 1.5), (10, 18, 1.5), (11, 21, 1.5)]:
        torch.testing.assert_close(run(tt.scan, *case), run(loop, *case))
    assert len(builds) == 1
    for case in [(9, 17, 2.5), (9, 17, 3.5), (10, 19, 4.5)]:
        torch.testing.assert_close(run(tt.scan, *case), run(loop, *case))
    assert len(builds) == 2


def test_equal_code_in_two_modules_is_told_apart():
    for scale in (0.5, 0.25, 0.5):
        step = types.FunctionType(decay.__code__, {"SCALE": scale})
        assert_same(step, torch.zeros(3), torch.ones(5, 3))


def test_a_dropped_model_is_freed():
    model = Elman()
    model(tt.scan, torch.randn(5, 3, 4))
    weight = weakref.ref(model.linear.weight)
    del model
    gc.collect()
    assert weight() is None


def obstacles(log, total, counter):
    """Each is one line, which a step runs on its h."""
    draw = functools.partial(random.random)
    return {
        "reads a tensor's value": lambda h: h if h.sum() > 0 else -h,
        "more than 800 operations": lambda h: sum([h] * 900) / 900,
        "calls tolist": lambda h: h * h.tolist()[0],
        "calls numpy": lambda h: h * float(h.numpy()[0]),
        "lacks the operation aten.sort": lambda h: h.sort().values,
        "lacks the norm of order 3": lambda h: h / h.norm(3),
        "indexing with a mask": lambda h: h + h[h > 0].sum(),
        "draws random numbers": lambda h: torch.dropout(h, 0.5, True),
        "random.Random": lambda h: h * draw(),
        "calls getpid": lambda h: h * bool(os.getpid()),
        "calls globals": lambda h: h * globals()["SCALE"],
        "a list of tensors": lambda h: torch.tensor([h[1], h[2], h[0]]),
        "from a list of tensors": lambda h: h[None][:, [h.argmax(), h.argmin(), h.argmax()]][0],
        "value into Python": lambda h: torch.Tensor([h[1], h[2], h[0]]),
        "sets a tensor's .data": lambda h: setattr(h, "data", h.data.clamp(max=0.5)) or h,
        "reads a tensor's .grad": lambda h: h if total.grad is None else -h,
        "reads a tensor's .is_leaf": lambda h: h if total.is_leaf else -h,
        "calls is_contiguous": lambda h: h if total.is_contiguous() else -h,
        "calls id": lambda h: h * bool(id(total)),
        "uses numpy.random": lambda h: h * np.random.rand(),
        "itertools.count": lambda h: h + next(counter),
        "calls print": lambda h: print("step") or h,
        "changes a Python object": lambda h: log.append(h) or h,
        "writes to a tensor": lambda h: total.add_(h) * 0.5,
    }


@pytest.mark.parametrize("reason", obstacles(None, None, None))
def test_what_cannot_be_compiled_runs_as_the_loop_with_one_warning(reason, capsys):
    def run(scan):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        log, total = [], torch.zeros(3)
        line = obstacles(log, total, itertools.count())[reason]
        results = [scan(lambda h, x: (line(h + x),) * 2, torch.zeros(3), torch.randn(6, 3)) for _ in range(2)]
        return [results, log, total, capsys.readouterr().out.count("step")], line.__code__.co_firstlineno

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, line = run(tt.scan)
    torch.testing.assert_close(found, run(loop)[0])
    (warning,) = caught
    assert reason in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, line)


def test_a_side_effect_that_is_turned_on_later_happens():
    class Layer:
        history = None

        def step(self, h, x):
            if self.history is not None:
                self.history.append(h)
            return decay(h, x)

    layer = Layer()
    tt.scan(layer.step, torch.zeros(3), torch.ones(6, 3))
    layer.history = []
    with pytest.warns(UserWarning, match="changes a Python object"):
        tt.scan(layer.step, torch.zeros(3), torch.ones(6, 3))
    assert len(layer.history) == 6


def test_a_cache_that_the_first_step_fills_is_no_obstacle():
    cache = {}
    assert_same(
        lambda h, x: decay(h, x * cache.setdefault("ramp", torch.arange(3.0))), torch.zeros(3), torch.ones(6, 3)
    )


def test_hits_in_a_cache_and_iterators_of_its_own_are_no_obstacle():
    gain, unused = functools.lru_cache(4)(lambda number: 1 / number), itertools.count()

    def step(h, x):
        if x.dim() > 1:
            next(unused)
        numbers = iter([2, 4])
        h = h * gain(next(numbers))
        return decay(h, x * gain(next(numbers)))

    assert_same(step, torch.zeros(3), torch.ones(6, 3))


def test_an_einsum_whose_order_a_library_chooses():
    pytest.importorskip("opt_einsum")
    assert_same(lambda h, x: (torch.einsum("i,ij,j->j", h, x, h) + 1,) * 2, torch.zeros(3), torch.rand(4, 3, 3))


def test_a_carry_that_keeps_growing_runs_as_the_loop():
    with pytest.warns(UserWarning, match="changes the carry's shapes"):
        assert_same(lambda h, x: (torch.cat([h, x]), h.sum()), torch.zeros(3), torch.ones(6, 3))


def test_other_devices_and_transforms_get_the_loop():
    xs = torch.randn(2, 5, 3)
    assert tt.scan(decay, torch.zeros(3, device="meta"), xs[0].to("meta"))[1].shape == (5, 3)
    for transform in (
        torch.vmap,
        lambda f: torch.func.jacfwd(lambda xs: f(xs[0])),
        lambda f: torch.func.jacrev(lambda xs: f(xs[0])),
    ):
        ours, theirs = (
            transform(lambda x, scan=scan: scan(decay, torch.zeros(3), x)[1])(xs) for scan in (tt.scan, loop)
        )
        torch.testing.assert_close(ours, theirs)


def test_gradients_of_gradients_and_a_second_backward_pass():
    model, x = Elman(), torch.randn(5, 3, 4, requires_grad=True)

    def penalty(scan):
        y = model(scan, x)
        (first,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return first, *torch.autograd.grad(again.square().sum(), model.parameters())

    assert_all_close(penalty(tt.scan), penalty(loop))


def test_saved_tensor_hooks_and_checkpointing():
    model, x = Elman(), torch.randn(4, 3, 5).permute(2, 1, 0)
    expected = outputs_and_gradients(model, loop, [x])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor):
        assert_all_close(outputs_and_gradients(model, tt.scan, [x]), expected)

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(tt.scan, *args, use_reentrant=False)

    other = Elman()
    other.load_state_dict(model.state_dict())
    other.step = lambda h, x: model.step(h, x)  # so that it is recorded in the forward pass, and not in the second one
    y = other(checkpointed, x)
    assert_all_close(*[torch.autograd.grad(each.sum(), model.parameters()) for each in (y, model(loop, x))])


def test_a_weight_that_is_replaced_before_the_backward_pass_raises():
    model = Elman()
    y = model(tt.scan, torch.randn(5, 3, 4))
    model.linear.weight.data = torch.zeros(1, 10)
    with pytest.raises(RuntimeError, match=r"was torch.float32\[6, 10\] in the forward pass"):
        y.sum().backward()


def test_autocast_and_inference_mode():
    model, x = Elman(), torch.randn(5, 3, 4)
    with torch.autocast("cpu"):
        ours, theirs = (outputs_and_gradients(model, scan, [x]) for scan in (tt.scan, loop))
    assert [y.dtype for y in ours] == [y.dtype for y in theirs]
    assert_all_close(ours, theirs, 2e-2)
    with torch.inference_mode():
        torch.testing.assert_close(model(tt.scan, x), model(loop, x))


def test_on_the_interpreter():
    with ts.interpreted():
        assert_like_loop(Elman(), torch.randn(3, 2, 4))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph):
    model, x = Elman(), torch.randn(5, 3, 4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    assert_all_close(outputs_and_gradients(compiled, tt.scan, [x]), outputs_and_gradients(model, loop, [x]))
    assert fullgraph or "Fused" in compiled(tt.scan, x).grad_fn.name()


def test_distributed_data_parallel():
    model, x = Elman(), torch.randn(5, 3, 4)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(twin := copy.deepcopy(model))
        for _ in range(2):
            parallel(tt.scan, x).sum().backward()
            model(loop, x).sum().backward()
        del parallel  # as the group's last owner it would wait, holding the GIL, for a thread that may need that
    finally:
        torch.distributed.destroy_process_group()
    assert_all_close(*[[weight.grad for weight in each.parameters()] for each in (twin, model)])


FREE = ({0: torch.export.Dim("steps", min=3), 1: torch.export.Dim("batch", min=2)},)


def test_export_keeps_the_scan_whole():
    model, file = Bound(), io.BytesIO()
    torch.export.save(torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=FREE), file)
    loaded, x = torch.export.load(file).module(), torch.randn(9, 2, 4)
    ours, theirs = loaded(x), Elman.forward(model, loop, x)
    torch.testing.assert_close(ours, theirs)
    assert_all_close(
        *[torch.autograd.grad(y.sum(), each.parameters()) for y, each in [(ours, loaded), (theirs, model)]]
    )


def test_export_follows_the_step_into_the_modules_that_it_calls():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

        def forward(self, h, x):
            return (self.inner(h) + x,) * 2

    class Model(nn.ModuleList):
        def forward(self, x, scan=tt.scan):
            return scan(self[0], torch.zeros_like(x[0]), x)[1]

    model, x = Model([Block()]), torch.randn(9, 2, 4)
    exported = torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=FREE)  # before any eager call
    torch.testing.assert_close(exported.module()(x), model(x, loop))


def test_a_stored_program_still_runs():
    """The file is `Bound`, exported as above by the first release that had `scan`."""
    loaded, model, x = torch.export.load(Path(__file__).with_name("elman.pt2")).module(), Bound(), torch.randn(9, 2, 4)
    model.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(loaded(x), Elman.forward(model, loop, x))


def test_freeze():
    model, x = Bound(), torch.randn(9, 2, 4)
    frozen = tt.freeze(model, torch.randn(5, 3, 4), dynamic_shapes=FREE)
    torch.testing.assert_close(frozen(x), Elman.forward(model, loop, x).detach())

"""A recorded step never runs stale, and one that cannot be recorded runs as the loop."""

import argparse
import cProfile
import functools
import gc
import itertools
import math
import os
import pstats
import random
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from scan_checks import SCALE, Elman, assert_all_close, assert_same, decay
from torch import nn

import tilestep.torch as tt
from tilestep.bench.scans_torch import loop
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.program import Program
from tilestep.torch.scan import function

pytestmark = pytest.mark.filterwarnings("error:scan runs")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def probes(monkeypatch):
    """Grows with each call that runs the step in Python to record it."""
    calls, probe = [], function.probe
    monkeypatch.setattr(function, "probe", lambda *args: calls.append(1) or probe(*args))
    return calls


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

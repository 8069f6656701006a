"""The suite for a cell that a user writes: a LayerNorm LSTM, against a PyTorch loop and `jax.lax.scan`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import tilestep as ts
from tilestep.bench import interfaces, limits, peers, torch_calls, training, workloads
from tilestep.bench.problem import Problem
from tilestep.bench.race import Contestant, Prepared, race
from tilestep.bench.rows import Result, Row, Settings, fastest
from tilestep.bench.workloads import StackShape
from tilestep.runtime.system import available_cores

CELL = ts.cells.layer_norm_lstm
EPSILON = 1e-5
TOLERANCE = 1e-3  # normalising magnifies rounding errors from step to step, for every library
Weights = dict[str, Any]


def _arrays(problem: Problem) -> tuple[Weights, np.ndarray]:
    """The weights, and a gradient for y. Small hidden gains keep the recurrence from being chaotic."""
    shape, rng = problem.shape, np.random.default_rng(0)
    weights = dict(zip(("weight_ih", "weight_hh"), problem.layer(0, 0), strict=False))
    for name, (rows, _) in CELL.params.items():
        centre = 0.2 if name == "gain_u" else name.startswith("gain")
        weights[name] = centre + 0.05 * rng.standard_normal((int(rows), shape.hidden), np.float32)
    seed = rng.standard_normal((shape.steps, shape.batch, shape.hidden), np.float32)
    return {name: weight.astype(problem.x.dtype) for name, weight in weights.items()}, seed.astype(problem.x.dtype)


def _in_torch(problem: Problem, threads: int, train: bool, weights: Weights, forward: Callable[[Any], Any]) -> Prepared:
    x, seed = torch_calls.tensor(problem.x).requires_grad_(train), torch_calls.tensor(_arrays(problem)[1])
    leaves, grad = [x, *(weights[name] for name in sorted(weights))], import_module("torch").autograd.grad

    def call() -> list[Any]:
        y = forward(x)
        return [y, *grad(y, leaves, seed)] if train else [y]

    setting = partial(torch_calls.setting, threads, inference=not train)
    return Prepared(call, lambda result: [part.detach().numpy() for part in result], setting)


def _ours(problem: Problem, train: bool, threads: int) -> Prepared:
    module = import_module(interfaces.TORCH_ADAPTER).Recurrent(
        CELL, problem.shape.inputs, problem.shape.hidden, 1, False
    )
    module.load_state_dict({f"{name}_l0": torch_calls.tensor(weight) for name, weight in _arrays(problem)[0].items()})
    weights = {name.removesuffix("_l0"): weight for name, weight in module.named_parameters()}
    return _in_torch(problem, threads, train, weights, lambda x: module(x)[0])


def _torch_loop(problem: Problem, train: bool, threads: int) -> Prepared:
    weights = {name: torch_calls.tensor(weight).requires_grad_() for name, weight in _arrays(problem)[0].items()}
    return _in_torch(problem, threads, train, weights, partial(torch_loop, weights))


def torch_loop(weights: Weights, x: Any) -> Any:
    """As a careful user writes it: the input's product and its normalisation come before the loop."""
    import torch
    from torch.nn.functional import layer_norm, linear

    gain_x, gain_u, shift, gain_c, shift_c = (weights[name].flatten() for name in CELL.params)
    h = c = x.new_zeros(x.shape[1], len(gain_c))
    y = []
    for from_x in layer_norm(linear(x, weights["weight_ih"]), gain_x.shape, gain_x, shift, EPSILON).unbind():
        from_h = layer_norm(linear(h, weights["weight_hh"]), gain_u.shape, gain_u, None, EPSILON)
        i, f, g, o = (from_x + from_h).chunk(4, 1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        h = o.sigmoid() * layer_norm(c, gain_c.shape, gain_c, shift_c, EPSILON).tanh()
        y.append(h)
    return torch.stack(y)


def _jax_scan(problem: Problem, train: bool) -> Prepared:
    import jax
    import jax.numpy as jnp

    def norm(value: Any, gain: Any) -> Any:
        centred = value - value.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + EPSILON) * gain.ravel()

    def forward(x: Any, weights: Weights) -> Any:
        def step(state: tuple[Any, Any], from_x: Any) -> tuple[tuple[Any, Any], Any]:
            i, f, g, o = jnp.split(from_x + norm(state[0] @ weights["weight_hh"].T, weights["gain_u"]), 4, 1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(norm(c, weights["gain_c"]) + weights["shift_c"])
            return (h, c), h

        zeros = jnp.zeros((x.shape[1], problem.shape.hidden), x.dtype)
        from_x = norm(x @ weights["weight_ih"].T, weights["gain_x"]) + weights["shift"].ravel()
        return jax.lax.scan(step, (zeros, zeros), from_x)[1]

    def both(x: Any, weights: Weights, seed: Any) -> list[Any]:
        if not train:
            return [forward(x, weights)]
        y, pull_back = jax.vjp(forward, x, weights)
        return [y, *jax.tree.leaves(pull_back(seed))]  # a dict's leaves come sorted by name

    arguments = jax.device_put((problem.x, *_arrays(problem)), jax.devices("cpu")[0])
    compiled = jax.jit(both).lower(*arguments).compile()
    return Prepared(lambda: jax.block_until_ready(compiled(*arguments)), lambda result: list(map(np.asarray, result)))


def _contestants(problem: Problem, threads: int, train: bool) -> list[Contestant]:
    entrants = [interfaces.contestant("", threads, partial(_ours, problem, train, threads))]
    entrants += peers.contestants([("pytorch", "loop", partial(_torch_loop, problem, train))], threads)
    if peers.is_installed("jax"):  # it has no setting for threads, and takes every core that the process has
        entrants.append(Contestant("jax", "scan", available_cores(), partial(_jax_scan, problem, train)))
    return entrants


def _measure(shape: StackShape, train: bool, settings: Settings) -> Result:
    problem, contestants = Problem.draw(shape, settings.seed), partial(_contestants, train=train)
    judge = _torch_loop(problem.astype(np.float64), train, settings.threads)
    with judge.setting():
        expected = judge.answer(judge.call())
    ours, *others = contestants(problem, settings.threads)
    scores = race([ours], settings.admitted(others), expected, TOLERANCE, settings.budget, "pytorch")
    passes, loop = 3 if train else 1, fastest(scores, "pytorch")
    limit = passes * limits.recurrent_time(problem, settings.threads)
    result = Result(scores[0], scores[1:], limit, passes * problem.flops, loop)
    if train:
        training.weigh(result, contestants, shape, settings)
    return result


def custom(settings: Settings) -> Iterator[Row]:
    """The sizes of the other suites' sequences, in one layer and one direction."""
    if not training.runs_through_torch("custom", settings):
        return
    for train, suffix in ((False, "custom"), (True, "custom-train")):
        for model in workloads.recurrent(settings.sweep, settings.seed):
            shape = replace(model, cell="lstm", layers=1, directions=1, shortest=None)
            if shape.steps > 1:
                yield Row(
                    f"{shape.group}-{suffix}", shape.name, f"LN-{shape}", partial(_measure, shape, train, settings)
                )

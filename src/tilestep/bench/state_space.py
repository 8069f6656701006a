"""The state-space suite: Mamba's selective scan and the gated delta rule, forward and in training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import tilestep as ts
from tilestep.bench import interfaces, limits, onnx_calls, peers, state_space_peers, torch_calls
from tilestep.bench.race import Contestant, Prepared, race
from tilestep.bench.rows import Result, Row, Settings
from tilestep.bench.state_space_peers import Arrays
from tilestep.bench.training import TOLERANCE, runs_through_torch, weigh_fields
from tilestep.runtime.system import available_cores

_JUDGED_AT_ONCE = 32  # steps; the definition keeps several states for each


@dataclass(frozen=True)
class Shape:
    """A selective scan has no heads. Its `width` counts channels, and `size` each one's state."""

    name: str
    steps: int
    batch: int
    width: int
    size: int
    heads: int = 0

    def __str__(self) -> str:
        state = f"{self.heads} heads of {self.size}x{self.width}" if self.heads else f"{self.width}x{self.size}"
        return f"T={self.steps} B={self.batch} {state}"

    @property
    def group(self) -> str:
        return "selective" if not self.heads else "attention" if self.steps > 1 else "attention-step"

    def draw(self, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The operator's arrays, and a gradient for its output."""
        rng = np.random.default_rng(seed)
        normal: Callable[..., Any] = partial(rng.standard_normal, dtype=np.float32)
        if not self.heads:
            u, delta, z, gradient = normal((4, self.batch, self.width, self.steps))
            (b, c), (d, bias) = normal((2, self.batch, self.size, self.steps)), normal((2, self.width))
            a = -np.exp(normal((self.width, self.size)))
            return {"u": u, "delta": delta, "A": a, "B": b, "C": c, "D": d, "z": z, "delta_bias": bias - 3}, gradient
        each = self.batch, self.steps, self.heads
        (q, k), (v, gradient) = normal((2, *each, self.size)), normal((2, *each, self.width))
        arrays = {"q": q, "k": k / np.linalg.norm(k, axis=-1, keepdims=True), "v": v}
        arrays |= {"decay": -np.abs(normal(each)) / 8, "beta": rng.random(each, np.float32)}
        return arrays | {"state": normal((self.batch, self.heads, self.size, self.width))}, gradient


NAMED = [
    Shape("mamba-130m", 512, 1, 1536, 16),
    Shape("mamba-small", 128, 4, 128, 16),
    Shape("qwen3.5", 512, 1, 128, 128, 16),
    Shape("delta-small", 128, 4, 32, 32, 4),
    Shape("qwen3.5-step", 1, 1, 128, 128, 16),
    Shape("delta-small-step", 1, 4, 32, 32, 4),
]


def _fresh(count: int, seed: int) -> Iterator[Shape]:
    rng = np.random.default_rng(seed)

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    for number in range(count):
        yield Shape(f"selective-{number}", between(16, 512), between(1, 4), between(32, 1024), between(4, 32))
        for name, steps in (("attention", between(16, 512)), ("attention-step", 1)):
            yield Shape(f"{name}-{number}", steps, between(1, 3), between(16, 128), between(16, 128), between(1, 12))


def _ours(module: str, given: Arrays) -> list[Any]:
    library = import_module(module)
    return (
        list(library.linear_attention(**given))
        if "q" in given
        else [library.selective_scan(**given, delta_softplus=True)]
    )


def _defined(given: Arrays) -> list[Any]:
    import torch
    from torch.utils.checkpoint import checkpoint

    from tilestep.torch.state_space import reference

    is_attention, state, ys = "q" in given, given.get("state"), []
    define = reference.linear_attention if is_attention else partial(reference.selective_scan, delta_softplus=True)
    time, fixed = 1 if is_attention else 2, {name: x for name, x in given.items() if x.dim() < 3}
    pieces = {name: x.split(_JUDGED_AT_ONCE, time) for name, x in given.items() if name not in (*fixed, "state")}
    for piece in zip(*pieces.values(), strict=True):
        y, state = checkpoint(
            define, **dict(zip(pieces, piece, strict=True)), **fixed, state=state, use_reentrant=False
        )
        ys.append(y)
    return [torch.cat(ys, time), *[state] * is_attention]


def _on_tensors(function: Callable[[Arrays], list[Any]], arrays: Arrays, seed: Any, threads: int) -> Prepared:
    import torch

    given = {name: torch_calls.tensor(x).requires_grad_(seed is not None) for name, x in arrays.items()}
    gradient = None if seed is None else torch_calls.tensor(seed)

    def call() -> list[Any]:
        results = function(given)
        return (
            results if gradient is None else [*results, *torch.autograd.grad(results[0], [*given.values()], gradient)]
        )

    setting = partial(torch_calls.setting, threads, inference=seed is None)
    return Prepared(call, lambda results: [x.detach().numpy() for x in results], setting)


def _contestants(shape: Shape, trains: bool, settings: Settings) -> list[Contestant]:
    (arrays, seed), threads = shape.draw(settings.seed), settings.threads
    gradient = seed if trains else None

    def way(name: str, function: Callable[..., list[Any]], *modules: str) -> list[peers.Way]:
        return [("pytorch", name, partial(_on_tensors, function, arrays, gradient))] * all(map(find_spec, modules))

    if trains or settings.interface == "torch":
        ours = partial(_on_tensors, partial(_ours, "tilestep.torch"), arrays, gradient, threads)
    else:
        ours = partial(Prepared, partial(_ours, ts.__name__, arrays), list)
    others = []
    if shape.heads:
        ways = way("transformers", state_space_peers.transformers_attention, "transformers")
        for domain in () if trains else ("com.microsoft", ""):
            for suffix, run in (("", onnx_calls.run), (" bound", onnx_calls.run_bound)):
                prepare = partial(state_space_peers.onnx_attention, arrays, domain, run)
                ways.append(("onnxruntime", ("own" if domain else "standard") + suffix, prepare))
    else:
        ways = way("transformers", state_space_peers.transformers_scan, "transformers")
        ways += way(
            "mambapy", partial(state_space_peers.transformers_scan, use_mambapy=True), "transformers", "mambapy"
        )
        if peers.is_installed("jax"):  # it has no setting for threads, and takes every core that the process has
            others.append(
                Contestant("jax", "scan", available_cores(), partial(state_space_peers.jax_scan, arrays, gradient))
            )
    return [interfaces.contestant("", threads, ours), *settings.admitted([*peers.contestants(ways, threads), *others])]


def _measure(shape: Shape, trains: bool, settings: Settings) -> Result:
    arrays, seed = shape.draw(settings.seed)
    wide = {name: x.astype(np.float64) for name, x in arrays.items()}
    judge = _on_tensors(_defined, wide, seed.astype(np.float64) if trains else None, settings.threads)
    with judge.setting():
        expected = judge.answer(judge.call())
    ours, *others = _contestants(shape, trains, settings)
    scores = race([ours], others, expected, TOLERANCE, settings.budget)
    if not shape.heads:  # its time goes on exponentials, for which there is no measured limit
        result = Result(scores[0], scores[1:])
    else:  # the state is read for the key, written, and read for the query; backward has twice as many products
        flops = 6 * shape.steps * arrays["state"].size * (3 if trains else 1)
        result = Result(scores[0], scores[1:], flops / limits.flop_rate(settings.threads), flops)
    if trains:
        weigh_fields(
            result, *[partial(_contestants, each, trains, settings) for each in (replace(shape, steps=2), shape)]
        )
    return result


def state_space(settings: Settings) -> Iterator[Row]:
    if not runs_through_torch("state-space", settings):
        return
    for trains, suffix in ((False, ""), (True, "-train")):
        for shape in NAMED if settings.sweep is None else _fresh(settings.sweep, settings.seed):
            if shape.steps > 1 or not trains:
                yield Row(shape.group + suffix, shape.name, str(shape), partial(_measure, shape, trains, settings))

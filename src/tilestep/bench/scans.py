"""The suite for `tilestep.torch.scan`, against the eager loop, `torch.compile` on the step, and `jax.lax.scan`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tilestep.bench import interfaces, peers, torch_calls, training
from tilestep.bench.race import Contestant, Prepared, race
from tilestep.bench.rows import Result, Row, Settings, fastest
from tilestep.runtime.system import available_cores

TOLERANCE = 1e-3  # rounding errors grow from step to step, for every library
_TORCH, _JAX = "tilestep.bench.scans_torch", "tilestep.bench.scans_jax"


@dataclass(frozen=True)
class Workload:
    name: str
    module: str
    function: str
    sizes: tuple[int, ...]  # the module's arguments
    steps: int
    inputs: tuple[tuple[int, ...], ...]  # the shape of one step of each
    memory: tuple[int, ...] = ()  # the shape of a further input, which has no axis for time
    tokens: int = 0  # if the inputs are tokens, how many there are

    def __str__(self) -> str:
        shape = "x".join(map(str, self.inputs[0] if self.inputs else self.memory))
        return f"{self.module}({', '.join(map(str, self.sizes))}) T={self.steps} {shape}"

    def draw(self, seed: int) -> tuple[Any, list[Any]]:
        import torch

        with torch.random.fork_rng(()):
            torch.manual_seed(seed)
            module = getattr(import_module(_TORCH), self.module)(*self.sizes, *[self.steps] * (not self.inputs))
            new = partial(torch.randint, self.tokens) if self.tokens else torch.randn
            inputs = [new((self.steps, *shape)) for shape in self.inputs]
            return module, inputs + [torch.randn(self.memory)] * bool(self.memory)


WORKLOADS = (
    Workload("li-gru", "LiGRU", "li_gru", (256,), 200, ((8, 512),)),
    Workload("cfc", "CfC", "cfc", (16, 64, 128), 256, ((16, 16), (16, 1))),
    Workload("lif", "LIF", "lif", (256,), 200, ((32, 256),)),
    Workload("rg-lru", "RGLRU", "rg_lru", (8, 32), 512, ((4, 256),)),
    Workload("slstm", "SLSTM", "slstm", (4, 64), 256, ((8, 4, 4, 64),)),
    Workload("mlstm", "MLSTM", "mlstm", (), 256, ((2, 4, 64),) * 3 + ((2, 4, 1),) * 2),
    Workload("rwkv-7", "RWKV7", "rwkv7", (), 256, ((2, 4, 64),) * 6),
    Workload("conv-lstm", "ConvLSTM", "conv_lstm", (8, 16), 20, ((4, 8, 16, 16),)),
    Workload("iir", "Biquad", "biquad", (), 4096, ((8,),)),
    Workload("attention", "AttentionDecoder", "attention_decoder", (64, 128), 64, ((8,),), (8, 40, 128), tokens=64),
    Workload("greedy", "GreedyDecoder", "greedy_decoder", (256, 128), 64, (), (4, 128)),
)


def _seed_for(y: Any) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(tuple(y.shape), np.float32)


def _in_torch(workload: Workload, seed: int, train: bool, way: str, threads: int) -> Prepared:
    import torch

    module, inputs = workload.draw(seed)
    if way == "float64":
        module, inputs = module.double(), [x.double() if x.is_floating_point() else x for x in inputs]
    scan = import_module(interfaces.TORCH_ADAPTER).scan if way == "scan" else import_module(_TORCH).loop
    if way == "compiled":
        torch.compiler.reset()
        scan = partial(_with_compiled_step, scan)
    leaves = [x.requires_grad_(train) for x in inputs if x.is_floating_point()]
    leaves += [weight for _, weight in sorted(module.named_parameters())]
    with torch.no_grad():  # y's gradient is an input, as it is for JAX, and no part of the call's memory
        like = [module(import_module(_TORCH).loop, *inputs)] if train else []
    seeds = [torch.from_numpy(_seed_for(y)).to(y.dtype) for y in like]

    def call() -> list[Any]:
        y = module(scan, *inputs)
        return [y, *torch.autograd.grad(y, leaves, seeds)] if train else [y]

    setting = partial(torch_calls.setting, threads, inference=not train)
    return Prepared(call, lambda result: [part.detach().numpy() for part in result], setting)


def _with_compiled_step(loop: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
    return loop(import_module("torch").compile(step, dynamic=False), *args, **kwargs)


def _in_jax(workload: Workload, seed: int, train: bool) -> Prepared:
    import jax

    module, tensors = workload.draw(seed)
    function = partial(
        getattr(import_module(_JAX), workload.function), **({} if workload.inputs else {"most": workload.steps})
    )
    weights = {name: weight.detach().numpy() for name, weight in module.named_parameters()}
    tokens, reals = ([x.numpy() for x in tensors if x.is_floating_point() == kind] for kind in (False, True))

    def both(tokens: list[Any], reals: list[Any], weights: Any, seed: Any) -> list[Any]:
        if not train:
            return [function(weights, *tokens, *reals)]
        y, pull_back = jax.vjp(lambda reals, weights: function(weights, *tokens, *reals), reals, weights)
        return [y, *jax.tree.leaves(pull_back(seed))]  # a dict's leaves come sorted by name

    y = jax.eval_shape(function, weights, *tokens, *reals)
    arguments = jax.device_put((tokens, reals, weights, _seed_for(y)), jax.devices("cpu")[0])
    compiled = jax.jit(both).lower(*arguments).compile()
    return Prepared(lambda: jax.block_until_ready(compiled(*arguments)), lambda result: list(map(np.asarray, result)))


def contestants(workload: Workload, train: bool, settings: Settings) -> list[Contestant]:
    """Us, and then the peers."""
    threads, in_torch = settings.threads, partial(_in_torch, workload, settings.seed, train)
    others = peers.contestants([("pytorch", "loop", partial(in_torch, "loop"))], threads)
    others += peers.contestants([("inductor", "step", partial(in_torch, "compiled"))], threads)
    if peers.is_installed("jax"):  # it has no setting for threads, and takes every core that the process has
        others.append(Contestant("jax", "scan", available_cores(), partial(_in_jax, workload, settings.seed, train)))
    return [interfaces.contestant("", threads, partial(in_torch, "scan", threads)), *settings.admitted(others)]


def _measure(workload: Workload, train: bool, settings: Settings) -> Result:
    judge = _in_torch(workload, settings.seed, train, "float64", settings.threads)
    with judge.setting():
        expected = judge.answer(judge.call())
    ours, *others = contestants(workload, train, settings)
    scores = race([ours], others, expected, TOLERANCE, settings.budget, "pytorch")
    result = Result(scores[0], scores[1:], baseline=fastest(scores, "pytorch"))
    if train:
        training.weigh_fields(
            result, *[partial(contestants, each, train, settings) for each in (replace(workload, steps=2), workload)]
        )
    return result


def scans(settings: Settings) -> Iterator[Row]:
    if not training.runs_through_torch("scan", settings):
        return
    for train, group in ((False, "scan"), (True, "scan-train")):
        for workload in WORKLOADS:
            yield Row(group, workload.name, str(workload), partial(_measure, workload, train, settings))

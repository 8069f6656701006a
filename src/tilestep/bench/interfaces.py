"""The ways in which users call tilestep."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import tilestep as ts
from tilestep.bench import exported, onnx_calls, torch_calls
from tilestep.bench.problem import Problem, as_state, layer_by_layer, layerwise_answer, state_parts
from tilestep.bench.race import Contestant, Prepared
from tilestep.bench.workloads import StackShape

TORCH_ADAPTER = "tilestep.torch"


@dataclass(frozen=True)
class Interface:
    recurrent: Callable[[Problem, int], Prepared]  # of the problem and the thread count
    repeat: Callable[[np.ndarray, int | np.ndarray, int, int], Prepared] | None = None  # of x, repeats, axis, threads
    takes: Callable[[StackShape], bool] = lambda shape: True
    has_half: bool = True
    host: str | None = None  # the peer that an adapter lives in
    one_thread: bool = False  # the peers then get one too


def contestant(way: str, threads: int, prepare: Callable[[], Prepared]) -> Contestant:
    """Us, with our thread count set around both the preparation and the calls."""

    @contextmanager
    def setting(inner: Callable[[], Any] = Prepared.setting) -> Iterator[None]:
        before = ts.get_num_threads()
        ts.set_num_threads(threads)
        try:
            with inner():
                yield
        finally:
            ts.set_num_threads(before)

    def prepare_with_threads() -> Prepared:
        with setting():
            prepared = prepare()
        return replace(prepared, setting=partial(setting, prepared.setting))

    return Contestant("tilestep", way, threads, prepare_with_threads)


def stack(problem: Problem, threads: int, **options: Any) -> Prepared:
    layer = getattr(ts, problem.shape.cell.upper()).from_weights(problem.weights, **options)
    call = partial(layer, problem.x, as_state(problem.state), problem.lengths)
    return Prepared(call, lambda result: [result[0], *state_parts(result[1])])


def _operator(problem: Problem, threads: int) -> Prepared:
    return Prepared(layer_by_layer(problem, getattr(ts, problem.shape.cell)), layerwise_answer)


def _repeat(x: np.ndarray, repeats: int | np.ndarray, axis: int, threads: int) -> Prepared:
    return Prepared(partial(ts.repeat_interleave, x, repeats, axis), lambda y: [y])


def _onnx(problem: Problem, threads: int) -> Prepared:
    session = onnx_calls.our_session(onnx_calls.graph(problem), threads)
    return onnx_calls.run(session, onnx_calls.feed(problem), partial(onnx_calls.answer, problem))


INTERFACES = {
    "stack": Interface(stack, _repeat),
    "operator": Interface(_operator, _repeat),
    "torch": Interface(
        partial(torch_calls.layer, module=TORCH_ADAPTER),
        partial(torch_calls.repeat, module=TORCH_ADAPTER),
        host="pytorch",
    ),
    "cell": Interface(
        partial(torch_calls.cell, module=TORCH_ADAPTER), takes=lambda shape: shape.is_one_cell_step, host="pytorch"
    ),
    "onnx": Interface(_onnx, has_half=False, host="onnxruntime"),
    "c": Interface(exported.stack, one_thread=True),
}

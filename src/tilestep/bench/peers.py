"""The installed peers, each at every thread count and in every way of calling that might be its fastest."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tilestep.bench import onnx_calls, torch_calls
from tilestep.bench.onnx_calls import Answer, Feed, Source
from tilestep.bench.problem import Problem, layer_by_layer, layerwise_answer, numpy_operator
from tilestep.bench.race import Contestant, Prepared

# Sessions of ONNX Runtime and OpenVINO are built from a graph, which takes the onnx package.
MODULES = {"pytorch": ["torch"], "onnxruntime": ["onnxruntime", "onnx"], "openvino": ["openvino", "onnx"], "numpy": []}
CELL_MODULES = MODULES | {"jax": ["jax"], "inductor": ["torch"]}  # these take part only where the step is a user's

Way = tuple[str, str, Callable[[int], Prepared]]  # library, way of calling, and a function of the thread count


def is_installed(library: str) -> bool:
    return all(find_spec(module) for module in CELL_MODULES[library])


def thread_counts(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


def blas_threads(threads: int) -> AbstractContextManager[Any]:
    return threadpool_limits(threads, user_api="blas")


def contestants(ways: list[Way], threads: int) -> list[Contestant]:
    return [
        Contestant(library, way, count, partial(prepare, count))
        for library, way, prepare in ways
        if is_installed(library)
        for count in thread_counts(threads)
    ]


def pytorch_ways(problem: Problem, prepare: Callable[..., Prepared]) -> Iterator[Way]:
    yield "pytorch", "", partial(prepare, problem)
    if problem.shape.cell == "lstm" and problem.lengths is None:  # only these reach oneDNN
        yield "pytorch", "no-onednn", partial(prepare, problem, onednn=False)


def pytorch(problem: Problem) -> list[Way]:
    ways = list(pytorch_ways(problem, torch_calls.layer))
    if problem.shape.is_one_cell_step:
        ways.append(("pytorch", "cell", partial(torch_calls.cell_function, problem)))
    return ways


def onnx_model(model: Callable[[], Source], feed: Feed, answer: Answer = list) -> list[Way]:
    """`model` is called only if one of the runtimes is installed. ONNX Runtime's two ways come first."""
    model = cache(model)
    session = cache(lambda threads: onnx_calls.onnxruntime_session(model(), threads))
    return [
        ("onnxruntime", "", lambda threads: onnx_calls.run(session(threads), feed, answer)),
        ("onnxruntime", "bound", lambda threads: onnx_calls.run_bound(session(threads), feed, answer)),
        ("openvino", "", lambda threads: onnx_calls.openvino(model(), threads, feed, answer)),
    ]


def _as_onnx(problem: Problem, graph: Callable[[Problem], bytes]) -> list[Way]:
    return onnx_model(partial(graph, problem), onnx_calls.feed(problem), partial(onnx_calls.answer, problem))


def float32(problem: Problem) -> list[Way]:
    numpy_call = layer_by_layer(problem, numpy_operator)
    return [
        *pytorch(problem),
        *_as_onnx(problem, onnx_calls.graph),
        ("numpy", "", lambda threads: Prepared(numpy_call, layerwise_answer, partial(blas_threads, threads))),
    ]


def int8(problem: Problem) -> list[Way]:
    ways: list[Way] = [("pytorch", "", partial(torch_calls.quantised_layer, problem))]
    if problem.shape.cell == "lstm":  # ONNX Runtime has no quantised GRU
        ways += _as_onnx(problem, onnx_calls.quantised_graph)[:2]
    return ways


def repeat(x: np.ndarray, repeats: int | np.ndarray, axis: int, threads: int) -> list[Contestant]:
    # The method skips the dispatch that numpy.repeat adds.
    numpy = Contestant("numpy", "", 1, lambda: Prepared(partial(x.repeat, repeats, axis), lambda y: [y]))
    return [numpy, *contestants([("pytorch", "", partial(torch_calls.repeat, x, repeats, axis))], threads)]

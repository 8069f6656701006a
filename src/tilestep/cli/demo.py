"""Run LSTM, GRU and repeat_interleave, check them against plain references, and time them."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilestep as ts
from tilestep.bench import report
from tilestep.bench.problem import TOLERANCES, Problem
from tilestep.bench.race import median_time, relative_error
from tilestep.bench.workloads import Repeat, StackShape

Job = tuple[str, str, Callable[[], Any], Callable[[], Any], float]  # name, shape, ours, reference, tolerance


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo takes no arguments."""


def _jobs() -> list[Job]:
    import tilestep.ops.recurrent.reference as reference

    jobs: list[Job] = []
    for cell in ("lstm", "gru"):
        shape = StackShape("batch", cell, cell, steps=100, batch=16, inputs=64, hidden=128)
        problem = Problem.draw(shape)
        ours, plain = (partial(getattr(module, cell), problem.x, *problem.layer(0, 0)) for module in (ts, reference))
        jobs.append((f"ts.{cell}", str(shape), ours, plain, TOLERANCES["float32"]))
    workload = Repeat("repeat", "durations", "float32", (512, 400), 1, (1, 11))
    arguments = (*workload.draw(seed=0), workload.axis)
    repeat, plain = partial(ts.repeat_interleave, *arguments), partial(np.repeat, *arguments)
    return [*jobs, ("ts.repeat_interleave", str(workload), repeat, plain, 0.0)]


def _arrays(result: Any) -> list[np.ndarray]:
    return [result] if isinstance(result, np.ndarray) else list(result)


def run(args: argparse.Namespace) -> int:
    jobs = _jobs()
    lines, right = [], True
    for name, shape, ours, _, _ in jobs:
        start = time.perf_counter()
        ours()
        first = time.perf_counter() - start
        lines.append([name, shape, report.duration(first), report.duration(median_time(ours, 0.2))])
    # The references run last, because their BLAS threads would spin through our timings.
    for line, (_, _, ours, plain, tolerance) in zip(lines, jobs, strict=True):
        error = relative_error(_arrays(ours()), _arrays(plain()))
        right &= error <= tolerance
        line += [f"{error:.1e}", "ok" if error <= tolerance else "WRONG"]
    print(report.columns([["operator", "shape", "first call", "later calls", "error", "check"], *lines], left={0, 1}))
    print(f"\n{ts.get_num_threads()} threads. Errors are relative, against float64 references and numpy.repeat.")
    print("A first call compiles its kernels or loads them from the cache. `tilestep bench` times other libraries too.")
    return int(not right)

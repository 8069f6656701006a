"""The start-up suite: the time from before `import tilestep` to a frozen stack's first answer, in a fresh process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tilestep.bench import workloads
from tilestep.bench.problem import TOLERANCES, Problem
from tilestep.bench.race import Score, settle
from tilestep.bench.rows import Result, Row, Settings
from tilestep.bench.workloads import StackShape

RUNS = 3

# Reading the data is the user's cost, and is left out.
FIRST_CALL = """
import sys, time
start = time.perf_counter()
import numpy as np
import tilestep as ts
imports = time.perf_counter() - start
data, output, cell, threads = sys.argv[1:]
weights = dict(np.load(data))
x, lengths, h, c = (weights.pop(name, None) for name in ("x", "lengths", "h", "c"))
start = time.perf_counter()
ts.set_num_threads(int(threads))
y, _ = getattr(ts, cell).from_weights(weights)(x, h if c is None else (h, c), lengths)
print(imports + time.perf_counter() - start)
np.save(output, y)
"""


def _measure(shape: StackShape, is_cached: bool, settings: Settings) -> Result:
    problem, score = Problem.draw(shape, settings.seed), Score("tilestep", "", settings.threads)
    arrays = {"x": problem.x, **problem.weights, **dict(zip("hc", problem.state, strict=False))}
    if problem.lengths is not None:
        arrays["lengths"] = problem.lengths
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data.npz"), Path(folder, "y.npy")
        np.savez(data, allow_pickle=False, **arrays)
        command = [sys.executable, "-c", FIRST_CALL, str(data), str(output), shape.cell.upper(), str(settings.threads)]
        settle()
        times = []
        for run in range(RUNS + is_cached):
            environment = {**os.environ, "TILESTEP_CACHE": str(Path(folder, f"cache-{0 if is_cached else run}"))}
            child = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
            if child.returncode:
                score.failure = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
                return Result(score)
            times.append(float(child.stdout))
        score.judge([np.load(output)], problem.expected()[:1], TOLERANCES["float32"])
    if not score.failure:
        score.rounds = times[-RUNS:]  # the extra first run fills the cache
    return Result(score)


def startup(settings: Settings) -> Iterator[Row]:
    if settings.interface != "stack":
        return
    for is_cached, group in ((False, "start-cold"), (True, "start-cached")):
        for shape in workloads.recurrent(settings.sweep, settings.seed):
            yield Row(group, shape.name, str(shape), partial(_measure, shape, is_cached, settings))

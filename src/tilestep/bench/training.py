"""The training suite: forward and backward through `tilestep.torch`, against PyTorch."""

import ctypes
import multiprocessing
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tilestep.bench import interfaces, limits, peers, torch_calls, workloads
from tilestep.bench.problem import Problem
from tilestep.bench.race import Contestant, race
from tilestep.bench.rows import Result, Row, Settings
from tilestep.bench.workloads import StackShape

TOLERANCE = 1e-4  # a gradient sums over every step and row

Entrants = Callable[[Problem, int], list[Contestant]]  # of the problem and the thread count: us, and then the peers
Field = Callable[[], list[Contestant]]  # us, and then the peers that are admitted


def _contestants(problem: Problem, threads: int, in_loop: bool = False) -> list[Contestant]:
    prepare = partial(torch_calls.training, in_loop=in_loop)
    ours = interfaces.contestant("", threads, partial(prepare, problem, threads, interfaces.TORCH_ADAPTER))
    return [ours, *peers.contestants(list(peers.pytorch_ways(problem, prepare)), threads)]


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_growth(call: Callable[[], object]) -> int:
    """How far `call` raises resident memory, whoever allocates it. Needs Linux with glibc."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_bytes("VmRSS")
    call()
    return _resident_bytes("VmHWM") - before


def _step_memory(fields: Sequence[Field], index: int) -> int:
    """Runs in a fresh process, so that workspaces which a library keeps between calls count too."""
    warm_up, step = (field()[index].prepare() for field in fields)
    with step.setting():
        warm_up.call()
        return peak_growth(step.call)


def _field(contestants: Entrants, shape: StackShape, settings: Settings) -> list[Contestant]:
    ours, *others = contestants(Problem.draw(shape, settings.seed), settings.threads)
    return [ours, *settings.admitted(others)]


def weigh(result: Result, contestants: Entrants, shape: StackShape, settings: Settings) -> None:
    short = replace(shape, steps=2, shortest=shape.shortest and 1)
    weigh_fields(result, *[partial(_field, contestants, each, settings) for each in (short, shape)])


def weigh_fields(result: Result, short: Field, full: Field) -> None:
    """Fills in the peak memory of our call and of the fastest peer's. A short run loads code and starts threads."""
    for index, score in enumerate([result.ours, *result.peers] if platform.libc_ver()[0] == "glibc" else []):
        if score.rounds and (score is result.ours or score is result.rival):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                score.peak_bytes = fresh.submit(_step_memory, (short, full), index).result()


def _measure(shape: StackShape, in_loop: bool, settings: Settings) -> Result:
    problem = Problem.draw(shape, settings.seed)
    judge = torch_calls.training(problem.astype(np.float64), settings.threads, in_loop=in_loop)
    with judge.setting():
        expected = judge.answer(judge.call())
    ours, *others = _contestants(problem, settings.threads, in_loop)
    scores = race([ours], settings.admitted(others), expected, TOLERANCE, settings.budget)
    # Backward has two products for each one of forward.
    result = Result(scores[0], scores[1:], 3 * limits.recurrent_time(problem, settings.threads), 3 * problem.flops)
    if not in_loop:
        weigh(result, _contestants, shape, settings)
    return result


def runs_through_torch(suite: str, settings: Settings) -> bool:
    """For a suite with one way of calling us, which so needs no flag."""
    if not peers.is_installed("pytorch"):
        raise ValueError(f"the {suite} suite needs torch installed")
    return settings.interface in (Settings.interface, "torch")


def training(settings: Settings) -> Iterator[Row]:
    if not runs_through_torch("training", settings):
        return
    for in_loop, suffix in ((False, "train"), (True, "loop")):
        for shape in workloads.recurrent(settings.sweep, settings.seed):
            if shape.steps > 1:
                yield Row(
                    f"{shape.group}-{suffix}", shape.name, str(shape), partial(_measure, shape, in_loop, settings)
                )

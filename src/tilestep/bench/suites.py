"""The suites: each is a function from the settings to its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from tilestep.bench import interfaces, limits, peers, workloads
from tilestep.bench.custom import custom
from tilestep.bench.interfaces import INTERFACES
from tilestep.bench.models import models
from tilestep.bench.problem import HALF_TYPES, TOLERANCES, Problem
from tilestep.bench.race import race
from tilestep.bench.rows import Result, Row, Settings, fastest
from tilestep.bench.scans import scans
from tilestep.bench.startup import startup
from tilestep.bench.state_space import state_space
from tilestep.bench.training import training
from tilestep.bench.workloads import Repeat, StackShape


def _measure_inference(shape: StackShape, precision: str, settings: Settings) -> Result:
    interface, threads = INTERFACES[settings.interface], settings.threads
    problem = Problem.draw(shape, settings.seed)
    prepare, ways = interface.recurrent, peers.float32
    if precision in HALF_TYPES:
        problem, ways = problem.astype(HALF_TYPES[precision]), peers.pytorch
    elif precision != "float32":
        prepare, ways = partial(interfaces.stack, precision=precision), peers.int8 if precision == "int8" else ways
    ours = [interfaces.contestant(precision, threads, partial(prepare, problem, threads))]
    if precision != "float32":
        in_float32 = partial(interface.recurrent, problem.astype(np.float32), threads)
        ours.append(interfaces.contestant("float32", threads, in_float32))
    rivals = settings.admitted(peers.contestants(ways(problem), threads))
    scores = race(ours, rivals, problem.expected(), TOLERANCES[precision], settings.budget, interface.host)
    baseline = scores[1] if len(ours) > 1 else fastest(scores, interface.host) if interface.host else None
    return Result(scores[0], scores[len(ours) :], limits.recurrent_time(problem, threads), problem.flops, baseline)


def inference(settings: Settings, precisions: Iterable[str] = ("float32",)) -> Iterator[Row]:
    for precision in precisions:
        for shape in filter(INTERFACES[settings.interface].takes, workloads.recurrent(settings.sweep, settings.seed)):
            group = shape.group if precision == "float32" else f"{shape.group}-{precision}"
            yield Row(group, shape.name, str(shape), partial(_measure_inference, shape, precision, settings))


def half(settings: Settings) -> Iterator[Row]:
    return inference(settings, HALF_TYPES if INTERFACES[settings.interface].has_half else ())


def integer(settings: Settings) -> Iterator[Row]:
    return inference(settings, ("int16", "int8") if settings.interface == "stack" else ())


def repeat(settings: Settings) -> Iterator[Row]:
    prepare, threads = INTERFACES[settings.interface].repeat, settings.threads
    if prepare is None:
        return

    def measure(workload: Repeat) -> Result:
        arguments = (*workload.draw(settings.seed), workload.axis)
        expected = np.repeat(*arguments)
        ours = interfaces.contestant("", threads, partial(prepare, *arguments, threads))
        scores = race([ours], settings.admitted(peers.repeat(*arguments, threads)), [expected], 0.0, settings.budget)
        return Result(scores[0], scores[1:], limits.fill_time(expected.nbytes))

    for workload in workloads.repeats(settings.sweep, settings.seed):
        yield Row(workload.group, workload.name, str(workload), partial(measure, workload))


SUITES: dict[str, Callable[[Settings], Iterable[Row]]] = {
    "inference": inference,
    "models": models,
    "repeat": repeat,
    "training": training,
    "custom": custom,
    "scan": scans,
    "state-space": state_space,
    "half": half,
    "integer": integer,
    "startup": startup,
}


def select(suites: Sequence[str], only: Sequence[str], settings: Settings) -> list[Row]:
    """The rows of `suites` whose name or class is in `only`, or all of them if it is empty."""
    if unknown := [name for name in suites if name not in SUITES]:
        raise ValueError(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if unknown := [name for name in settings.peers if name not in peers.CELL_MODULES]:
        raise ValueError(f"no peer is named {unknown[0]!r}; choose from {', '.join(peers.CELL_MODULES)}")
    host = INTERFACES[settings.interface].host
    if host and not peers.is_installed(host):
        raise ValueError(f"the {settings.interface} interface needs {' and '.join(peers.MODULES[host])} installed")
    rows = []
    for name in suites:
        if not (of_suite := list(SUITES[name](settings))):
            raise ValueError(f"the {settings.interface} interface runs no row of the {name} suite")
        rows += of_suite
    names = dict.fromkeys([row.group for row in rows] + [row.name for row in rows])
    if unknown := [name for name in only if name not in names]:
        raise ValueError(
            f"no row or class of {', '.join(suites)} is named {unknown[0]!r}; there are {', '.join(names)}"
        )
    return [row for row in rows if not only or row.name in only or row.group in only]

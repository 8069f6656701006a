"""Checks and times contestants against each other."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FINAL_ROUNDS = 5
QUALIFYING = 1.5  # a peer that takes more than this times the best's time leaves after the heat
PEER_LENIENCY = 10  # peers may err this many times more than we may before they are ruled out
SHORTEST_SAMPLE = 1e-4  # seconds; shorter calls are timed in groups, so that reading the clock does not count
SHORTEST_DEVICE_SAMPLE = 5e-3  # the same, for waiting on a device


@dataclass(frozen=True)
class Prepared:
    """A call that is ready to be timed."""

    call: Callable[[], Any]
    answer: Callable[[Any], Sequence[np.ndarray]]  # puts the call's result in the judge's layout; not timed
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # process-wide state, such as the thread count
    wait: Callable[[], None] | None = None  # for the device, if calls return before their work is done


@dataclass(frozen=True)
class Contestant:
    library: str
    way: str  # which of the library's ways of calling
    threads: int
    prepare: Callable[[], Prepared]


@dataclass
class Score:
    library: str
    way: str
    threads: int
    rounds: list[float] = field(default_factory=list)  # each round's median, in seconds
    error: float | None = None
    peak_bytes: int | None = None
    failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds) if self.rounds else math.inf

    @property
    def label(self) -> str:
        return f"{self.library} {self.way}".strip()

    def judge(self, answer: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> None:
        error = relative_error(answer, expected)
        self.error = error if math.isfinite(error) else None
        if error > tolerance:
            self.failure = f"wrong answer: relative error {error:.1e}, allowed {tolerance:.1e}"


def relative_error(answer: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst of the arrays' errors in the 2-norm, relative to the expected array's; infinite for a NaN.

    PyTorch's tensors are compared on their own device.
    """
    if [np.shape(array) for array in answer] != [np.shape(array) for array in expected]:
        return math.inf
    worst = 0.0
    for got, wanted in zip(answer, expected, strict=True):
        if not (got == wanted).all():
            got, wanted = _in_float64(got), _in_float64(wanted)
            # Not np.linalg.norm, which would wake the BLAS threads.
            error = math.sqrt(float(((got - wanted) ** 2).sum()) / (float((wanted**2).sum()) or 1.0))
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _in_float64(array: Any) -> Any:
    return array.double() if hasattr(array, "double") else np.asarray(array, np.float64)


def settle(patience: float = 1.0, window: float = 0.016) -> None:
    """Wait until no thread of this process is spinning. The window spans a scheduler tick on every platform."""
    for _ in range(int(patience / window)):
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 8:
            return


def samples(call: Callable[[], Any], seconds: float, wait: Callable[[], None] | None = None) -> list[float]:
    """Times of a warm call, taken for about `seconds`."""

    def clock() -> float:
        if wait:
            wait()
        return time.perf_counter()

    timer = timeit.Timer(call, timer=clock)
    start = time.perf_counter()
    latest = timer.timeit(1)
    if latest > max(seconds, 0.1):  # so long a call warms itself
        return [latest]
    while time.perf_counter() - start < seconds / 4:
        latest = timer.timeit(1)
    number = math.ceil((SHORTEST_DEVICE_SAMPLE if wait else SHORTEST_SAMPLE) / max(latest, 1e-7))
    times: list[float] = []
    while not times or time.perf_counter() - start < seconds:
        times.append(timer.timeit(number) / number)
    return times


def median_time(call: Callable[[], Any], seconds: float) -> float:
    return statistics.median(samples(call, seconds))


def race(
    ours: Sequence[Contestant],
    peers: Sequence[Contestant],
    expected: Sequence[np.ndarray],
    tolerance: float,
    budget: float,
    host: str | None = None,
) -> list[Score]:
    """Score `ours` and then `peers`. A contestant that raises or answers wrongly gets a failure and no time.

    Everyone runs a heat. Ours, the two fastest peers and each library's fastest then alternate for several rounds,
    so that a slow spell of the machine falls on all alike. The `host` library stays in however far behind it is.
    """
    contestants = [*ours, *peers]
    scores = [Score(entry.library, entry.way, entry.threads) for entry in contestants]
    ready: dict[int, Prepared] = {}
    for index, (entry, score) in enumerate(zip(contestants, scores, strict=True)):
        try:
            prepared = entry.prepare()
            with prepared.setting():
                answer = prepared.answer(prepared.call())
        except Exception as error:
            score.failure = f"{type(error).__name__}: {error}".strip()
            continue
        score.judge(answer, expected, tolerance if index < len(ours) else tolerance * PEER_LENIENCY)
        if not score.failure:
            ready[index] = prepared

    def run_round(index: int, seconds: float) -> float:
        with ready[index].setting():
            if not ready[index].wait:
                settle()
            times = samples(ready[index].call, seconds, ready[index].wait)
        scores[index].rounds.append(statistics.median(times))
        return min(times)

    # Peers qualify on their best sample, so that one disturbance cannot knock out the strongest.
    best = {index: run_round(index, budget / 3 / len(ready)) for index in ready}
    ranking = sorted((index for index in ready if index >= len(ours)), key=best.__getitem__)
    leaders = {scores[index].library: index for index in reversed(ranking)}
    finalists = {index for index in ready if index < len(ours) or index == leaders.get(host or "")}
    finalists |= {index for index in (*ranking[:2], *leaders.values()) if best[index] <= QUALIFYING * best[ranking[0]]}
    # The cost of crossing cores on a virtual machine changes between seconds, so a threaded peer shares our rounds.
    finalists.update([index for index in ranking if scores[index].threads == ours[0].threads][:1])
    for _ in range(FINAL_ROUNDS):
        for index in sorted(finalists):
            if len(scores[index].rounds) < 3 or sum(scores[index].rounds) < budget:
                run_round(index, budget * 2 / 3 / FINAL_ROUNDS / len(finalists))
    return scores

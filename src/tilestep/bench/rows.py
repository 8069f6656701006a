"""What a suite is given, and what it yields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilestep.bench.race import Contestant, Score


@dataclass(frozen=True)
class Settings:
    threads: int
    interface: str = "stack"
    budget: float = 1.0  # seconds of timing per row
    sweep: int | None = None
    seed: int = 0
    models: str | None = None  # the folder that holds the trained models
    peers: Sequence[str] = ()  # the only libraries to compare with, if any

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise ValueError(f"the seed is {self.seed}; expected zero or more")

    def admitted(self, peers: Sequence[Contestant]) -> list[Contestant]:
        return [peer for peer in peers if not self.peers or peer.library in self.peers]


@dataclass(frozen=True)
class Result:
    ours: Score
    peers: Sequence[Score] = ()
    limit: float | None = None  # the seconds that the machine's measured limit allows
    flops: int | None = None
    baseline: Score | None = None  # a second comparison: an adapter's host, or our own float32

    @property
    def rival(self) -> Score | None:
        return fastest(self.peers)

    @property
    def ratio(self) -> float | None:
        return self._speed_over(self.rival.seconds if self.rival else None)

    @property
    def baseline_ratio(self) -> float | None:
        return self._speed_over(self.baseline.seconds if self.baseline and self.baseline.rounds else None)

    @property
    def share_of_limit(self) -> float | None:
        return self._speed_over(self.limit)

    def _speed_over(self, seconds: float | None) -> float | None:
        return None if seconds is None or self.ours.failure else seconds / self.ours.seconds


@dataclass(frozen=True)
class Row:
    group: str  # the class, whose ratios are averaged together
    name: str
    shape: str
    measure: Callable[[], Result]


def fastest(scores: Sequence[Score], library: str | None = None) -> Score | None:
    timed = [score for score in scores if score.rounds and library in (None, score.library)]
    return min(timed, key=lambda score: score.seconds, default=None)

"""Takes the recurrent nodes alone, in calls for which what lies around them cannot be compiled.

Only a call shows that: a shape may depend on the data, or an operator be used outside its limits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from onnxruntime import RunOptions

from tilestep.onnx.compiled import Runner
from tilestep.onnx.feeds import Feed


class WithFallback:
    def __init__(self, first: Runner, open_narrow: Callable[[], Runner], insists: bool) -> None:
        self._first, self._insists, self.has_run, self.why_left = first, insists, False, ""
        self._narrow: Callable[[], Runner] | None = cache(open_narrow)

    def run(self, feed: Feed, run_options: RunOptions | None) -> list[Any] | None:
        if (results := self._first.run(feed, run_options)) is None:
            return self._narrowly(lambda runner: runner.run(feed, run_options))
        self.has_run = True
        return results

    def explain(self, feed: Feed) -> list[str] | None:
        if (lines := self._first.explain(feed)) is None:
            return self._narrowly(lambda runner: runner.explain(feed))
        self.has_run = True
        return lines

    def _narrowly(self, call: Callable[[Runner], list[Any] | None]) -> list[Any] | None:
        self.why_left = self._first.why_left
        if (open_narrow := self._narrow) is None:
            return None
        if (results := call(narrow := open_narrow())) is not None:
            self.has_run = True
            self.why_left = f"only the recurrent nodes are: {self._first.why_left}"
        elif not narrow.has_run and not self._insists:
            self._narrow = None  # it would only repeat ONNX Runtime's work, and hold the weights
        return results

"""Plans for sequences whose length changes from call to call.

Building a program takes far longer than running a short sequence. So once a length has been seen to change, the program
is built on symbols. The plan for another length then replays the arithmetic that made the table, and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tilestep.runtime.memo import PlanCache
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Layout, Program

Described = Layout
Family = Planner


def plan_for_length(
    families: PlanCache[Family],
    key: Hashable,
    inputs: Mapping[str, Layout],
    axes: Mapping[str, int],
    build: Callable[[Mapping[str, Layout]], Program],
    hosted: bool = False,
) -> Plan:
    """Use a `Planner` instead."""
    unused: Any = None
    planner = families.get(key, lambda: Planner(unused, unused, hosted))
    planner.build, planner.varying = build, lambda inputs: axes
    try:
        return planner.plan(inputs)
    finally:
        planner.build = unused

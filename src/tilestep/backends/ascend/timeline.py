"""The simulator's events in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from tilestep.backends.ascend.meanings import CYCLES_PER_MICROSECOND
from tilestep.backends.ascend.simulate import Event


def trace(launches: Sequence[tuple[str, Sequence[Event]]]) -> dict[str, Any]:
    """Each launch's name and events. A core is a process, and a pipeline a thread."""
    records: list[dict[str, Any]] = []
    begun = 0.0
    for core, pipe in sorted({(event.core, event.pipe) for _, events in launches for event in events}):
        names = {"process_name": f"core {core} (estimated times)", "thread_name": pipe.name}
        records += [
            {"ph": "M", "name": k, "pid": core, "tid": int(pipe), "args": {"name": v}} for k, v in names.items()
        ]
    for name, events in launches:
        for event in events:
            source = f"{os.path.basename(event.where.file)}:{event.where.line}"
            records.append(
                {
                    "ph": "X",
                    "name": event.name,
                    "cat": name,
                    "pid": event.core,
                    "tid": int(event.pipe),
                    "ts": (begun + event.start) / CYCLES_PER_MICROSECOND,
                    "dur": (event.end - event.start) / CYCLES_PER_MICROSECOND,
                    "args": {"source": source, "cost": "an estimate"},
                }
            )
        begun += max((event.end for event in events), default=0)
    return {"traceEvents": records, "displayTimeUnit": "ns"}

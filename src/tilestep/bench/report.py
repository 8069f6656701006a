"""Results as a table, as JSON and as a plot."""

import json
import platform
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from tilestep.bench import peers
from tilestep.bench.race import Score
from tilestep.bench.rows import Result, Row
from tilestep.version import __version__

Results = Sequence[tuple[Row, Result]]


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def columns(lines: Sequence[Sequence[str]], left: Collection[int]) -> str:
    """Align a header and its lines, leaving out the columns that are empty below the header."""
    widths = {index: max(map(len, cells)) for index, cells in enumerate(zip(*lines, strict=True)) if any(cells[1:])}
    return "\n".join(
        "  ".join(f"{line[index]:{'<' if index in left else '>'}{width}}" for index, width in widths.items()).rstrip()
        for line in lines
    )


def machine() -> dict[str, Any]:
    from llvmlite import binding

    versions = {"tilestep": __version__, "python": platform.python_version()}
    for library in filter(peers.is_installed, peers.CELL_MODULES):
        module = (peers.CELL_MODULES[library] or [library])[0]
        versions[library] = metadata.version(metadata.packages_distributions()[module][0])
    return {"cpu": binding.get_host_cpu_name(), "system": f"{platform.system()} {platform.machine()}", **versions}


def class_means(results: Results) -> dict[str, dict[str, Any]]:
    """Per class, over the rows that have a ratio: the geometric mean, the worst, and how many lose."""
    ratios: dict[str, list[float]] = {}
    for row, result in results:
        if result.ratio is not None:
            ratios.setdefault(row.group, []).append(result.ratio)
    return {
        group: {
            "mean": statistics.geometric_mean(values),
            "worst": min(values),
            "rows": len(values),
            "losing": sum(value < 1 for value in values),
        }
        for group, values in ratios.items()
    }


def _cells(row: Row, result: Result) -> dict[str, str]:
    def shown(value: Any, form: Callable[[Any], str]) -> str:
        return "" if value is None else form(value)

    ours, rival = result.ours, result.rival
    times, error, megabytes = "{:.2f}x".format, "{:.0e}".format, lambda size: f"{size / 1e6:.1f} MB"
    baseline = result.baseline and (result.baseline.way if result.baseline.library == "tilestep" else "host")
    return {
        "class": row.group,
        "name": row.name,
        "shape": row.shape,
        "fastest peer": shown(rival, lambda score: f"{score.label} ({score.threads})"),
        "peer": shown(rival and rival.seconds, duration),
        "tilestep": "FAILED" if ours.failure else duration(ours.seconds),
        "ratio": shown(result.ratio, times),
        "of limit": shown(result.share_of_limit, "{:.0%}".format),
        "also": shown(result.baseline_ratio, lambda ratio: f"{times(ratio)} {baseline}"),
        "error": shown(ours.error, error),
        "peer's": shown(rival and rival.error, error),
        "memory": shown(ours.peak_bytes, megabytes),
        "peer's memory": shown(rival and rival.peak_bytes, megabytes),
    }


def table(results: Results, settings: Mapping[str, object]) -> str:
    about = [", ".join(f"{name} {value}" for name, value in facts.items()) for facts in (machine(), settings)]
    cells = [_cells(row, result) for row, result in results]
    parts = [
        "\n".join(about),
        columns([list(cells[0]), *(list(line.values()) for line in cells)], left=range(4)),
    ]
    if means := class_means(results):
        lines = [
            [group, f"{of['mean']:.2f}x", f"{of['worst']:.2f}x", f"{of['losing']} of {of['rows']}"]
            for group, of in means.items()
        ]
        parts.append(columns([["class", "geometric mean", "worst", "losing"], *lines], left={0}))
    failures = dict.fromkeys(
        f"{row.group} {row.name}: {score.label} has no time: {score.failure.splitlines()[0]}"
        for row, result in results
        for score in (result.ours, result.baseline, *result.peers)
        if score and score.failure
    )
    return "\n\n".join([*parts, "\n".join(failures)]).rstrip()


def score_record(score: Score | None) -> dict[str, Any] | None:
    return None if score is None else {**asdict(score), "seconds": score.seconds if score.rounds else None}


def write_json(results: Results, settings: Mapping[str, object], path: Path) -> None:
    rows = [
        {
            "class": row.group,
            "name": row.name,
            "shape": row.shape,
            "ratio": result.ratio,
            "share_of_limit": result.share_of_limit,
            "limit_seconds": result.limit,
            "flops": result.flops,
            **{name: score_record(getattr(result, name)) for name in ("ours", "rival", "baseline")},
            "peers": [score_record(score) for score in result.peers],
        }
        for row, result in results
    ]
    record = {"machine": machine(), "settings": settings, "classes": class_means(results), "rows": rows}
    path.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n")


def check_plot_format(path: str) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in formats:
        raise ValueError(f"cannot tell a plot format from {path!r}; expected a suffix among {', '.join(formats)}")


def plot(results: Results, path: Path) -> None:
    """A bar per row, from 1x to its ratio on a log scale, so that wins and losses read alike."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    rated = [(row, result.ratio) for row, result in results if result.ratio is not None]
    figure = Figure(figsize=(8, 1.5 + 0.25 * len(rated)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    for group, of in class_means(results).items():
        places, ratios = zip(*((at, ratio) for at, (row, ratio) in enumerate(rated) if row.group == group), strict=True)
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, label=f"{group}: {of['mean']:.2f}x")
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    extent = [1.0, *(ratio for _, ratio in rated)]
    axes.set_xlim(min(extent) / 1.4, max(extent) * 1.4)
    axes.set_yticks(range(len(rated)), [row.name for row, _ in rated])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set(major_locator=LogLocator(2), minor_locator=NullLocator(), major_formatter="{x:.3g}x")
    axes.set_xlabel("tilestep's speed over the fastest peer's")
    if rated:
        figure.legend(title="geometric mean", loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=150)

"""The benchmark on a GPU: against each of cuDNN's regimes, a user's cell against a loop, and `repeat_interleave`."""

import copy
import dataclasses
import itertools
import json
import math
import multiprocessing
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear
from torch.nn.utils.rnn import pack_padded_sequence

import tilestep as ts
import tilestep.torch
from tilestep.bench import workloads
from tilestep.bench.report import columns, duration
from tilestep.files import replacing

Call = Callable[[], Sequence[Tensor]]
USERS_CELL = "layer_norm_lstm"
TARGETS = {"standard": 2.0, "persistent, small": 1.2, "persistent, static": 1.2, "user's cell": 5.0, "repeat": 0.8}
_TOLERANCES = {"float32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}  # both sides round: float32 is TF32 by default
_SECONDS_A_TIMING, _ROUNDS = 0.05, 5
_SECONDS_A_CASE = 60  # after which it is taken to hang
_REPEATED_BYTES = 128 << 20  # more than L2 holds
_SPAWN = multiprocessing.get_context("spawn")


class Layer(NamedTuple):
    cell: str
    dtype: str
    hidden: int  # and inputs
    batch: int
    train: bool
    packed: bool = False
    steps: int = 128

    @property
    def regime(self) -> str:
        """cuDNN's, as PyTorch chooses it."""
        if self.cell == USERS_CELL or self.packed:
            return "standard" if self.packed else "user's cell"
        if self.hidden <= (128 if self.train else 192):
            return "persistent, small"
        round_sizes = self.hidden % 128 == 0 and self.hidden <= 1024 and self.batch % 8 == 0 and self.batch <= 128
        return "persistent, static" if (self.cell, self.dtype) == ("lstm", "float16") and round_sizes else "standard"

    def __str__(self) -> str:
        sizes = f"H={self.hidden} B={self.batch} T={self.steps}"
        return f"{self.cell} {self.dtype} {sizes}{' packed' * self.packed}{' training' * self.train}"

    def calls(self, place: torch.device) -> tuple[Call, Call]:
        """Ours, and the rival's."""
        torch.manual_seed(0)
        made: dict[str, Any] = {"device": place, "dtype": getattr(torch, self.dtype)}
        x, size = torch.randn(self.steps, self.batch, self.hidden, **made), self.hidden
        if self.cell == USERS_CELL:  # small hidden gains keep the recurrence from being chaotic
            module: Any = tilestep.torch.Recurrent(
                ts.cells.layer_norm_lstm, size, size, bias=False, init={"gain_u": 0.2}, **made
            )
            ours, theirs = module, lambda x: _layer_norm_loop(module, x)
        else:
            module = getattr(torch.nn, self.cell.upper())(size, size, **made).train(self.train)
            ours, theirs = tilestep.torch.accelerate(copy.copy(module)), module  # on the same parameters
        module.train(self.train)  # or cuDNN would keep its tape for inference too
        lengths = torch.linspace(self.steps, max(1, self.steps // 4), self.batch).long()
        input = pack_padded_sequence(x, lengths) if self.packed else x
        leaves = [(input.data if self.packed else x).requires_grad_(self.train), *module.parameters()]
        seed = torch.randn_like(leaves[0])

        def call(forward: Callable[[Any], Any]) -> Sequence[Tensor]:
            with torch.set_grad_enabled(self.train):
                y = forward(input)[0]
                y = y.data if self.packed else y
                return [y.detach(), *(torch.autograd.grad(y, leaves, seed) if self.train else ())]

        return lambda: call(ours), lambda: call(theirs)


def _layer_norm_loop(module: Any, x: Tensor) -> tuple[Tensor]:
    gain_x, gain_u, shift, gain_c, shift_c = (getattr(module, f"{name}_l0").flatten() for name in module.cell.params)
    y, c = [x.new_zeros(x.shape[1], len(gain_c))], x.new_zeros(())
    for from_x in layer_norm(linear(x, module.weight_ih_l0), gain_x.shape, gain_x, shift).unbind():
        i, f, g, o = (from_x + layer_norm(linear(y[-1], module.weight_hh_l0), gain_u.shape, gain_u)).chunk(4, 1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        y.append(o.sigmoid() * layer_norm(c, gain_c.shape, gain_c, shift_c).tanh())
    return (torch.stack(y[1:]),)


class Repeat(NamedTuple):
    workload: workloads.Repeat
    regime: str = "repeat"

    def __str__(self) -> str:
        return f"{self.workload.name}: {self.workload}"

    def calls(self, place: torch.device) -> tuple[Call, Call]:
        """The rival is a plain copy of the result."""
        array, counts = self.workload.draw(0)
        x, axis = torch.from_numpy(array).to(place), self.workload.axis
        repeats = counts if isinstance(counts, int) else torch.from_numpy(counts).to(place)
        expected = torch.repeat_interleave(x, repeats, axis)
        size = expected.shape[axis]
        return lambda: [tilestep.torch.repeat_interleave(x, repeats, axis, output_size=size)], lambda: [
            expected.clone()
        ]


def _enlarged(workload: workloads.Repeat) -> workloads.Repeat:
    """Until copying the result is bound by memory, and not by the launch."""
    size = math.prod(workload.shape) * np.dtype(workload.dtype).itemsize * np.mean(workload.repeats)
    first, *rest = workload.shape
    return dataclasses.replace(workload, shape=(first * math.ceil(_REPEATED_BYTES / size), *rest))


def cases() -> list[Layer | Repeat]:
    """The most telling come first, in case time runs out."""

    def layers(cells: Sequence[str], dtype: str, sizes: Sequence[int], batches: Sequence[int], **more: Any) -> Iterator:
        for hidden, batch, cell, train in itertools.product(sizes, batches, cells, (False, True)):
            yield Layer(cell, dtype, hidden, batch, train, **more)

    both = "lstm", "gru"
    return [
        *layers(both, "float16", (64, 128, 256, 512, 1024), (1, 16, 64, 256)),
        *layers([USERS_CELL], "float16", (64, 256, 1024), (1, 64), steps=64),
        *(Repeat(_enlarged(workload)) for workload in workloads.REPEAT if workload.group == "repeat"),
        *layers(both, "float32", (64, 256, 1024), (1, 32, 256)),
        *layers(both, "float16", (128, 512), (64,), packed=True),
        *layers(both, "bfloat16", (128, 512), (32,)),
    ]


def _seconds(call: Callable[[], Any], wait: Callable[[], None]) -> float:
    def mean(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    count = max(1, int(_SECONDS_A_TIMING / _ROUNDS / mean(2)))
    return statistics.median(mean(count) for _ in range(_ROUNDS))


def _captured(call: Call) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """How to replay the call as a CUDA graph, and what one replay gives. It has already run on the current stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = call()
    graph.replay()
    return graph.replay, results


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """In the 2-norm. On the CPU, this would take longer than the timings."""
    if found.shape != expected.shape:
        return math.inf
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    return error.nan_to_num(math.inf).item()


def _timings(case: Layer | Repeat, place: torch.device) -> Iterator[tuple[str, str, float]]:
    from tilestep.runtime.cuda import synchronize

    ours, theirs = case.calls(place)
    expected, tolerance = theirs(), _TOLERANCES[case.dtype] if isinstance(case, Layer) else 0
    for way in ("eager", "graph") if place.type == "cuda" else ("eager",):
        for side, call in {"tilestep": ours, "rival": theirs}.items():
            run, results = _captured(call) if way == "graph" else (call, call())
            error = max(_relative_error(*pair) for pair in zip(results, expected, strict=True))
            if error > tolerance:
                raise ValueError(f"{side}, {way}: relative error {error:.1e}, allowed {tolerance:.1e}")
            yield side, way, _seconds(run, synchronize)


def measure(case: Layer | Repeat, place: torch.device) -> dict[str, Any]:
    """Each side's seconds, eagerly and as a graph, if the answers agree."""
    record: dict[str, Any] = {"case": str(case), "regime": case.regime}
    try:
        with torch.cuda.stream(torch.cuda.Stream() if place.type == "cuda" else None):  # the default one has no capture
            for side, way, seconds in _timings(case, place):
                record.setdefault(side, {})[way] = seconds
    except Exception as error:
        return record | {"failure": f"{type(error).__name__}: {error}", "crashed": not isinstance(error, ValueError)}
    return record | {"ratio": min(record["rival"].values()) / min(record["tilestep"].values())}


def table(records: Sequence[dict[str, Any]]) -> str:
    ways = list(itertools.product(("tilestep", "rival"), ("eager", "graph")))
    lines = [["case", "regime", *map(" ".join, ways), "ratio"]]
    for record in records:
        times = [record.get(side, {}).get(way) for side, way in ways]
        ratio = f"{record['ratio']:.2f}" if "ratio" in record else "failed"
        lines.append([record["case"], record["regime"], *(duration(t) if t else "-" for t in times), ratio])
    means = [
        f"{regime}: geometric mean {statistics.geometric_mean(ratios):.2f} over {len(ratios)} rows; target {target}"
        for regime, target in TARGETS.items()
        if (ratios := [record["ratio"] for record in records if record["regime"] == regime and "ratio" in record])
    ]
    failures = [f"{record['case']}: {record['failure']}" for record in records if "failure" in record]
    return "\n".join([columns(lines, (0, 1)), "", *means, *failures])


def _compile(case: Layer | Repeat) -> None:
    """Fills Triton's disk cache. A failure shows again, and is recorded, when the case is measured."""
    tilestep.torch.force_gpu_kernels()
    with suppress(Exception):
        case.calls(torch.device("cuda"))[0]()
        torch.cuda.synchronize()


def _measure_on_gpu(case: Layer | Repeat) -> dict[str, Any]:
    tilestep.torch.force_gpu_kernels()
    return measure(case, torch.device("cuda"))


def in_turn(jobs: Sequence[Callable[[], dict[str, Any]]], deadline: float) -> Iterator[dict[str, Any]]:
    """Their records. A fault on the GPU spoils its whole process, so one that has crashed or hangs is replaced."""
    pending = deque(jobs)
    while pending and time.monotonic() < deadline:
        with _SPAWN.Pool(1) as pool:
            record: dict[str, Any] = {}
            while pending and not record.get("crashed") and (left := deadline - time.monotonic()) > 0:
                try:
                    record = pool.apply_async(pending.popleft()).get(min(left, _SECONDS_A_CASE))
                except multiprocessing.TimeoutError:
                    record = {"failure": "no answer in time", "crashed": True}
                yield record
    yield from ({"failure": "out of time"} for _ in pending)


def run(folder: Path, seconds: float, processes: int) -> bool:
    """Writes gpu.txt and gpu.json. Gives whether every case was measured in time, and gave the right answer."""
    import triton

    deadline, chosen = time.monotonic() + seconds, cases()
    machine = {"gpu": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version()}
    machine |= {module.__name__: module.__version__ for module in (ts, torch, triton)}
    with _SPAWN.Pool(processes) as pool:
        pool.map_async(_compile, chosen, 1).wait(seconds / 2)
    found = in_turn([partial(_measure_on_gpu, case) for case in chosen], deadline)
    records = [{"case": str(case), "regime": case.regime} | record for case, record in zip(chosen, found, strict=True)]
    text = f"{machine}\n{table(records)}\n"
    for name, content in {"gpu.txt": text, "gpu.json": json.dumps({"machine": machine, "rows": records})}.items():
        with replacing(folder / name) as path:
            path.write_text(content)
    print(text)
    return not any("failure" in record for record in records)

"""The benchmark on a GPU: against each of cuDNN's regimes, a user's cell against a loop, and `repeat_interleave`."""

import copy
import dataclasses
import itertools
import math
import multiprocessing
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
from torch.nn.utils.rnn import pack_padded_sequence

import tilestep as ts
import tilestep.torch
from tilestep.bench import report, workloads
from tilestep.bench.custom import torch_loop
from tilestep.bench.race import Contestant, Prepared, Score, race
from tilestep.bench.rows import Result, Row, fastest
from tilestep.files import replacing

Call = Callable[[], Sequence[Any]]  # tensors, which the harness takes as it does arrays
USERS_CELL = "layer_norm_lstm"
TARGETS = {"standard": 2.0, "persistent, small": 1.2, "persistent, static": 1.2, "user's cell": 5.0, "repeat": 0.8}
_TOLERANCES = {"float32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}  # both sides round: float32 is TF32 by default
_BUDGET = 0.2  # seconds of timing for a case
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
            weights = {name.removesuffix("_l0"): weight for name, weight in module.named_parameters()}
            ours, theirs = module, lambda x: [torch_loop(weights, x)]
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


def _prepared(call: Call, way: str) -> Prepared:
    from tilestep.runtime.cuda import synchronize

    if way == "eager":
        return Prepared(call, list, wait=synchronize)
    graph = torch.cuda.CUDAGraph()  # the eager way has already run on the current stream
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = call()
    return Prepared(graph.replay, lambda _: list(results), wait=synchronize)


def measure(case: Layer | Repeat, place: torch.device) -> Result:
    """Each side runs eagerly and as a CUDA graph, and counts with the faster. Neither may fail."""
    on_gpu, tolerance = place.type == "cuda", _TOLERANCES[case.dtype] if isinstance(case, Layer) else 0
    with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):  # the default one has no capture
        calls = dict(zip(("tilestep", "pytorch"), case.calls(place), strict=True))
        ours, rivals = (
            [Contestant(library, way, 1, partial(_prepared, call, way)) for way in ("eager", "graph")[: 1 + on_gpu]]
            for library, call in calls.items()
        )
        scores = race(ours, rivals, list(calls["pytorch"]()), tolerance, _BUDGET)
    failed = next((score for score in scores if score.failure), None)
    if failed:
        return _failed(f"{failed.label}: {failed.failure}")
    return Result(fastest(scores, "tilestep") or scores[0], scores[len(ours) :], baseline=scores[0])


def _failed(reason: str) -> Result:
    return Result(Score("tilestep", "", 1, failure=reason))


def _compile(case: Layer | Repeat) -> None:
    """Fills Triton's disk cache. A failure shows again, and is recorded, when the case is measured."""
    tilestep.torch.force_gpu_kernels()
    with suppress(Exception):
        case.calls(torch.device("cuda"))[0]()
        torch.cuda.synchronize()


def _measure_on_gpu(case: Layer | Repeat) -> Result:
    tilestep.torch.force_gpu_kernels()
    return measure(case, torch.device("cuda"))


def in_turn(jobs: Sequence[Callable[[], Result]], deadline: float) -> Iterator[Result]:
    """A fault on the GPU spoils its whole process, so one in which a job has failed or hangs is replaced."""
    pending = deque(jobs)
    while pending and time.monotonic() < deadline:
        with _SPAWN.Pool(1) as pool:
            while pending and (left := deadline - time.monotonic()) > 0:
                try:
                    result = pool.apply_async(pending.popleft()).get(min(left, _SECONDS_A_CASE))
                except multiprocessing.TimeoutError:
                    result = _failed("no answer in time")
                except Exception as error:
                    result = _failed(f"{type(error).__name__}: {error}")
                yield result
                if result.ours.failure:
                    break
    yield from (_failed("out of time") for _ in pending)


def run(folder: Path, seconds: float, processes: int) -> bool:
    """Writes gpu.txt and gpu.json. Gives whether every case was measured in time, and gave the right answer."""
    import triton

    deadline, chosen = time.monotonic() + seconds, cases()
    setup = {"gpu": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version(), "triton": triton.__version__}
    with _SPAWN.Pool(processes) as pool:
        pool.map_async(_compile, chosen, 1).wait(seconds / 2)
    rows = [Row(case.regime, str(case), "", partial(_measure_on_gpu, case)) for case in chosen]
    results = list(zip(rows, in_turn([row.measure for row in rows], deadline), strict=True))
    text = f"{report.table(results, setup)}\n\ntargets: {TARGETS}\n"
    with replacing(folder / "gpu.txt") as text_path, replacing(folder / "gpu.json") as json_path:
        text_path.write_text(text)
        report.write_json(results, setup, json_path)
    print(text)
    return not any(result.ours.failure for _, result in results)

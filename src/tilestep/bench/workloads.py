"""The shapes that are timed: named ones that follow models in use, and seeded draws of fresh ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

GATES = {"lstm": 4, "gru": 3}


@dataclass(frozen=True)
class StackShape:
    group: str
    name: str
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1
    shortest: int | None = None  # a ragged batch has lengths from this to `steps`

    def layer_inputs(self, layer: int) -> int:
        return self.directions * self.hidden if layer else self.inputs

    @property
    def matrix_elements(self) -> int:
        columns = sum(self.layer_inputs(layer) + self.hidden for layer in range(self.layers))
        return self.directions * GATES[self.cell] * self.hidden * columns

    @property
    def is_one_cell_step(self) -> bool:
        return self.steps == self.layers == self.directions == 1

    def __str__(self) -> str:
        steps = self.steps if self.shortest is None else f"{self.shortest}-{self.steps}"
        sizes = f"T={steps} B={self.batch} I={self.inputs} H={self.hidden}"
        return f"{self.cell.upper()} {sizes} {self.layers}x{self.directions}"


@dataclass(frozen=True)
class Repeat:
    group: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    axis: int
    repeats: int | tuple[int, int]  # one count, or the inclusive range of a count per element

    def draw(self, seed: int) -> tuple[np.ndarray, int | np.ndarray]:
        """The input and its repeats."""
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 255, self.shape).astype(self.dtype)
        if isinstance(self.repeats, int):
            return x, self.repeats
        return x, rng.integers(*self.repeats, size=self.shape[self.axis], endpoint=True)

    def __str__(self) -> str:
        repeats = self.repeats if isinstance(self.repeats, int) else "{}-{}".format(*self.repeats)
        return f"{self.dtype} {'x'.join(map(str, self.shape))} axis={self.axis} by {repeats}"


RECURRENT = (
    StackShape("stream", "vad-step", "lstm", 1, 1, 128, 128),  # Silero VAD
    StackShape("stream", "denoise-step", "gru", 1, 1, 256, 256),  # DeepFilterNet
    StackShape("stream", "band-step", "gru", 1, 33, 8, 8),  # GTCRN
    StackShape("single", "vad-clip", "lstm", 1000, 1, 128, 128),  # Silero VAD
    StackShape("single", "denoise-clip", "gru", 500, 1, 256, 256),  # DeepFilterNet
    StackShape("single", "amp", "lstm", 2048, 1, 1, 18, 3),  # Neural Amp Modeler
    StackShape("single", "diarise", "lstm", 589, 1, 60, 128, 4, 2),  # pyannote
    StackShape("single", "tts", "lstm", 200, 1, 640, 256, 1, 2),  # Kokoro
    StackShape("single", "codec", "lstm", 150, 1, 512, 512, 2),  # EnCodec
    StackShape("batch", "predictor-step", "lstm", 1, 16, 640, 640),  # RNN-T
    StackShape("batch", "separate", "lstm", 100, 64, 128, 128, 1, 2),  # DPRNN
    StackShape("batch", "speaker", "lstm", 160, 16, 40, 256, 3),  # Resemblyzer
    StackShape("batch", "tagger", "lstm", 40, 64, 100, 200, 2, 2, shortest=5),  # Stanza
    StackShape("batch", "forecast", "lstm", 168, 32, 40, 40, 2),  # DeepAR
    StackShape("batch", "denoise-batch", "gru", 100, 32, 384, 384),  # RNNoise
    StackShape("batch", "wide", "gru", 50, 64, 1024, 1024),
)

REPEAT = (
    Repeat("repeat", "kv-heads", "float16", (1, 8, 2048, 128), 1, 4),
    Repeat("repeat", "durations", "float32", (400, 512), 0, (1, 11)),
    Repeat("repeat", "durations-last", "float32", (512, 400), 1, (1, 11)),
    Repeat("repeat", "csr-rows", "int64", (1_000_000,), 0, (0, 7)),
    Repeat("repeat", "upsample", "float32", (64, 16000), 1, 2),
    Repeat("repeat", "pixels", "uint8", (1080, 1920), 1, 3),
    Repeat("repeat-call", "sixteen", "float32", (16,), 0, 2),  # a class of its own: it times the call, not the copy
)

# Bounds on a drawn shape, which keep a row to about a second. Draws beyond them are discarded.
MAX_FLOPS = 4e9
MAX_MATRIX_ELEMENTS = 2e7
MAX_MATRIX_READS = 4e8
MAX_CELL_STEPS = 100_000
MAX_ACTIVATIONS = 4e6
REPEAT_OUTPUT_BYTES = (1e5, 6e7)


def _log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def _is_affordable(shape: StackShape) -> bool:
    tokens = shape.steps * shape.batch
    return (
        2 * tokens * shape.matrix_elements <= MAX_FLOPS
        and shape.matrix_elements <= MAX_MATRIX_ELEMENTS
        and shape.steps * shape.matrix_elements <= MAX_MATRIX_READS
        and shape.steps * shape.layers * shape.directions <= MAX_CELL_STEPS
        and tokens * max(shape.inputs, shape.directions * shape.hidden) <= MAX_ACTIVATIONS
    )


def _fresh_recurrent(group: str, rng: np.random.Generator) -> Iterator[StackShape]:
    drawn = 0
    while True:
        cell, layers, directions = str(rng.choice(list(GATES))), int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 2]))
        hidden = _log_uniform(rng, 3, 2048)
        inputs = _log_uniform(rng, max(1, hidden // 16), min(2048, 4 * hidden))
        steps, batch, shortest = 1, 1, None
        if group == "stream":  # small cells often step a row per frequency band
            batch, directions = (_log_uniform(rng, 1, 64) if hidden <= 32 else 1), 1
        elif group == "single":
            steps = _log_uniform(rng, 8, 100_000)
        else:
            steps, batch = _log_uniform(rng, 1, 2000), _log_uniform(rng, 2, 1000)
            if steps > 1 and rng.random() < 0.25:
                shortest = int(rng.integers(1, steps))
        shape = StackShape(group, f"{group}-{drawn}", cell, steps, batch, inputs, hidden, layers, directions, shortest)
        if _is_affordable(shape):
            drawn += 1
            yield shape


def _fresh_repeats(rng: np.random.Generator) -> Iterator[Repeat]:
    drawn = 0
    while True:
        dtype = str(rng.choice(["uint8", "float16", "float32", "int64"]))
        rank = int(rng.integers(1, 5))
        shape = tuple(_log_uniform(rng, 2, 4_000_000 // 12 ** (rank - 1)) for _ in range(rank))
        most = _log_uniform(rng, 2, 32)
        repeats = most if rng.random() < 0.5 else (int(rng.integers(2)), most)
        output_bytes = math.prod(shape) * np.dtype(dtype).itemsize * np.mean(repeats)
        if REPEAT_OUTPUT_BYTES[0] <= output_bytes <= REPEAT_OUTPUT_BYTES[1]:
            yield Repeat("repeat", f"repeat-{drawn}", dtype, shape, int(rng.integers(rank)), repeats)
            drawn += 1


def recurrent(sweep: int | None, seed: int) -> list[StackShape]:
    """The named shapes, or `sweep` fresh ones per class. A longer sweep extends a shorter one of the same seed."""
    if sweep is None:
        return list(RECURRENT)
    return [
        shape
        for index, group in enumerate(("stream", "single", "batch"))
        for shape in islice(_fresh_recurrent(group, np.random.default_rng([seed, index])), sweep)
    ]


def repeats(sweep: int | None, seed: int) -> list[Repeat]:
    return list(REPEAT if sweep is None else islice(_fresh_repeats(np.random.default_rng(seed)), sweep))

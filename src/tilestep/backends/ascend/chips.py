"""The chips: their buffers, their pipelines and their supply of flags."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

VECTOR_CORES = 2  # in a cluster, beside one cube core
BLOCK = 32  # bytes; every row of a vector tile starts on such a boundary
FRACTAL = 16  # the matrix unit takes both axes in multiples of this
MAX_ROWS = 4095  # of one transfer, and of each axis of one product
MAX_MATRIX_STRIDE = 65535  # elements between the rows that a transfer into L1 reads
ALIGNMENTS = {"UB": BLOCK, "L1": 512, "L0A": 512, "L0B": 512, "L0C": 1024}


class Pipe(IntEnum):
    """The pipelines of a cluster: four on a vector core, and four on its cube core. The two share no buffer."""

    S = 0
    V = 1
    MTE2 = 2
    MTE3 = 3
    CUBE_MTE2 = 4
    MTE1 = 5
    M = 6
    FIX = 7

    @property
    def on_cube(self) -> bool:
        return self >= Pipe.CUBE_MTE2


class Chip(NamedTuple):
    name: str
    family: str
    capacities: Mapping[str, int]  # bytes
    overlapping: frozenset[Pipe]  # these may start an instruction before the last one has finished
    cores: int = 24  # clusters that a plan counts on by default; parts differ
    events: int = 8  # ids for each pair of pipelines
    core_events: int = 11  # ids between a cube core and its vector cores; SYNCALL owns those above


def _capacities(vector: int, accumulator: int) -> dict[str, int]:
    return {"UB": vector << 10, "L1": 512 << 10, "L0A": 64 << 10, "L0B": 64 << 10, "L0C": accumulator << 10}


# On A2 and A3, some instructions borrow the last 8 KiB of the 192 KiB vector buffer.
_A2A3 = "A2/A3", _capacities(184, 128), frozenset(Pipe) - {Pipe.S}
_A5 = "A5", _capacities(256, 256), frozenset({Pipe.MTE2, Pipe.MTE3, Pipe.CUBE_MTE2, Pipe.FIX})
CHIPS = {chip.name: chip for chip in (Chip("910B", *_A2A3), Chip("910_93", *_A2A3), Chip("950", *_A5))}


def chip_named(name: str | Chip) -> Chip:
    if isinstance(name, Chip):
        return name
    if not isinstance(name, str) or name not in CHIPS:
        raise ValueError(f"chip is {name!r}; expected one of {', '.join(CHIPS)}")
    return CHIPS[name]


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

"""Names for cells, as an operator's arguments can hold a string but not a Python object."""

from __future__ import annotations

import itertools

from tilestep.ops.recurrent import CellDefinition, cells

CELLS: dict[str, CellDefinition] = {}


def name_of(cell: CellDefinition) -> str:
    """The same in every process that defines the cell once, so that a saved graph finds it again."""
    stem = f"{cell.body.__module__}.{cell!r}".removeprefix(f"{cells.__name__}.")
    names = (f"{stem}#{number}" if number else stem for number in itertools.count())
    return next(name for name in names if CELLS.setdefault(name, cell) is cell)


def cell_named(name: str) -> CellDefinition:
    if name not in CELLS:
        raise ValueError(f"no cell is called {name!r} here; build a tilestep.torch.Recurrent of it first")
    return CELLS[name]


OF_MODE = {
    "LSTM": name_of(cells.lstm),
    "GRU": name_of(cells.gru),
    "RNN_TANH": name_of(cells.elman),
    "RNN_RELU": name_of(cells.elman.with_options(nonlinearity="relu")),
}
PROJECTED_LSTM = name_of(cells.projected_lstm)

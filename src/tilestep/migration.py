"""Opens what earlier releases stored: pickles and exported programs name our modules and cells by path."""

from __future__ import annotations

import ast
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilestep.recurrent import Cell, cells

MOVED = {
    "tilestep.ops.recurrent.api": {"_find": f"{__name__}:_stored_cell"},
    "tilestep.torch.swap": {"_blank": "tilestep.torch.acceleration:blank_accelerated"},
    "tilestep.weights.activations": {
        "keras_rnn": "tilestep:cells.elman",
        "keras_gru": "tilestep:cells.gru",
        "keras_reset_before_gru": "tilestep:cells.reset_before_gru",
        "keras_lstm": "tilestep:cells.lstm",
    },
}
"""For each module that is gone, where its stored names are now."""


def _stored_cell(module: str, name: str, options: dict[str, Any]) -> Cell:
    cell = pkgutil.resolve_name(f"{module}:{name}".replace("tilestep.ops.recurrent.cells:", "tilestep:cells."))
    return cell.with_options(**options) if options else cell


def renamed_cell(text: str) -> Cell | None:
    """The library's cell that an exported program calls `text`, such as "elman(nonlinearity='relu')"; or None.

    The text comes from a file, so it is only parsed, and imports nothing.
    """
    try:
        node = ast.parse(text.partition("#")[0], mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        return None
    module, _, name = ast.unparse(call.func).rpartition(".")
    if module:
        name = MOVED.get(module, {}).get(name, "").removeprefix("tilestep:cells.")
    cell = getattr(cells, name, None)
    if not isinstance(cell, Cell):
        return None
    return cell.with_options(**options) if options else cell


class _MovedModules:
    """A finder and loader, which Python asks only after it has found no real module."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: pkgutil.resolve_name(path) for name, path in MOVED[module.__name__].items()})


sys.meta_path.append(_MovedModules())

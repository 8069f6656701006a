"""Where Keras puts recurrent cells in HDF5: by layers' names in `.h5`, and by class in `.keras` and `.weights.h5`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import h5py
import ml_dtypes
import numpy as np

from tilestep.runtime.arrays import Array
from tilestep.weights.keras_config import Names

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")  # the second is TensorFlow 2.13's
_ROLES = ("kernel", "recurrent_kernel", "bias")


class StoredCell(NamedTuple):
    layer: Names
    backward: bool
    weights: list[Array]  # the kernel, the recurrent kernel, and any bias
    is_plain: bool  # it has no other weights


class Store:
    def __init__(self, file: h5py.File) -> None:
        self.root = file.get("model_weights", file)
        self.by_class = "vars" in file and "layer_names" not in file.attrs
        self.groups: set[Names] = set()
        self.datasets: defaultdict[Names, list[str]] = defaultdict(list)  # their paths, by folder
        self.root.visititems(self._visit)
        self.with_sublayers = {folder[:depth] for folder in self.datasets for depth in range(len(folder))}

    def _visit(self, path: str, item: h5py.HLObject) -> None:
        names = tuple(name for name in re.split(r"[/\\]", path) if not (self.by_class and name in _LAYER_LISTS))
        if isinstance(item, h5py.Dataset) and not (self.by_class and names[0] in ("optimizer", "metrics")):
            self.datasets[names[: -2 if self.by_class else -1]].append(path)  # by class, they lie in `vars`
        elif isinstance(item, h5py.Group):
            self.groups.update(names[:depth] for depth in range(1, len(names) + 1))

    def keys(self, layer: Names) -> tuple[tuple[str, int], ...]:
        """As `Layer.keys`. The numbers in the names only give the order, as TensorFlow 2.13 skips some."""
        keys = []
        for depth, name in enumerate(layer):
            key, number = _numbered(name)
            siblings = [_numbered(group[-1]) for group in self.groups if group[:-1] == layer[:depth]]
            keys.append((key, sum(other == key and earlier < number for other, earlier in siblings)))
        return tuple(keys)

    def cells(self) -> Iterator[StoredCell]:
        """Those of one layer come in their order."""
        for folder, paths in self._by_class() if self.by_class else self._by_name():
            if len(paths) < 2 or self.root[paths[1]].ndim != 2:  # a convolutional LSTM has more axes
                continue
            # The layer's folder holds that of its cell, which may be a stack of cells.
            if self.by_class:
                layer = folder[: -1 if folder[-1] == "cell" else -3]
            elif len(folder) > 2 and "stacked_rnn_cells" in folder[-2]:
                layer = folder[:-2]
            else:
                layer = folder[:-1] if len(folder) > 2 and "cell" in folder[-1] else folder
            side = re.match("(forward|backward)_", layer[-1]) if layer[-1] not in (*layer[:-1], layer[0]) else None
            roles = [_role(path) for path in paths]
            is_plain = folder not in self.with_sublayers and (self.by_class or roles == list(_ROLES[: len(roles)]))
            weights = [_array(self.root[path]) for path in paths]
            yield StoredCell(layer[:-1] if side else layer, bool(side and side[1] == "backward"), weights, is_plain)

    def _by_class(self) -> Iterator[tuple[Names, list[str]]]:
        for folder in sorted(self.datasets, key=lambda folder: [*map(_numbered, folder)]):
            if folder[-1:] == ("cell",) or folder[-3:-1] == ("cell", "cells"):
                yield folder, sorted(self.datasets[folder])

    def _by_name(self) -> Iterator[tuple[Names, list[str]]]:
        """Before TensorFlow 2, stacked cells share a folder."""
        order = {
            f"{layer}/{name.decode() if isinstance(name, bytes) else name}": position
            for layer, group in self.root.items()
            for position, name in enumerate(group.attrs.get("weight_names", ()))
        }
        for folder, paths in sorted(self.datasets.items(), key=lambda item: order.get(item[1][0], 0)):
            cells: list[list[str]] = [[]]
            for path in sorted(paths, key=lambda path: (order.get(path, 0), _role(path) == "bias")):
                if _role(path) == "kernel" and "kernel" in map(_role, cells[-1]):
                    cells.append([])
                cells[-1].append(path)
            yield from ((folder, cell) for cell in cells if "recurrent_kernel" in map(_role, cell))


def _numbered(name: str) -> tuple[str, int]:
    key, _, number = name.rpartition("_")
    return (key, int(number)) if number.isdecimal() else (name, 0)


def _role(path: str) -> str:
    return _numbered(path.rpartition("/")[2].partition(":")[0])[0]


def _array(dataset: h5py.Dataset) -> Array:
    if dataset.size and not dataset.id.get_storage_size():  # HDF5 would give zeros, of any size
        raise ValueError(f"{dataset.name} was never written")
    array = np.asarray(dataset)
    return array.view(ml_dtypes.bfloat16) if dataset.attrs.get("dtype") == "bfloat16" else array

"""Lets `torch.compile` into our subclasses of `nn.RNN`, `nn.GRU` and `nn.LSTM`, and into no others.

Dynamo refuses those classes unless `allow_rnn` is set. That setting holds for one thread only, and has PyTorch's own
modules unrolled for each length; so it is set just while Dynamo looks at one of ours. Importing Dynamo takes a second,
which is left to whoever uses it.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def admit(ours: type) -> None:
    if _DYNAMO in sys.modules:
        _admit_now(ours)
    else:
        sys.meta_path.insert(0, _OnImport(ours))


def _admit_now(ours: type) -> None:
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    wrap = VariableBuilder.wrap_module

    def wrap_module(builder: Any, value: Any) -> Any:
        with config.patch(allow_rnn=config.allow_rnn or isinstance(value, ours)):
            return wrap(builder, value)

    VariableBuilder.wrap_module = wrap_module  # type: ignore[method-assign,assignment]


class _OnImport:
    def __init__(self, ours: type) -> None:
        self.ours = ours

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _DYNAMO else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _admit_now(self.ours)

            spec.loader.exec_module = exec_module
        return spec

"""The drop-ins. Each makes its namesake in `torch.nn`, accelerated, so that tools which know that class know it too."""

from __future__ import annotations

import functools
from abc import ABCMeta
from typing import Any

from torch import nn

from tilestep.torch.acceleration import is_accelerated, mark

_ORIGINAL_OF: dict[type, type] = {}


class _DropIn(ABCMeta):  # which is the metaclass that users' own subclasses most often bring
    def __instancecheck__(cls, instance: Any) -> bool:
        if cls in _ORIGINAL_OF:
            return isinstance(instance, _ORIGINAL_OF[cls]) and is_accelerated(instance)
        return super().__instancecheck__(instance)


def _drop_in(kind: Any) -> Any:
    """A module becomes an accelerated original once it is built or unpickled. A user's subclass keeps its class."""

    def then_accelerated(name: str) -> Any:
        @functools.wraps(getattr(kind, name))
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            getattr(super(kind, self), name)(*args, **kwargs)
            self.__class__ = _ORIGINAL_OF.get(type(self), type(self))
            mark(self)

        return method

    _ORIGINAL_OF[kind] = kind.__base__
    kind.__init__, kind.__setstate__ = then_accelerated("__init__"), then_accelerated("__setstate__")
    return kind


@_drop_in
class RNN(nn.RNN, metaclass=_DropIn):
    """`torch.nn.RNN` on tilestep's kernels."""


@_drop_in
class GRU(nn.GRU, metaclass=_DropIn):
    """`torch.nn.GRU` on tilestep's kernels."""


@_drop_in
class LSTM(nn.LSTM, metaclass=_DropIn):
    """`torch.nn.LSTM` on tilestep's kernels."""


@_drop_in
class RNNCell(nn.RNNCell, metaclass=_DropIn):
    """`torch.nn.RNNCell` on tilestep's kernels."""


@_drop_in
class GRUCell(nn.GRUCell, metaclass=_DropIn):
    """`torch.nn.GRUCell` on tilestep's kernels."""


@_drop_in
class LSTMCell(nn.LSTMCell, metaclass=_DropIn):
    """`torch.nn.LSTMCell` on tilestep's kernels."""

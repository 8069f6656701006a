"""For the plan phase of operators: a size there is an int, or a symbol that stands for any of many."""

from typing import Any

from tilestep.ir.symbols import Symbol, maximum, minimum, recorded

__all__ = ["is_symbol", "is_zero", "maximum", "minimum", "recorded"]


def is_symbol(size: Any) -> bool:
    return type(size) is Symbol


def is_zero(size: Any) -> bool:
    """Whether it is 0 whatever the symbols are."""
    return type(size) is int and size == 0

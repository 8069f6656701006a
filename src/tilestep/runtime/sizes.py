"""For the plan phase of operators: a size there is an int, or a symbol that stands for any of many."""

from typing import Any

from tilestep.ir.symbols import Symbol, advice, has_changed, maximum, minimum, recorded

__all__ = ["advice", "has_changed", "is_same", "is_symbol", "is_zero", "maximum", "minimum", "recorded"]


def is_symbol(size: Any) -> bool:
    return type(size) is Symbol


def is_same(a: Any, b: Any) -> bool:
    """`a == b`, for a shortcut that need not be taken: sizes that differ when recorded leave no guard."""
    return recorded(a) == recorded(b) and a == b


def is_zero(size: Any) -> bool:
    """Whether it is 0 whatever the symbols are."""
    return type(size) is int and size == 0

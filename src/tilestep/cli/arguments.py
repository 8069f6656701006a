"""Argument types that sub-commands share."""

import argparse
import math


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time in seconds above zero, got {text!r}")
    return float(text)


def names(text: str) -> list[str]:
    """A comma-separated list."""
    return list(dict.fromkeys(name.strip() for name in text.split(",")))

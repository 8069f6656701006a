"""Argument types that sub-commands share."""

import argparse
import ast
import math
import sys
from collections.abc import Callable
from typing import Any

from tilestep.runtime.native.layout import MAX_THREADS


def positive_int(text: str, most: int = sys.maxsize) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {text!r}")
    if int(text) > most:
        raise argparse.ArgumentTypeError(f"expected at most {most:,}, got {text!r}")
    return int(text)


def up_to(most: int) -> Callable[[str], int]:
    return lambda text: positive_int(text, most)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time in seconds above zero, got {text!r}")
    return float(text)


def names(text: str) -> list[str]:
    """A comma-separated list."""
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.isdecimal() for size in sizes.split(",") if sizes):
        raise argparse.ArgumentTypeError(f"expected a name and whole numbers, such as x=100,1,16, got {text!r}")
    return name, tuple(int(size) for size in sizes.split(",") if sizes)


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return key, value


def add_stack_arguments(parser: argparse.ArgumentParser) -> None:
    """What `weights.load` takes besides the path."""
    add = parser.add_argument
    add("--prefix", action="append", help="which of the file's recurrent layers; repeat it to stack several")
    add(
        "--option",
        action="append",
        type=_option,
        default=[],
        metavar="KEY=VALUE",
        help="an option of the stack, such as nonlinearity=relu, batch_first=True or dtype=float32",
    )


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=up_to(MAX_THREADS), metavar="N", help="the most threads to use (default: all)"
    )

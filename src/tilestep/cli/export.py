"""Compile a model or saved recurrent weights to an object file and a C header, or to C++ for an Ascend NPU."""

import argparse
import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.cli.arguments import add_stack_arguments, names, positive_int
from tilestep.cli.model import load_stack
from tilestep.export import CPUS, SYSTEMS, to_c
from tilestep.export.stacks import OPTIONAL_INPUTS
from tilestep.ops.recurrent import PRECISIONS
from tilestep.recurrent import Stack

_FOR_STACKS = ("prefix", "option", "batch", "steps", "inputs", "ascend")
_FOR_C = ("system", "shape", "size", "constant", "max_size", "weights_at_run_time")


def _named(convert: Callable[[str], Any], example: str) -> dict[str, Any]:
    """The settings of an option that takes NAME=VALUE, and may be repeated."""

    def parse(text: str) -> tuple[str, Any]:
        name, _, value = text.rpartition("=")
        try:
            if name:
                return name, convert(value)
        except (ValueError, OSError, EOFError) as error:
            raise argparse.ArgumentTypeError(f"cannot read {value!r}: {error}") from None
        raise argparse.ArgumentTypeError(f"expected a name and a value, such as {example}, got {text!r}")

    return {"action": "append", "type": parse, "default": [], "metavar": example}


def _shape(text: str) -> list[int | str]:
    sizes = [size.strip() for size in text.split(",") if size]
    return [size if size.isidentifier() else positive_int(size) for size in sizes]


def _numbers(text: str) -> Any:
    if text.endswith(".npy"):
        return np.load(text)
    try:
        return np.array(ast.literal_eval(text.title()))  # true is True
    except (ValueError, SyntaxError):
        raise ValueError("expected a number, a list of numbers or a .npy file") from None


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX, NAM, RTNeural or GuitarML model, or saved weights")
    add("--name", default="model", help="of the files, and the prefix of every C name (default: %(default)s)")
    add("-o", "--output", default=".", metavar="FOLDER", help="where to write them (default: here)")
    add("--cpu", default="native", help=f"one of {', '.join(CPUS)}, or several levels of x86 with commas")
    add("--system", choices=SYSTEMS, help="the operating system to compile for (default: this machine's)")
    add("--shape", **_named(_shape, "x=1,steps,16"), help="an input's shape; a name is a free size")
    add("--size", **_named(positive_int, "batch=1"), help="fix a free size")
    add("--max-size", **_named(positive_int, "steps=64"), help="bound a free size, which bounds the workspace")
    add("--constant", **_named(_numbers, "sr=16000"), help="fix an input to numbers, or to a .npy file")
    add("--precision", choices=PRECISIONS, help="multiply in integers, which is faster and less exact")
    add("--weights-at-run-time", action="store_true", help="leave the weights out, and add NAME_pack to load them")
    add_stack_arguments(parser)
    add("--batch", type=positive_int, metavar="N", help="a stack's sequences in a call (default: 1)")
    add("--steps", type=positive_int, metavar="N", help="fix a stack's steps in a call (default: a run-time argument)")
    add("--inputs", type=names, default=(), metavar="NAME,...", help=f"add any of {', '.join(OPTIONAL_INPUTS)}")
    add("--ascend", metavar="CHIP", help="write PTO C++ for this NPU instead: 910B, 910_93 or 950; needs --steps")
    add("--cores", type=positive_int, metavar="N", help="with --ascend, the most clusters to use (default: 24)")


def _load(args: argparse.Namespace) -> Any:
    """A model is exported whole, unless an option that only stacks have asks for a stack out of it."""
    from tilestep.weights.formats import JSON, ONNX, format_of

    path = Path(args.model)
    kind, given = format_of(path), [option for option in _FOR_STACKS if getattr(args, option)]
    if kind is JSON and not given:
        from tilestep import audio

        return audio.load(path)
    if kind is ONNX and not given:
        return path
    stack = load_stack(args, {"precision": args.precision} | dict(args.option))
    if kind in (JSON, ONNX) and stack.left_out and not args.prefix and not args.ascend:
        raise ValueError(
            f"--{given[0]} is for a stack, and {path} holds more than that; fix the whole model's sizes with --size "
            "or --shape, or choose its recurrent layers with --prefix"
        )
    return stack


def run(args: argparse.Namespace) -> int:
    if args.ascend is not None and (args.cpu != "native" or any(getattr(args, option) for option in _FOR_C)):
        raise ValueError("--ascend was given with --cpu or another option for C; expected one target")
    if args.ascend is None and args.cores:
        raise ValueError("--cores was given without --ascend; exported C runs on one thread")
    try:
        what = _load(args)
        options = {"batch": args.batch, "steps": args.steps, "inputs": args.inputs}
        if args.ascend is None:
            options |= {
                f"{option}s": dict(getattr(args, option)) for option in ("shape", "size", "constant", "max_size")
            }
            options |= {option: getattr(args, option) for option in ("cpu", "system", "weights_at_run_time")}
            made: Any = to_c(what, args.name, precision=None if isinstance(what, Stack) else args.precision, **options)
            paths = made.save(args.output)
        else:
            from tilestep.export.ascend import to_ascend

            made = to_ascend(what, args.ascend, cores=args.cores, **options)
            paths = made.save(args.name, args.output)
    except TypeError as error:  # an option that does not suit the file
        raise ValueError(error) from None
    print(f"{what}\n{made}\nwrote {', '.join(map(str, paths))}")
    return 0

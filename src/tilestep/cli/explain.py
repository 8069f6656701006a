"""Show the kernels and schedules chosen for a model, or for a stack of given sizes, and why."""

import argparse
import sys

import numpy as np

import tilestep as ts
from tilestep.bench.problem import Problem
from tilestep.bench.workloads import GATES, StackShape
from tilestep.cli.arguments import add_threads_argument, up_to
from tilestep.cli.model import (
    DEFAULT_STEPS,
    OnnxModel,
    add_model_arguments,
    feed_for,
    open_model,
    plain_errors,
    refuse_without_model,
)
from tilestep.ops.recurrent import MAX_FEATURES

_SIZES = {  # each one's default, and its limit
    "steps": (DEFAULT_STEPS, sys.maxsize),
    "batch": (1, sys.maxsize),
    "input_size": (128, MAX_FEATURES),
    "hidden_size": (128, MAX_FEATURES),
    "layers": (1, 1000),
    "directions": (1, 2),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=False)
    add_threads_argument(parser)
    add = parser.add_argument_group("without a MODEL").add_argument
    add("--cell", choices=GATES, help="(default: lstm)")
    for name, (default, most) in _SIZES.items():
        add(f"--{name.replace('_', '-')}", type=up_to(most), metavar="N", help=f"(default: {default})")


def run(args: argparse.Namespace) -> int:
    with plain_errors():
        print(_of_model(args) if args.model else _of_sizes(args))
    return 0


def _of_model(args: argparse.Namespace) -> str:
    if given := [name for name in ("cell", *_SIZES) if getattr(args, name)]:
        raise ValueError(f"--{given[0].replace('_', '-')} does not go with a MODEL; --random sets an input's shape")
    model = open_model(args)
    try:
        feed = feed_for(model.inputs, args, invent=True)
    except ValueError as error:
        if args.inputs or args.random or not isinstance(model, OnnxModel):
            raise
        return f"{model}\n\nThe kernels depend on the inputs, and {error}."
    return model.explain(feed)


def _of_sizes(args: argparse.Namespace) -> str:
    refuse_without_model(args)
    if args.threads:
        ts.set_num_threads(args.threads)
    steps, batch, *sizes = (getattr(args, name) or default for name, (default, _) in _SIZES.items())
    x = np.empty((steps, batch, sizes[0]), np.float32)  # never touched, so it takes no memory
    weights = Problem.draw(StackShape("", "", args.cell or "lstm", 1, 1, *sizes)).weights
    stack = ts.Stack.from_weights(weights, precision=args.precision)
    return f"{stack}\n\n{stack.plan(x)}"

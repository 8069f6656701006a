"""Show the schedules chosen for a model, or for a stack of given sizes, and why."""

import argparse

import tilestep as ts
from tilestep.bench.problem import Problem
from tilestep.bench.workloads import GATES, Recurrent
from tilestep.cli.arguments import add_threads_argument, positive_int
from tilestep.cli.model import (
    DEFAULT_STEPS,
    OnnxModel,
    add_model_arguments,
    feed_for,
    open_model,
    plain_errors,
    refuse_without_model,
)

_SIZES = {"steps": DEFAULT_STEPS, "batch": 1, "input_size": 128, "hidden_size": 128, "layers": 1, "directions": 1}


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=False)
    add_threads_argument(parser)
    add = parser.add_argument_group("without a MODEL").add_argument
    add("--cell", choices=GATES, help="(default: lstm)")
    for name, default in _SIZES.items():
        choices = (1, 2) if name == "directions" else None
        add(
            f"--{name.replace('_', '-')}", type=positive_int, choices=choices, metavar="N", help=f"(default: {default})"
        )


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
        return "\n".join([*map(str, model.session.report), "", f"The schedules depend on the inputs, and {error}."])
    return model.explain(feed)


def _of_sizes(args: argparse.Namespace) -> str:
    refuse_without_model(args)
    if args.threads:
        ts.set_num_threads(args.threads)
    problem = Problem.draw(Recurrent("", "", args.cell or "lstm", *(getattr(args, k) or n for k, n in _SIZES.items())))
    stack = ts.Stack.from_weights(problem.weights, precision=args.precision)
    return f"{stack}\n\n{stack.plan(problem.x)}"

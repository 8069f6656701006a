"""Compile saved recurrent weights to an object file and a C header, or to C++ for an Ascend NPU."""

import argparse

from tilestep import weights
from tilestep.cli.arguments import add_stack_arguments, names, positive_int
from tilestep.export import CPUS, SYSTEMS, to_c
from tilestep.export.stacks import OPTIONAL_INPUTS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a safetensors, .npz, PyTorch, ONNX or Keras file")
    add("--name", default="model", help="of the files, and the prefix of every C name (default: %(default)s)")
    add("-o", "--output", default=".", metavar="FOLDER", help="where to write them (default: here)")
    add_stack_arguments(parser)
    add("--cpu", choices=CPUS, default="native", help="the CPU to compile for (default: this machine's)")
    add("--system", choices=SYSTEMS, help="the operating system to compile for (default: this machine's)")
    add("--ascend", metavar="CHIP", help="write PTO C++ for this NPU instead: 910B, 910_93 or 950; needs --steps")
    add("--cores", type=positive_int, metavar="N", help="with --ascend, the most clusters to use (default: 24)")
    add("--batch", type=positive_int, metavar="N", help="sequences in a call (default: 1)")
    add("--steps", type=positive_int, metavar="N", help="fix the steps in a call (default: a run-time argument)")
    add("--inputs", type=names, default=(), metavar="NAME,...", help=f"add any of {', '.join(OPTIONAL_INPUTS)}")


def run(args: argparse.Namespace) -> int:
    try:
        stack = weights.load(args.model, args.prefix, **dict(args.option))
    except TypeError as error:
        raise ValueError(error) from None
    shapes = {"batch": args.batch, "steps": args.steps, "inputs": args.inputs}
    if args.ascend is not None:
        from tilestep.export.ascend import to_ascend

        if args.cpu != "native" or args.system:
            raise ValueError("--ascend was given with --cpu or --system; expected one target")
        plan = to_ascend(stack, args.ascend, cores=args.cores, **shapes)
        print(f"{stack}\n{plan}\nwrote {', '.join(map(str, plan.save(args.name, args.output)))}")
        return 0
    if args.cores:
        raise ValueError("--cores was given without --ascend; exported C runs on one thread")
    header, object_file = to_c(stack, args.name, cpu=args.cpu, system=args.system, **shapes).save(args.output)
    print(f"{stack}\nwrote {header} and {object_file}")
    return 0

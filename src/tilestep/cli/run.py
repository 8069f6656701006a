"""Run a model or saved recurrent weights on .npy or .npz inputs."""

import argparse
import zipfile
from pathlib import Path

import numpy as np

import tilestep as ts
from tilestep.bench.report import columns
from tilestep.cli.arguments import add_threads_argument
from tilestep.cli.model import Arrays, add_model_arguments, feed_for, open_model, output_file, plain_errors


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True)
    add_threads_argument(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="a .npz file for every output, or .npy for the first")


def run(args: argparse.Namespace) -> int:
    if args.output is not None and Path(args.output).suffix not in (".npy", ".npz"):
        raise ValueError(f"the output is {args.output!r}; expected a name that ends in .npz or .npy")
    with output_file(args.output, args) as path, plain_errors():
        model = open_model(args)
        outputs = model.run(feed_for(model.inputs, args, invent=False))
        if others := [name for name, value in outputs.items() if not isinstance(value, np.ndarray)]:
            raise ValueError(f"the output {others[0]!r} is not a tensor, so no .npy file can hold it")
        if path:
            _write(path, outputs)
    lines = [[name, str(array.dtype), str(array.shape)] for name, array in outputs.items()]
    print(columns([["output", "type", "shape"], *lines], left={0, 1, 2}))
    print(f"\nwrote {args.output}" if args.output else "\nNothing was saved; -o FILE.npz saves them.")
    return 0


def _write(path: Path, outputs: Arrays) -> None:
    plain = {
        name: array.astype(np.float32 if array.dtype == ts.bfloat16 else str if array.dtype == object else array.dtype)
        for name, array in outputs.items()
    }
    if path.suffix == ".npy":
        np.save(path, next(iter(plain.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an output called "file" for its own argument
        for name, array in plain.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)

"""The `tilestep` command.

A sub-command is a module of this package, named in COMMANDS. Its docstring is its help, `configure(parser)` adds its
arguments, and `run(args)` returns the exit status. Every module is imported at start, so frameworks load in `run`.
"""

import argparse
import importlib
from collections.abc import Sequence

from tilestep.version import __version__

COMMANDS = ("demo", "run", "bench", "explain", "export", "info")
_EXTRAS = {"onnx": "onnx", "onnxruntime": "onnx", "torch": "torch", "matplotlib": "bench", "huggingface_hub": "bench"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilestep", description="Fast recurrent networks from a tile-kernel language")
    parser.add_argument("--version", action="version", version=f"tilestep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (OSError, ValueError, OverflowError, MemoryError, ModuleNotFoundError) as error:
        parser.exit(2, f"tilestep {args.command}: error: {_explained(error)}\n")
    except KeyboardInterrupt:
        return 130


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError | OverflowError):
        return f"the sizes are too large for this machine: {error}".removesuffix(": ")
    if isinstance(error, ModuleNotFoundError) and "extra" not in str(error):
        extra = _EXTRAS.get((error.name or "").partition(".")[0])
        return f"{error}: install tilestep's {extra!r} extra" if extra else str(error)
    return str(error)

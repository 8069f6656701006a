"""A user's model file and its inputs, as `run`, `bench` and `explain` take them."""

from __future__ import annotations

import argparse
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilestep as ts
from tilestep import weights
from tilestep.bench.onnx_calls import import_runtime
from tilestep.cli.arguments import add_stack_arguments, named_shape
from tilestep.files import replacing
from tilestep.ops.recurrent import PRECISIONS
from tilestep.runtime.arrays import Array

Arrays = dict[str, Array]
DEFAULT_STEPS, DEFAULT_BLOCK = 100, 64
_NUMBERS = re.compile(r"[-+.,eE0-9]*[0-9]")


def add_model_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        nargs=None if required else "?",
        help="an ONNX, NAM, RTNeural or GuitarML model, or saved weights",
    )
    add(
        "inputs",
        metavar="INPUT",
        nargs="*",
        help="FILE.npz, NAME=FILE.npy, NAME=NUMBER, or FILE.npy for the next input",
    )
    add(
        "--random",
        action="append",
        type=named_shape,
        default=[],
        metavar="NAME=2,100,16",
        help="random numbers of this shape for an input",
    )
    add("--take-all", action="store_true", help="compile an ONNX model even where that is slower")
    add("--precision", choices=PRECISIONS, help="multiply in integers, which is faster and less exact")
    add_stack_arguments(parser)


def refuse_without_model(args: argparse.Namespace, *more: str) -> None:
    if given := [name for name in ("random", "take_all", "prefix", "option", *more) if getattr(args, name)]:
        raise ValueError(f"--{given[0].replace('_', '-')} needs a MODEL")


def output_file(path: str | None, args: argparse.Namespace) -> AbstractContextManager[Path | None]:
    """As `replacing`, for a file that may not be wanted and must not be one that the command reads."""
    if not path:
        return nullcontext()
    for source in [args.model, *(_named_file(text)[1] for text in args.inputs)]:
        if Path(path).exists() and Path(source).exists() and Path(path).samefile(source):
            raise ValueError(f"the output {path} is {'the model itself' if source == args.model else 'an input'}")
    return replacing(path)


def _named_file(text: str) -> tuple[str, str]:
    return ("", text) if Path(text).exists() or "=" not in text else text.partition("=")[::2]


class Input(NamedTuple):
    dtype: Any
    shape: list[int | str]  # a name stands for a size that the model leaves open
    required: bool = True
    example: tuple[int, ...] | None = None


class OnnxModel:
    def __init__(self, path: str, threads: int, **options: Any) -> None:
        runtime = import_runtime("onnxruntime")
        import onnx

        from tilestep.onnx import InferenceSession

        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = threads
        self.path, self.session = path, InferenceSession(path, settings, **options)
        required, self.inputs = self.session.get_inputs(), {}
        for number, value in enumerate([*required, *self.session.get_overridable_initializers()]):
            element = value.type.removeprefix("tensor(").removesuffix(")").upper()
            if element not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
                raise ValueError(f"the input {value.name!r} is a {value.type}, which no .npy file can hold")
            dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element))
            shape = ["?" if size is None else size for size in value.shape]
            fixed = tuple(value.shape) if all(type(size) is int for size in shape) else None
            self.inputs[value.name] = Input(dtype, shape, number < len(required), fixed)

    def __str__(self) -> str:
        return "\n".join(map(str, self.session.report))

    def run(self, feed: Arrays) -> Arrays:
        names = [value.name for value in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feed), strict=True))

    def explain(self, feed: Arrays) -> str:
        return self.session.explain(feed)


class StackModel:
    def __init__(self, stack: ts.Stack) -> None:
        self.stack, self.states = stack, [f"{name}0" for name in stack.cell.states]
        axes: list[int | str] = ["batch", "steps"] if stack.batch_first else ["steps", "batch"]
        example = (1, DEFAULT_STEPS) if stack.batch_first else (DEFAULT_STEPS, 1)
        self.inputs = {"x": Input(stack.dtype, [*axes, stack.input_size], True, (*example, stack.input_size))}
        self.inputs |= {name: Input(stack.dtype, [], False) for name in self.states}
        self.inputs["lengths"] = Input(np.dtype(np.int64), [], False)

    def __str__(self) -> str:
        return str(self.stack)

    def arguments(self, feed: Arrays) -> tuple[Any, ...]:
        state = tuple(map(feed.get, self.states))
        return feed["x"], state if feed.keys() & self.states else None, feed.get("lengths")

    def run(self, feed: Arrays) -> Arrays:
        y, state = self.stack(*self.arguments(feed))
        return dict(zip(("y", *self.stack.cell.states), (y, *(state if self.states[1:] else [state])), strict=True))

    def explain(self, feed: Arrays) -> str:
        return f"{self}\n\n{self.stack.plan(*self.arguments(feed))}"


class AudioModel:
    def __init__(self, path: str) -> None:
        from tilestep import audio

        self.model = model = audio.load(path)
        self.inputs = {
            "x": Input(ts.float32, ["steps", model.input_channels], True, (DEFAULT_BLOCK, model.input_channels)),
            "state": Input(ts.float32, [model.state_size], False, (model.state_size,)),
        }

    def __str__(self) -> str:
        return str(self.model)

    def run(self, feed: Arrays) -> Arrays:
        return dict(zip(("y", "next_state"), self.model(**feed), strict=True))

    def explain(self, feed: Arrays) -> str:
        return f"{self}\n\n{self.model.plan(**feed)}"


def open_model(args: argparse.Namespace) -> OnnxModel | StackModel | AudioModel:
    """An ONNX file is run whole, unless --prefix or --option asks for a stack out of it."""
    from tilestep.weights.formats import JSON, ONNX, format_of

    if args.threads:
        ts.set_num_threads(args.threads)
    file_format = format_of(Path(args.model))
    if file_format is JSON:
        if args.prefix or args.option or args.precision:
            raise ValueError(f"{args.model} runs whole, in float32, so it takes no --prefix, --option or --precision")
        return AudioModel(args.model)
    if file_format is ONNX and not args.prefix and not args.option:
        return OnnxModel(args.model, ts.get_num_threads(), take_all=args.take_all, precision=args.precision)
    options = {"precision": args.precision} | dict(args.option)
    return StackModel(load_stack(args, options))


def load_stack(args: argparse.Namespace, options: dict[str, Any]) -> ts.Stack:
    """Says what else the file holds."""
    stack = weights.load(args.model, args.prefix, **options)
    if names := stack.left_out:
        listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
        print(f"Only the recurrent layers are taken from {args.model}. Left out: {listed}", file=sys.stderr)
    return stack


@contextmanager
def plain_errors() -> Iterator[None]:
    """ONNX Runtime's errors, and arrays of the wrong type, are the user's to mend: they get no traceback."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TypeError) or type(error).__module__.startswith(("onnxruntime", "onnx.")):
            raise ValueError(error) from None
        raise


def feed_for(inputs: dict[str, Input], args: argparse.Namespace, invent: bool) -> Arrays:
    """With `invent`, an input that is not given is random, if its shape is known."""
    rng, feed, unnamed = np.random.default_rng(0), {}, []

    def wanted(name: str) -> Input:
        if name not in inputs:
            raise ValueError(f"the model has no input {name!r}; it takes {', '.join(inputs)}")
        return inputs[name]

    def add(name: str, array: Array) -> None:
        if name in feed:
            raise ValueError(f"the input {name!r} is given twice")
        # A .npy file cannot hold bfloat16.
        feed[name] = array.astype(ts.bfloat16) if wanted(name).dtype == ts.bfloat16 else array

    def add_random(name: str, shape: tuple[int, ...]) -> None:
        dtype = wanted(name).dtype
        if dtype.kind not in "fV":
            raise ValueError(
                f"the input {name!r} holds {dtype}, where random numbers would mean nothing; give a file or a value"
            )
        add(name, np.asarray(rng.standard_normal(shape)).astype(dtype))

    for text in args.inputs:
        name, path = _named_file(text)
        is_numbers = name and _NUMBERS.fullmatch(path) and not Path(path).exists()
        loaded = _numbers(name, path, wanted(name)) if is_numbers else _load(path)
        if isinstance(loaded, dict):
            if name:
                raise ValueError(f"{path} names its own arrays; leave out '{name}='")
            for key, array in loaded.items():
                add(key, array)
        elif name:
            add(name, loaded)
        else:
            unnamed.append(loaded)
    for name, shape in args.random:
        add_random(name, shape)
    free = [name for name in inputs if name not in feed]
    if len(unnamed) > len(free):
        raise ValueError(f"there are more files than inputs; the model takes {', '.join(inputs)}")
    for name, array in zip(free, unnamed, strict=False):
        add(name, array)
    for name, (dtype, shape, required, example) in inputs.items():
        if required and name not in feed:
            if not invent or example is None:
                other = f"--random {name}={','.join(map(str, shape))}" if dtype.kind in "fV" else f"{name}=NUMBER"
                raise ValueError(f"the input {name!r} is missing; give {name}=FILE.npy, or {other}")
            add_random(name, example)
    return feed


def _numbers(name: str, text: str, wanted: Input) -> Array:
    """One number fills the input, whose free sizes are then 1. Several lie along the last axis."""
    dtype, parts = np.dtype(wanted.dtype), text.split(",")
    try:
        values = np.array([float(part) if dtype.kind in "fV" else int(part) for part in parts], dtype)
    except (ValueError, OverflowError):
        raise ValueError(f"the input {name!r} holds {dtype}, which {text} is not") from None
    if len(parts) == 1 and (wanted.example is not None or wanted.shape):
        return np.full(wanted.example or [size if type(size) is int else 1 for size in wanted.shape], values[0])
    return values.reshape(*[1] * (len(wanted.shape) - 1), -1)


def _load(path: str) -> Array | Arrays:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = "" if "pickle" in str(error) else f" ({error})"  # NumPy takes whatever it cannot read for a pickle
        raise ValueError(f"{path} is not a whole .npy or .npz file of numbers{cause}") from None

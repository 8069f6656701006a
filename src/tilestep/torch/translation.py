"""A module as a model for the ONNX importer.

PyTorch's own exporter fixes the length after an LSTM, unrolls an RNN, and knows no other cell. So the module is first
exported with tilestep's operator in it, and that becomes a node of its own domain.
"""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx
import onnxscript  # noqa: F401 (the exporter needs it, and `freeze` says so if it is missing)
import torch
from torch import Tensor, nn
from torch.export.graph_signature import ConstantArgument, OutputKind, TensorArgument

import tilestep.graph as g
from tilestep.onnx.model import Model
from tilestep.onnx.operators import OPERATORS, elementwise
from tilestep.onnx.operators.signature import Signature
from tilestep.torch import internals
from tilestep.torch.acceleration import mark
from tilestep.torch.operators import blank_results, decoded
from tilestep.torch.scan import native
from tilestep.torch.scan.playback import in_graph

_DOMAIN = "tilestep"
_KEEPS_STATE = "the model changes {} when it runs, which a frozen module cannot; take and return state as tensors"


class Translated(NamedTuple):
    model: Model
    check_guards: Callable[[tuple[Any, ...]], None]  # refuses sizes that the trace does not hold for
    nested: Callable[[Any], Any]  # from the model's outputs to what the module returns


def translated(module: nn.Module, arguments: tuple[Any, ...], dynamic_shapes: Any) -> Translated:
    bound = inspect.signature(module.forward).bind(*arguments).arguments if type(dynamic_shapes) is dict else arguments
    with _evaluating_on_tilestep(module), torch.no_grad(), _quietly() as caught:
        program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes, strict=False)
        for warning in caught:
            names, found, _ = str(warning.message).removeprefix("The tensor ").partition(" assigned during export")
            if found:
                raise g.Unsupported(_KEEPS_STATE.format("the " + names.rpartition(" ")[0]))
        lowered = program.run_decompositions(_REPLACEMENTS)
        for spec in lowered.graph_signature.output_specs:
            if spec.kind != OutputKind.USER_OUTPUT:
                raise g.Unsupported(_KEEPS_STATE.format(spec.target))
        outputs = [spec.arg for spec in lowered.graph_signature.output_specs]
        if not all(isinstance(output, TensorArgument | ConstantArgument) for output in outputs):
            raise g.Unsupported("the model returns a number that depends on its inputs; return it as a tensor")
        exported: Any = torch.onnx.export(
            lowered,
            dynamic_shapes=tuple(_by_tensor(bound, dynamic_shapes)),  # which names the free sizes
            optimize=False,
            verbose=False,
            dynamo=True,
        )
    for node in (proto := exported.model_proto).graph.node:
        if node.op_type == "Clip":  # ONNX's makes infinities finite, on a side with no bound
            node.domain = _DOMAIN
    unflatten = program.call_spec.out_spec.unflatten

    def nested(tensors: Sequence[Tensor]) -> Any:
        each = iter(tensors)
        return unflatten([output.value if type(output) is ConstantArgument else next(each) for output in outputs])

    return Translated(Model(_with_own_outputs(proto)), internals.guards_of(program), nested)


def _with_own_outputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Gives each output a name of its own, as a module may return one tensor twice, or one of its arguments."""
    graph = model.graph
    taken = {value.name for value in [*graph.input, *graph.initializer]} | {
        n for node in graph.node for n in node.output
    }
    for number, output in enumerate(graph.output):
        name = "output" if len(graph.output) == 1 else f"output_{number}"
        while name in taken:
            name += "_"
        graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.name = name
    return model


def _by_tensor(value: Any, shapes: Any) -> Iterator[Any]:
    """The entry of `shapes` for each tensor in `value`, which is nested alike."""
    is_given = isinstance(shapes, dict | tuple | list)
    if isinstance(value, Tensor):
        yield shapes
    elif isinstance(value, dict | tuple | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _by_tensor(value[key], shapes[key] if is_given else None)


@contextmanager
def _evaluating_on_tilestep(model: nn.Module) -> Iterator[None]:
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase | nn.RNNCellBase)]
    unmarked = [module for module in recurrent if "_acceleration" not in vars(module)]
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        for module in unmarked:
            mark(module)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for module in unmarked:
            vars(module).pop("_acceleration", None)


@contextmanager
def _quietly() -> Iterator[list[warnings.WarningMessage]]:
    """The exporter's remarks are about a file that the user never asked for."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        logger.setLevel(level)


def _as_node(
    tensors: list[Tensor], names: str, cell: str, directions: int, batch_first: bool, save: str, *_: Any
) -> Any:
    *results, tape = blank_results(tensors, names, cell, directions, batch_first, save, False, False)
    attributes: Any = {"names": names, "cell": cell, "directions": directions, "batch_first": batch_first, "save": save}
    types: Any = {"dtypes": [result.dtype for result in results], "shapes": [result.shape for result in results]}
    return [*torch.onnx.ops.symbolic_multi_out(f"{_DOMAIN}::Recurrence", tensors, attributes, version=1, **types), tape]


def _from_node(*inputs: g.Array, names: str, cell: str, directions: int, batch_first: int, save: str) -> Any:
    call, arrays, _ = decoded(inputs, names, cell, directions, batch_first, save, False, False)
    return tuple(g.recurrent(call.recurrence, arrays))


def _scan_as_node(tensors: list[Tensor], recording: str, sizes: list[int], reverse: bool, shapes: list[int]) -> Any:
    results = native.blank_results(tensors, recording, sizes, reverse, shapes)
    types: Any = {"dtypes": [result.dtype for result in results], "shapes": [result.shape for result in results]}
    inputs = [*tensors, *[torch.empty(size, 0) for size in sizes]]  # an attribute cannot be a free size
    attributes: Any = {"recording": recording, "count": len(tensors), "reverse": reverse}
    return list(torch.onnx.ops.symbolic_multi_out(f"{_DOMAIN}::Scan", inputs, attributes, version=1, **types))


def _scan_from_node(*inputs: g.Array, recording: str, count: int, reverse: int) -> Any:
    step, sizes = native.recording_of(recording), [x.shape[0] for x in inputs[count:]]
    if step["stops"]:
        raise g.Unsupported("the shape that a scan with `until` gives depends on its values; a frozen module's cannot")
    return tuple(
        in_graph({str(number): x for number, x in enumerate(inputs[:count])}, step, bool(reverse), False, sizes)
    )


def _repeated(x: Tensor, counts: Tensor | None, axis: int, size: int | None, summed: bool) -> Tensor:
    repeats = size // max(1, x.shape[axis]) if counts is None and size is not None else counts
    return torch.repeat_interleave(x, repeats, axis, output_size=size)  # type: ignore[arg-type]


def _embedded(table: Tensor, indices: Tensor, *_: Any, **options: Any) -> Tensor:
    """A negative index is an error, where ONNX would count it from the end."""
    checked = torch.where(indices < 0, len(table), indices)
    return table.index_select(0, checked.flatten()).reshape(*indices.shape, table.shape[1])


_REPLACEMENTS: Any = {
    torch.ops.aten.embedding.default: _embedded,
    torch.ops.tilestep.recurrence.default: _as_node,
    torch.ops.tilestep.repeat_rows.default: _repeated,
    torch.ops.tilestep.scan.default: _scan_as_node,
}
OPERATORS[_DOMAIN, "Recurrence"] = Signature(_from_node)
OPERATORS[_DOMAIN, "Clip"] = Signature(elementwise.clamped)
OPERATORS[_DOMAIN, "Scan"] = Signature(_scan_from_node)

"""What runs in place of the `forward` of `torch.nn`'s recurrent modules.

What is not a call that tilestep can run, a wrong one included, gives None and goes to PyTorch: the errors are its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from tilestep.ops.recurrent import MAX_FEATURES, Form, Operation, Results, add_layer
from tilestep.runtime.program import Program
from tilestep.torch import gpu, internals, programs
from tilestep.torch.cells import CELLS, OF_MODE, PROJECTED_LSTM
from tilestep.torch.layer import Options, run_layer
from tilestep.torch.routes import DIRECT, FLOATS, FOREIGN, autocast_type, cast, needs_gradient, route_of
from tilestep.torch.stack import Stacking, run_stack

_STATES = ("h0", "c0")
_STEP_WEIGHTS = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}


def _initial(hx: Any, cell: str) -> Sequence[Any] | None:
    if hx is None:
        return ()
    if len(CELLS[cell].states) == 1:
        return (hx,)
    return hx if isinstance(hx, (tuple, list)) and len(hx) == 2 else None


def _agreed(tensors: list[Any], states: int, keeps_state_type: bool) -> list[Tensor] | None:
    """x, the states and the weights in one float type, as autocast would have them; or None."""
    if not all([isinstance(tensor, Tensor) for tensor in tensors]):
        return None
    x = tensors[0]
    if x.is_cuda and not gpu.forced:  # cuDNN's, and there is no need to cast anything for it
        return None
    if (dtype := autocast_type(x)) is not None:
        # Where a new state is a blend with the old one, PyTorch's CPU code does not narrow it.
        carried = tensors[states].dtype
        tensors = cast(tensors, torch.promote_types(dtype, carried) if keeps_state_type and x.is_cpu else dtype)
    types = {tensor.dtype for tensor in tensors}
    return tensors if len(types) == 1 and tensors[0].dtype in FLOATS else None


def _run_sequence(module: Any, input: Any, hx: Any = None) -> Any:
    """What `module.forward` returns, or None to leave the call to PyTorch."""
    cell, packed = PROJECTED_LSTM if module.proj_size else OF_MODE[module.mode], isinstance(input, PackedSequence)
    if (states := _initial(hx, cell)) is None:
        return None
    weights = dict(zip(internals.weight_names(module), internals.flat_weights(module), strict=True))
    tensors = [input.data if packed else input, *states, *weights.values()]
    dropout = module.dropout if module.training and module.num_layers > 1 else 0.0
    call = cell, len(states), len(weights), module.bias, module.bidirectional, module.batch_first, module.input_size
    shortcut = None if packed or dropout else programs.shortcut_for(*call, module.hidden_size)
    results: Any = programs.run_again(shortcut, tensors)
    if results is None:
        results = _checked_sequence(module, cell, input if packed else None, tensors, list(weights), dropout, shortcut)
    if results is None:
        return None
    y, *final = results
    if packed:
        y, final = repacked(y, input), [reordered(state, input.unsorted_indices) for state in final]
    return y, final[0] if len(final) == 1 else tuple(final)


def _checked_sequence(
    module: Any, cell: str, packed: Any, found: list[Any], names: list[str], dropout: float, shortcut: Hashable | None
) -> Sequence[Tensor] | None:
    count = len(found) - len(names) - 1
    tensors = _agreed(found, count, cell == "gru")
    if tensors is None or (route := route_of(tensors)) == FOREIGN:
        return None
    x, states, directions = tensors[0], tensors[1 : 1 + count], 2 if module.bidirectional else 1
    shape, hidden, given = x.shape, module.hidden_size, {"x": x}
    if len(shape) not in ((2, 3) if packed is None else (2,)) or shape[-1] != module.input_size:
        return None
    batch_first = module.batch_first and len(shape) == 3
    if not shape[1 if batch_first else 0] or max(hidden * directions, module.input_size) > MAX_FEATURES:
        return None
    if packed is not None:
        given["batch_sizes"] = packed.batch_sizes
    if states:
        batch = (sequences_in(packed, states[0]),) if packed is not None else shape[:1] if batch_first else shape[1:-1]
        for name, state, width in zip(_STATES, states, (module.proj_size or hidden, hidden), strict=False):
            if state.shape != (module.num_layers * directions, *batch, width):
                if packed is not None:  # PyTorch's LSTM would not look
                    module.check_forward_args(x, states if count > 1 else state, packed.batch_sizes)
                return None
            given[name] = state if packed is None else reordered(state, packed.sorted_indices)
    stacking = Stacking(Options(cell, directions, batch_first), module.num_layers, dropout)
    return run_stack(route, stacking, given, dict(zip(names, tensors[1 + count :], strict=True)), shortcut)


def sequences_in(packed: PackedSequence, state: Tensor | None = None) -> int:
    """A compiler cannot read the batch sizes. It takes a state's word, which the operator checks when it runs."""
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    if torch.compiler.is_compiling() and state is not None and state.dim() == 3:
        return state.shape[1]
    return int(packed.batch_sizes[0])


def reordered(state: Tensor, indices: Tensor | None, axis: int = 1) -> Tensor:
    return state if indices is None else state.index_select(axis, indices)


def repacked(rows: Tensor, like: PackedSequence) -> PackedSequence:
    return PackedSequence(rows, like.batch_sizes, like.sorted_indices, like.unsorted_indices)


def _run_step(module: Any, input: Any, hx: Any = None) -> Any:
    """As `_run_sequence`, for a module of one step."""
    mode = (
        "LSTM"
        if isinstance(module, nn.LSTMCell)
        else "GRU"
        if isinstance(module, nn.GRUCell)
        else f"RNN_{module.nonlinearity.upper()}"
    )
    if (cell := OF_MODE.get(mode)) is None or (states := _initial(hx, cell)) is None:
        return None
    weights = dict(zip(_STEP_WEIGHTS, internals.current_weights(module, _STEP_WEIGHTS), strict=True))
    if weights["bias_ih"] is None or weights["bias_hh"] is None:
        weights = {name: weight for name, weight in weights.items() if weight is not None}
    tensors = [input, *states, *weights.values()]
    shortcut = programs.shortcut_for(cell, len(states), *weights, module.input_size, module.hidden_size)
    final = programs.run_again(shortcut, tensors) or _checked_step(module, cell, tensors, list(weights), shortcut)
    return None if final is None else final[0] if len(final) == 1 else tuple(final)


def _checked_step(
    module: Any, cell: str, found: list[Any], weights: list[str], shortcut: Hashable | None
) -> Sequence[Tensor] | None:
    count = len(found) - len(weights) - 1
    tensors = _agreed(found, count, cell in ("gru", "lstm"))
    if tensors is None or (route := route_of(tensors)) == FOREIGN:
        return None
    shape, hidden = tensors[0].shape, module.hidden_size
    if len(shape) not in (1, 2) or shape[-1] != module.input_size or not min(module.input_size, hidden) > 0:
        return None
    states, expected = tensors[1 : 1 + count], (*shape[:-1], hidden)
    if max(module.input_size, hidden) > MAX_FEATURES or any([state.shape != expected for state in states]):
        return None
    names = ("x", *_STATES[:count], *[_STEP_WEIGHTS[name] for name in weights])
    if route == DIRECT and not tensors[0].is_cuda and not needs_gradient(tensors):
        return programs.run(_add_step, (cell,), names, tensors, shortcut=shortcut)
    given, batched = dict(zip(names, tensors, strict=True)), len(shape) == 2
    for name in ("x",) if batched else ("x", *names[: 1 + count]):
        given[name] = given[name].unsqueeze(0)
    final = run_layer(route, Options(cell, 0), given)[1:]
    return final if batched else [state.squeeze(0) for state in final]


def _add_step(program: Program, cell: str) -> None:
    """One step of one layer, whose only outputs are the states, in the shape that they came in."""
    leading = program.inputs[0].shape[:-1]
    lift = (None,) * (2 - len(leading))
    program.inputs = [b.view(*lift) if b.allocation.name in ("x", *_STATES) else b for b in program.inputs]
    step = Operation(program, Form(CELLS[cell], directions=1))
    final = [program.output(name, (*leading, n), step.batch.dtype).view(*lift) for name, n in step.states.items()]
    add_layer(program, step.layer, step.batch.x, step.batch.rows, step.initial, Results(None, final))


OF_CLASS: dict[type, Any] = dict.fromkeys([nn.RNN, nn.GRU, nn.LSTM], _run_sequence)
OF_CLASS |= dict.fromkeys([nn.RNNCell, nn.GRUCell, nn.LSTMCell], _run_step)

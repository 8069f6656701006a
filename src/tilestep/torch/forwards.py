"""What runs in place of the `forward` of `torch.nn`'s recurrent modules.

What is not a call that tilestep can run, a wrong one included, gives None and goes to PyTorch: the errors are its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from tilestep.ops.recurrent import MAX_FEATURES, TORCH_NAMES, Recurrence, cells
from tilestep.torch import calls, gpu, internals, operators  # noqa: F401 (registers the operators)
from tilestep.torch.calls import Call
from tilestep.torch.cells import CellRunner, runner_of
from tilestep.torch.plans import shortcut_key
from tilestep.torch.routes import DIRECT, FLOATS, FOREIGN, autocast_type, cast, promoted, route_of
from tilestep.torch.sequences import reordered, repacked, rows_of, sequences_in

RUNNERS = {
    "LSTM": runner_of(cells.lstm),
    "projected LSTM": runner_of(cells.projected_lstm),
    "GRU": runner_of(cells.gru),
    "RNN_TANH": runner_of(cells.elman),
    "RNN_RELU": runner_of(cells.elman.with_options(nonlinearity="relu")),
}
_FEW_ROWS = 64
_STATES = ("h0", "c0")
_STEP_WEIGHTS = tuple(TORCH_NAMES.values())


def mode_of(module: Any) -> str:
    if isinstance(module, nn.RNNBase):
        return "projected LSTM" if module.proj_size else module.mode
    if isinstance(module, nn.RNNCell):
        return f"RNN_{module.nonlinearity.upper()}"
    return "LSTM" if isinstance(module, nn.LSTMCell) else "GRU"


def weights_of(module: Any) -> dict[str, Any]:
    """As they are now, under the names that a `Recurrence` has for them."""
    if isinstance(module, nn.RNNBase):
        return internals.flat_weights(module)
    w_ih, w_hh, b_ih, b_hh = internals.current_weights(module, _STEP_WEIGHTS)
    weights = {"w_ih": w_ih, "w_hh": w_hh, "b_ih": b_ih, "b_hh": b_hh}
    return {name: w for name, w in weights.items() if w is not None} if b_ih is None or b_hh is None else weights


def _arguments(x: Any, hx: Any, mode: str, reset: Any) -> dict[str, Any] | None:
    if not isinstance(x, Tensor) or mode not in RUNNERS or (reset is None and gpu.is_left_to_pytorch(x)):
        return None
    if hx is None:
        return {"x": x}
    if not mode.endswith("LSTM"):
        return {"x": x, "h0": hx} if isinstance(hx, Tensor) else None
    is_pair = isinstance(hx, (tuple, list)) and len(hx) == 2 and isinstance(hx[0], Tensor) and isinstance(hx[1], Tensor)
    return {"x": x, "h0": hx[0], "c0": hx[1]} if is_pair else None


def run_sequence(module: Any, input: Any, hx: Any = None, *, reset: Any = None) -> Any:
    mode, packed = mode_of(module), input if isinstance(input, PackedSequence) else None
    if (given := _arguments(input if packed is None else packed.data, hx, mode, reset)) is None:
        return None
    if reset is not None:
        given["reset"] = rows_of("reset", reset, input)
    # PyTorch's output has the steps outermost in memory, and a seeded dropout after it draws in that order.
    transposed = module.batch_first and given["x"].dim() == 3
    if transposed:
        if reset is not None and reset.shape != input.shape[:2]:
            raise ValueError(f"reset has shape {tuple(reset.shape)}; expected {tuple(input.shape[:2])}")
        given |= {name: given[name].transpose(0, 1) for name in ("x", "reset") if name in given}
    batch = None
    if packed is not None:
        if reset is None and torch.jit.is_tracing():  # which would warn of the sizes that are read here
            return None
        batch, given["batch_sizes"] = sequences_in(packed, given.get("h0")), packed.batch_sizes
        if hx is not None:
            if not _states_fit(module, given, (module.num_layers * (1 + module.bidirectional), batch)):
                module.check_forward_args(packed.data, hx, packed.batch_sizes)  # PyTorch's LSTM would not look
            given |= {name: reordered(given[name], packed.sorted_indices) for name in _STATES if name in given}
    if (results := _run(module, mode, given, batch)) is None:
        return None
    y, *final = results
    if packed is not None:
        final = [reordered(state, packed.unsorted_indices) for state in final]
    output = y.transpose(0, 1) if transposed else y if packed is None else repacked(y, packed)
    return output, final[0] if len(final) == 1 else tuple(final)


def run_step(module: Any, input: Any, hx: Any = None, *, reset: Any = None) -> Any:
    mode = mode_of(module)
    if (given := _arguments(input, hx, mode, reset)) is None:
        return None
    if reset is not None:
        given["reset"] = rows_of("reset", reset, input)
    final = _run(module, mode, given, None)
    return None if final is None else final[0] if len(final) == 1 else tuple(final)


def _run(module: Any, mode: str, given: dict[str, Tensor], packed_batch: int | None) -> Sequence[Tensor] | None:
    runner, packed_weights, x = RUNNERS[mode], module._acceleration.packed_weights, given["x"]
    narrow, is_stack = autocast_type(x), isinstance(module, nn.RNNBase)
    dropout = module.dropout if is_stack and module.training and module.num_layers > 1 else 0.0
    key = None if dropout else shortcut_key(packed_batch, narrow, x.shape, module.input_size, module.hidden_size)
    if packed_weights is not None and (results := packed_weights.run_again(module, key, given)) is not None:
        return results
    weights = weights_of(module)
    if narrow is not None:
        dtype = _autocast_type(narrow, mode, is_stack and packed_batch is None, given)
        # Over a few rows, narrowing the weights would take longer than the call.
        is_brief = key is not None and x.is_cpu and x.numel() < _FEW_ROWS * module.input_size
        is_brief = is_brief and next(iter(weights.values())).dtype == torch.float32
        given, weights = [cast(each, torch.float32 if is_brief else dtype) for each in (given, weights)]
    results = runner.run_again(key, given | weights) if packed_weights is None else None
    if results is None:
        results = _checked_run(module, runner, given, weights, packed_batch, dropout, key)
    if results is None or narrow is None:
        return results
    *products, last = results  # a projected LSTM's y and h come out of a product
    return [*[result.to(narrow if mode == "projected LSTM" else dtype) for result in products], last.to(dtype)]


def _autocast_type(narrow: torch.dtype, mode: str, is_padded: bool, given: dict[str, Tensor]) -> torch.dtype:
    """Where PyTorch blends the new state with the old one, it keeps the type of that. Its fused kernels do not."""
    x = given["x"]
    if x.is_cuda or mode.startswith("RNN") or (mode == "LSTM" and is_padded):
        return narrow
    return promoted(narrow, [given.get("c0", given.get("h0", x))])


def _checked_run(
    module: Any,
    runner: CellRunner,
    given: dict[str, Tensor],
    weights: dict[str, Tensor],
    packed_batch: int | None,
    dropout: float,
    key: Hashable,
) -> Sequence[Tensor] | None:
    tensors, has_reset = given | weights, "reset" in given  # PyTorch's own code takes no `reset`
    route = route_of([*tensors.values()])
    if not has_reset and (route == FOREIGN or not _is_ours(module, given, weights, packed_batch)):
        return None
    if isinstance(module, nn.RNNBase):
        recurrence = Recurrence(runner.cell, "stack", module.num_layers, 1 + module.bidirectional)
    else:
        recurrence = Recurrence(runner.cell, "step")
    call = Call(runner, recurrence)
    if route == DIRECT and not has_reset and gpu.refuses(recurrence, tensors, call.tf32_switch):
        return None
    if (packed_weights := module._acceleration.packed_weights) is not None:
        return packed_weights.run(module, route, call, given, weights, dropout, key)
    return calls.run(route, call, tensors, dropout, key)


def _is_ours(module: Any, given: dict[str, Tensor], weights: dict[str, Tensor], packed_batch: int | None) -> bool:
    """Whether the call is right, and within tilestep's limits."""
    x, is_stack = given["x"], isinstance(module, nn.RNNBase)
    floats = [*[given[name] for name in _STATES if name in given], *weights.values()]
    if x.dtype not in FLOATS or not all([isinstance(tensor, Tensor) and tensor.dtype == x.dtype for tensor in floats]):
        return False
    shape, directions = x.shape, 2 if is_stack and module.bidirectional else 1
    sizes = module.input_size, module.hidden_size * directions
    if min(sizes) < 1 or max(sizes) > MAX_FEATURES or not shape or shape[-1] != module.input_size:
        return False
    if not is_stack:
        return len(shape) <= 2 and _states_fit(module, given, shape[:-1])
    if packed_batch is not None:
        return len(shape) == 2 and shape[0] != 0
    leading = module.num_layers * directions, *shape[1:-1]
    return len(shape) in (2, 3) and shape[0] != 0 and _states_fit(module, given, leading)


def _states_fit(module: Any, given: dict[str, Tensor], leading: Sequence[int]) -> bool:
    widths = {"h0": getattr(module, "proj_size", 0) or module.hidden_size, "c0": module.hidden_size}
    return all([given[name].shape == (*leading, width) for name, width in widths.items() if name in given])


OF_CLASS: dict[type, Callable[..., Any]] = dict.fromkeys([nn.RNN, nn.GRU, nn.LSTM], run_sequence)
OF_CLASS |= dict.fromkeys([nn.RNNCell, nn.GRUCell, nn.LSTMCell], run_step)

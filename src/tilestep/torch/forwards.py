"""What runs in place of the `forward` of `torch.nn`'s recurrent modules.

What is not a call that tilestep can run, a wrong one included, gives None and goes to PyTorch: the errors are its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from tilestep.ops.recurrent import MAX_FEATURES, TORCH_NAMES
from tilestep.recurrent import Recurrence, cells
from tilestep.torch import calls, gpu, internals, operators  # noqa: F401 (registers the operators)
from tilestep.torch.calls import Call
from tilestep.torch.cells import runner_of
from tilestep.torch.plans import Run, Shortcuts, resolved, shortcut_key
from tilestep.torch.routes import DIRECT, FLOATS, FOREIGN, autocast_type, cast, needs_gradient, promoted, route_of
from tilestep.torch.sequences import reordered, repacked, rows_of, sequences_in

RUNNERS = {
    "LSTM": runner_of(cells.lstm),
    "projected LSTM": runner_of(cells.projected_lstm),
    "GRU": runner_of(cells.gru),
    "RNN_TANH": runner_of(cells.elman),
    "RNN_RELU": runner_of(cells.elman.with_options(nonlinearity="relu")),
}
_SHORTCUTS = Shortcuts(1024)
_FEW_ROWS = 64
_STATES = ("h0", "c0")


def mode_of(module: Any) -> str:
    if isinstance(module, nn.RNNBase):
        return "projected LSTM" if module.proj_size else module.mode
    if isinstance(module, nn.RNNCell):
        return f"RNN_{module.nonlinearity.upper()}"
    return "LSTM" if isinstance(module, nn.LSTMCell) else "GRU"


def weights_of(module: Any) -> dict[str, Any]:
    return _named(
        module, (internals.flat_weights if isinstance(module, nn.RNNBase) else internals.step_weights)(module)
    )


def _named(module: Any, weights: Sequence[Any]) -> dict[str, Any]:
    """Under the names that a `Recurrence` has for them."""
    names = internals.flat_weight_names(module) if isinstance(module, nn.RNNBase) else TORCH_NAMES
    return dict(zip(names, weights, strict=False))


def run_sequence(module: Any, input: Any, hx: Any, reset: Any) -> Any:
    more = None if reset is None else {"reset": rows_of("reset", reset, input)}
    if type(input) is not Tensor and isinstance(input, PackedSequence):
        results = _run_packed(module, input, hx, more or {})
    else:
        settings = module.mode, module.num_layers, module.bidirectional, module.dropout, module.batch_first
        results = _run(module, settings, input, hx, more, internals.flat_weights, module.batch_first)
    if results is None:
        return None
    return results[0], results[1] if len(results) == 2 else (results[1], results[2])


def _run_packed(module: Any, packed: PackedSequence, hx: Any, more: dict[str, Tensor]) -> Sequence[Any] | None:
    if not more and (torch.jit.is_tracing() or gpu.is_left_to_pytorch(packed.data)):  # before any size is read
        return None
    if (states := _states_in(module, hx, more)) is None:
        return None
    batch = sequences_in(packed, states.get("h0"))
    if states:
        if not _states_fit(module, states, (module.num_layers * (1 + module.bidirectional), batch)):
            module.check_forward_args(packed.data, hx, packed.batch_sizes)  # PyTorch's LSTM would not look
        ordered = [reordered(state, packed.sorted_indices) for state in states.values()]
        hx = ordered if len(ordered) == 2 else ordered[0]
    settings = module.mode, module.num_layers, module.bidirectional, module.dropout, batch
    more = more | {"batch_sizes": packed.batch_sizes}
    if (results := _run(module, settings, packed.data, hx, more, internals.flat_weights, False)) is None:
        return None
    return [repacked(results[0], packed), *[reordered(state, packed.unsorted_indices) for state in results[1:]]]


def run_step(module: Any, input: Any, hx: Any, reset: Any) -> Any:
    more = None if reset is None else {"reset": rows_of("reset", reset, input)}
    settings = module.nonlinearity if issubclass(type(module), nn.RNNCell) else type(module)
    final = _run(module, settings, input, hx, more, internals.step_weights, None)
    return None if final is None else final[0] if len(final) == 1 else (final[0], final[1])


def _run(
    module: Any,
    settings: object,
    x: Any,
    hx: Any,
    more: dict[str, Tensor] | None,
    get_weights: Callable[[Any], Sequence[Any]],
    batch_first: bool | None,
) -> Sequence[Tensor] | None:
    """A stream pays for each line here at every step, so the checks wait until no shortcut is found.

    `settings` is for the shortcut's key. `more` holds any `reset` and `batch_sizes`. One step has no `batch_first`.
    """
    if not isinstance(x, Tensor) or (x.is_cuda and not more and gpu.is_left_to_pytorch(x)):
        return None
    tensors = [x] if hx is None else [x, *hx] if isinstance(hx, (tuple, list)) else [x, hx]
    if more:
        settings, tensors = (settings, *more), [*tensors, *more.values()]
    key = shortcut_key(settings, module.input_size, module.hidden_size, module.training, type(hx))
    if key:  # without one, a tracer may be recording each look at a size
        key = key, x.shape if batch_first is None else calls.fixed_sizes(x.shape, batch_first)
    packed = module._acceleration.packed_weights
    if packed and key and (frozen := packed.current(module)) and (found := frozen.shortcuts.run_again(key, tensors)):
        return found
    tensors.extend(get_weights(module))
    if internals.is_autocast_on() and (narrow := autocast_type(x)):
        # Over a few rows, narrowing the weights would take longer than the call.
        has_few_rows = key is not None and x.is_cpu and x.numel() < _FEW_ROWS * module.input_size
        found = not packed and _SHORTCUTS.run_again(key and (key, narrow, has_few_rows), tensors)
        return found or _run_under_autocast(module, hx, more or (), tensors, key, narrow, has_few_rows)
    return (not packed and _SHORTCUTS.run_again(key, tensors)) or _checked_run(module, hx, more or (), tensors, key)


def _states_in(module: Any, hx: Any, more: Collection[str]) -> dict[str, Tensor] | None:
    is_lstm = mode_of(module).endswith("LSTM")
    states = () if hx is None else hx if is_lstm and isinstance(hx, (tuple, list)) else (hx,)
    if hx is None or (len(states) == 1 + is_lstm and all([isinstance(state, Tensor) for state in states])):
        return dict(zip(_STATES, states, strict=False))
    if "reset" in more:  # which PyTorch's own code would blame
        raise TypeError(f"hx is a {type(hx).__name__}; expected {'two tensors' if is_lstm else 'a tensor'}")
    return None


def _run_under_autocast(
    module: Any,
    hx: Any,
    more: Collection[str],
    tensors: Sequence[Any],
    key: Hashable,
    narrow: torch.dtype,
    has_few_rows: bool,
) -> Sequence[Tensor] | None:
    if (states := _states_in(module, hx, more)) is None or not all([isinstance(each, Tensor) for each in tensors]):
        return None
    x, mode, is_stack = tensors[0], mode_of(module), isinstance(module, nn.RNNBase)
    # Where PyTorch blends the new state with the old one, it keeps the type of that. Its fused kernels do not.
    is_fused = x.is_cuda or mode.startswith("RNN") or (mode == "LSTM" and is_stack and "batch_sizes" not in more)
    dtype = narrow if is_fused else promoted(narrow, [tensors[len(states)]])
    inside = torch.float32 if has_few_rows and tensors[-1].dtype == torch.float32 else dtype
    converted = [*cast(dict(enumerate(tensors)), inside).values()]
    places = [place for place, tensor in enumerate(tensors) if tensor.dtype != converted[place].dtype]
    if not (results := _checked_run(module, hx, more, converted, key)):
        return None
    # A projected LSTM's y and h come out of a product.
    types = [*[narrow if mode == "projected LSTM" else dtype] * (len(results) - 1), dtype]

    def again(own: Sequence[Tensor]) -> Sequence[Tensor]:
        own = [*own]
        for place in places:
            own[place] = own[place].to(dtype=inside)
        return [result.to(dtype=kind) for result, kind in zip(_SHORTCUTS.run_again(key, own) or (), types)]  # noqa: B905

    _SHORTCUTS.remember(key and (key, narrow, has_few_rows), tensors, again, any_sizes=True)
    return [result.to(kind) for result, kind in zip(results, types, strict=True)]


def _checked_run(
    module: Any, hx: Any, more: Collection[str], tensors: Sequence[Any], key: Hashable
) -> Sequence[Tensor] | None:
    """`tensors` are x, the states, those that `more` names, and the weights."""
    if (runner := RUNNERS.get(mode_of(module))) is None or (states := _states_in(module, hx, more)) is None:
        return None
    given = dict(zip(("x", *states, *more), tensors, strict=False))
    x, weights, is_stack = given["x"], _named(module, tensors[len(given) :]), isinstance(module, nn.RNNBase)
    # PyTorch's output has the steps outermost in memory, and a seeded dropout after it draws in that order.
    swapped = [name for name in ("x", "reset") if name in given and is_stack and module.batch_first and x.dim() == 3]
    if "reset" in swapped and given["reset"].shape != x.shape[:2]:
        raise ValueError(f"reset has shape {tuple(given['reset'].shape)}; expected {tuple(x.shape[:2])}")
    given |= {name: given[name].transpose(0, 1) for name in swapped}
    if is_stack:
        recurrence = Recurrence(runner.cell, "stack", module.num_layers, 1 + module.bidirectional)
    else:
        recurrence = Recurrence(runner.cell, "step")
    route = route_of(tensors)
    if "reset" not in given:  # which PyTorch's own code does not take
        if route == FOREIGN or not _is_ours(module, given, weights):
            return None
        if route == DIRECT and gpu.refuses(recurrence, given | weights, "cudnn"):
            return None
    dropout = module.dropout if is_stack and module.training and module.num_layers > 1 else 0.0
    packed = module._acceleration.packed_weights
    frozen = packed and packed.runner_for(module, route, runner.cell, x, weights, dropout > 0)
    call, given = Call(frozen or runner, recurrence), given if frozen else given | weights
    names, tensors = tuple(given), tensors[: len(given)]

    is_planned = route == DIRECT and not x.is_cuda and not dropout and resolved(given) is given
    if is_planned and swapped and (frozen or not needs_gradient(tensors)):  # the plan transposes, at no cost
        call = Call(call.runner, recurrence._replace(batch_first=True), has_steps_outermost=True)
        run, swapped = calls.direct(call, dict(zip(names, tensors, strict=True))), []
    elif is_planned:
        run = calls.direct(call.on(given), given)
    else:

        def run(own: Sequence[Tensor]) -> Sequence[Tensor]:
            return calls.run(route, call, dict(zip(names, own, strict=True)), dropout)

    run = _batch_first(run, names, swapped) if swapped else run
    if route != DIRECT or (packed and not frozen):
        return run(tensors)
    return (frozen.shortcuts if frozen else _SHORTCUTS).run_and_remember(key, tensors, run, any_sizes=is_planned)


def _batch_first(run: Run, names: Sequence[str], swapped: Sequence[str]) -> Run:
    """From a function whose y and `swapped` arguments have the steps first."""
    places = [names.index(name) for name in swapped]

    def transposing(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        own = [*tensors]
        for place in places:
            own[place] = own[place].transpose(0, 1)
        return (results := run(own)) and [results[0].transpose(0, 1), *results[1:]]

    return transposing


def _is_ours(module: Any, given: dict[str, Tensor], weights: dict[str, Tensor]) -> bool:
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
    if "batch_sizes" in given:
        return len(shape) == 2 and shape[0] != 0
    leading = module.num_layers * directions, *shape[1:-1]
    return len(shape) in (2, 3) and shape[0] != 0 and _states_fit(module, given, leading)


def _states_fit(module: Any, given: dict[str, Tensor], leading: Sequence[int]) -> bool:
    widths = {"h0": getattr(module, "proj_size", 0) or module.hidden_size, "c0": module.hidden_size}
    return all([given[name].shape == (*leading, width) for name, width in widths.items() if name in given])


OF_CLASS: dict[type, Callable[..., Any]] = dict.fromkeys([nn.RNN, nn.GRU, nn.LSTM], run_sequence)
OF_CLASS |= dict.fromkeys([nn.RNNCell, nn.GRUCell, nn.LSTMCell], run_step)

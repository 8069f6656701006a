"""Calls through PyTorch's interface. `module` names where the classes come from: PyTorch, or our drop-in."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tilestep.bench.problem import PARAMETERS, Problem, as_state, state_parts
from tilestep.bench.race import Prepared


@contextmanager
def setting(threads: int, onednn: bool = True, inference: bool = True) -> Iterator[None]:
    import torch

    before = torch.get_num_threads(), torch.backends.mkldnn.enabled
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = onednn  # type: ignore[assignment]
    try:
        with torch.inference_mode(inference):
            yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.mkldnn.enabled = before[1]


def tensor(array: np.ndarray) -> Any:
    """A copy in PyTorch's own aligned memory. The bytes are viewed because PyTorch refuses NumPy's bfloat16."""
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).clone()


def _array(value: Any) -> np.ndarray:
    from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

    if isinstance(value, PackedSequence):
        value = pad_packed_sequence(value)[0]
    return value.detach().double().numpy()


def _sequence(problem: Problem, array: np.ndarray) -> Any:
    """A ragged batch is packed here, outside the timed call."""
    from torch.nn.utils.rnn import pack_padded_sequence

    if problem.lengths is None:
        return tensor(array)
    return pack_padded_sequence(tensor(array), problem.lengths.tolist(), enforce_sorted=False)


def _stack(problem: Problem, module: str) -> Any:
    shape, weights = problem.shape, {name: tensor(weight) for name, weight in problem.weights.items()}
    stack = getattr(import_module(module), shape.cell.upper())(
        shape.inputs, shape.hidden, shape.layers, bidirectional=shape.directions == 2, dtype=weights["bias_ih_l0"].dtype
    )
    stack.load_state_dict(weights)
    return stack


def _inference(problem: Problem, stack: Any, threads: int, onednn: bool = True) -> Prepared:
    return Prepared(
        partial(stack.eval(), _sequence(problem, problem.x), as_state([tensor(part) for part in problem.state])),
        lambda result: [_array(part) for part in (result[0], *state_parts(result[1]))],
        partial(setting, threads, onednn),
    )


def layer(problem: Problem, threads: int, module: str = "torch.nn", onednn: bool = True) -> Prepared:
    return _inference(problem, _stack(problem, module), threads, onednn)


def quantised_layer(problem: Problem, threads: int) -> Prepared:
    import torch

    with warnings.catch_warnings(action="ignore"):  # of deprecation
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(_stack(problem, "torch.nn")))
    return _inference(problem, model[0], threads)


def _cell_answer(state: Any) -> list[np.ndarray]:
    parts = [_array(part)[None] for part in state_parts(state)]
    return [parts[0], *parts]


def _cell_inputs(problem: Problem) -> tuple[Any, Any]:
    return tensor(problem.x[0]), as_state([tensor(part[0]) for part in problem.state])


def cell(problem: Problem, threads: int, module: str) -> Prepared:
    shape, (x, state) = problem.shape, _cell_inputs(problem)
    step = getattr(import_module(module), f"{shape.cell.upper()}Cell")(shape.inputs, shape.hidden, dtype=x.dtype)
    step.load_state_dict(dict(zip(PARAMETERS, map(tensor, problem.layer(0, 0)), strict=True)))
    return Prepared(partial(step.eval(), x, state), _cell_answer, partial(setting, threads))


def cell_function(problem: Problem, threads: int) -> Prepared:
    """The function inside `torch.nn.LSTMCell` or `GRUCell`, which is PyTorch's shortest path to one step."""
    step = getattr(import_module("torch"), f"{problem.shape.cell}_cell")
    call = partial(step, *_cell_inputs(problem), *map(tensor, problem.layer(0, 0)))
    return Prepared(call, _cell_answer, partial(setting, threads))


def repeat(x: np.ndarray, repeats: int | np.ndarray, axis: int, threads: int, module: str = "torch") -> Prepared:
    call = partial(import_module(module).repeat_interleave, tensor(x))
    if isinstance(repeats, int):
        call = partial(call, repeats, axis)
    else:
        call = partial(call, tensor(repeats), axis, output_size=int(repeats.sum()))
    return Prepared(call, lambda y: [y.numpy()], partial(setting, threads))


def training(
    problem: Problem, threads: int, module: str = "torch.nn", onednn: bool = True, in_loop: bool = False
) -> Prepared:
    """Forward and backward: alone, or as a step of a loop with a linear head, a loss and Adam.

    The answer is the output and the gradients of the stack's parameters and input, and holds for the first call.
    """
    import torch

    shape, rng = problem.shape, np.random.default_rng(0)
    stack, x = _stack(problem, module), _sequence(problem, problem.x)

    def rows(sequence: Any) -> Any:
        return sequence if problem.lengths is None else sequence.data

    def noise(*size: int) -> Any:
        return tensor(rng.standard_normal(size, np.float32).astype(problem.x.dtype))

    leaves = [*stack.parameters(), rows(x).requires_grad_()]
    tokens, width = rows(x).shape[:-1], shape.directions * shape.hidden
    if in_loop:
        head, target = torch.nn.Linear(width, 10, dtype=rows(x).dtype), noise(*tokens, 10)
        head.load_state_dict({"weight": noise(10, width) * width**-0.5, "bias": noise(10)})
        optimiser = torch.optim.Adam([*stack.parameters(), *head.parameters()], lr=1e-5)
    else:
        gradient = noise(*tokens, width)

    def step() -> Any:
        for leaf in leaves:
            leaf.grad = None
        y = rows(stack(x)[0])
        if in_loop:
            head.zero_grad()
            torch.nn.functional.mse_loss(head(y), target).backward()
            optimiser.step()
        else:
            y.backward(gradient)
        return y

    return Prepared(
        step,
        lambda y: [_array(y), *(_array(leaf.grad) for leaf in leaves)],
        partial(setting, threads, onednn, inference=False),
    )

"""`Recurrence`, which every front end builds on: its shape rule, its reference, and whole stacks in training."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch_loops import LOOPS, conditioned, leaky, random_arguments, run_loop

import tilestep as ts
from tilestep.ops.recurrent import TORCH_NAMES, FrozenWeights, reference, torch_name
from tilestep.recurrent import Recurrence
from tilestep.runtime.program import Layout


def run(recurrence, arrays, phase="inference", wanted=()):
    program = ts.Program.taking({name: Layout.of(array) for name, array in arrays.items()})
    return ts.Plan(recurrence.with_values(arrays).add_phase(program, phase, wanted))(*arrays.values())


def assert_close(found, expected):
    for value, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, wanted.detach() if torch.is_tensor(wanted) else wanted, atol=1e-12)


def stack_of(cell, layers, steps=5, batch=4, hidden=6):
    """The arrays of a stack with two directions, and every option."""
    width, rng, arrays = hidden // 2 if cell.projected else hidden, np.random.default_rng(0), {}
    for number in reversed(range(2 * layers)):
        own = random_arguments(cell, steps, batch, 3 if number < 2 else 2 * width, hidden, seed=number)
        parts = [part for part in (*TORCH_NAMES, *cell.params) if part in own]
        arrays |= {torch_name(part, *divmod(number, 2)): own[part] for part in parts}
    arrays |= {name: own[name] for name in ("x", *cell.step_inputs, *cell.sequence_inputs)}
    arrays |= {f"{name}0": rng.uniform(0.1, 1, (2 * layers, *own[f"{name}0"].shape)) for name in cell.states}
    options = {"lengths": np.array([5, 0, 2, 4]), "keep": rng.random((2 * layers, batch, width))}
    return arrays, options | {"mask": rng.random((steps, batch)) < 0.8, "reset": rng.random((steps, batch)) < 0.2}


def by_loops(cell, tensors, options, layers):
    """y, the final states, and the last state at every step."""
    x, finals, saved = tensors["x"], [], []
    for layer in range(layers):
        sides = []
        for d in range(2):
            own = {p: tensors[k] for p in (*TORCH_NAMES, *cell.params) if (k := torch_name(p, layer, d)) in tensors}
            own |= {f"{name}0": tensors[f"{name}0"][2 * layer + d] for name in cell.states} | {"x": x}
            keep = options["keep"][2 * layer + d]
            y, states, every = run_loop(cell, tensors | own, **options | {"keep": keep}, reverse=d == 1)
            sides.append(y), finals.append(states), saved.append(every[-1])
        x = torch.cat(sides, 2)
    return [x, *map(torch.stack, zip(*finals, strict=True)), torch.cat(saved, 2)]


@pytest.mark.parametrize("cell", LOOPS, ids=repr)
def test_the_reference_of_any_cell(cell):
    arrays, options = stack_of(cell, 2)
    expected = by_loops(cell, {name: torch.tensor(array) for name, array in arrays.items()}, options, 2)
    assert_close(reference.run(Recurrence(cell, "stack", 2, 2, save=cell.states[-1:]), arrays | options), expected)


@pytest.mark.parametrize(
    ("cell", "recompute", "only"),
    [(leaky, False, ""), (conditioned, True, ""), (ts.cells.projected_lstm, False, "_l1")],
)
def test_a_whole_stack_trains(cell, recompute, only):
    arrays, options = stack_of(cell, 3)
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    expected, wanted = by_loops(cell, tensors, options, 3), tuple(name for name in arrays if only in name)
    recurrence = Recurrence(cell, "stack", 3, 2, save=cell.states[-1:], recompute=recompute)
    with ts.interpreted():
        *results, tape = run(recurrence, arrays | options, "forward")
        seeds = {f"d{name}": result for name, result in zip(recurrence.results, results, strict=True)}
        gradients = run(recurrence, arrays | options | seeds | {"tape": np.pad(tape, (0, 9))}, "backward", wanted)
    assert_close(results, expected)
    assert_close(gradients, torch.autograd.grad(expected, [tensors[name] for name in wanted], expected))


@pytest.mark.parametrize("length", [5, 3])
def test_one_worker_takes_both_directions_of_a_small_sequence(length):
    recurrence = Recurrence(ts.cells.gru, "stack", 1, 2, save=("h",))
    arrays, options = stack_of(recurrence.cell, 1, batch=1, hidden=2)
    arrays |= options | {"lengths": np.array([length])}
    program = recurrence.add_phase(ts.Program.taking({k: Layout.of(v) for k, v in arrays.items()}), "inference")
    assert program.launches[-1].grid == (1, 1, 1)
    assert_close(ts.Plan(program)(*arrays.values()), reference.run(recurrence, arrays))


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_one_step_is_lstm_cell_with_frozen_weights_too(shape):
    module, x = torch.nn.LSTMCell(3, 4).double(), torch.randn(shape).double()
    state = module(x)
    arrays = {"x": x.numpy(), "h0": state[0].detach().numpy(), "c0": state[1].detach().numpy()}
    weights = {part: getattr(module, name).detach().numpy() for part, name in TORCH_NAMES.items()}
    step, program = Recurrence(ts.cells.lstm, "step"), ts.Program()
    frozen = FrozenWeights(step.cell, {torch_name(part, 0, 0): array for part, array in weights.items()})
    step.add_forward(program, {name: program.input_like(name, array) for name, array in arrays.items()}, frozen)
    with ts.interpreted():
        for found in (
            run(step, arrays | weights),
            reference.run(step, arrays | weights),
            ts.Plan(program)(*arrays.values()),
        ):
            assert_close(found, module(x, state))


def test_shapes_and_the_tape_follow_pytorchs_symbols_with_no_guard():
    module, sizes = torch.nn.GRU(3, 8, 2, bidirectional=True), ShapeEnv()
    steps, batch, _ = FakeTensorMode(shape_env=sizes).from_tensor(torch.empty(7, 5, 3)).shape
    weights = {name: array.numpy() for name, array in module.state_dict().items()}
    recurrence = Recurrence(ts.cells.gru, "stack", 2, 2)
    signature = recurrence.check(weights | {"x": Layout(ts.float32, (steps, batch, 3), ())})
    assert signature.shapes == {"y": (steps, batch, 16), "h": (4, batch, 8)}
    assert signature.tape_size == steps * batch * (4 * 5 * 8 + 16) and not sizes.guards

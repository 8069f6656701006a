"""Holds a cell's results and gradients to autograd. As a script, it checks the sizes that a range of seeds draws."""

import sys

import numpy as np
import torch
from torch_loops import LOOPS, as_keywords, random_arguments, run_loop

import tilestep as ts


def by_autograd(cell, shape, dtype, options):
    """Random arguments, their results, random gradients of those, and the gradients of the arguments."""
    arrays = random_arguments(cell, *shape, dtype=dtype)
    tensors = {name: torch.tensor(array.astype(np.float64), requires_grad=True) for name, array in arrays.items()}
    y, states, every = run_loop(cell, tensors, **options)
    expected, rng = [y, *states, every[-1]], np.random.default_rng(1)
    seeds = [rng.standard_normal(value.shape).astype(dtype) for value in expected]
    torch.autograd.backward(expected, [torch.tensor(seed.astype(np.float64)) for seed in seeds])
    expected = [value.detach().numpy() for value in expected]
    gradients = {name: (torch.zeros_like(t) if t.grad is None else t.grad).numpy() for name, t in tensors.items()}
    return arrays, expected, seeds, gradients


def check(cell, shape, *, dtype=np.float64, tolerance=1e-9, packed=False, recompute=False, wrt=None, **options):
    arrays, expected, seeds, gradients = by_autograd(cell, shape, dtype, options)

    live = np.arange(shape[0])[:, None] < np.asarray(options.get("lengths", [shape[0]] * shape[1]))
    skipped = ~live | ~options.get("mask", live).reshape(*live.shape, -1).any(-1)
    for name in ("x", *cell.step_inputs):
        arrays[name][skipped] = np.nan
    if packed:
        options["batch_sizes"] = live.sum(1)
        del options["lengths"]
        for group, names in [(arrays, ["x", *cell.step_inputs]), (gradients, ["x", *cell.step_inputs])]:
            group |= {name: group[name][live] for name in names}
        options |= {name: options[name][live] for name in ("mask", "reset") if name in options}
        for values in (expected, seeds):
            values[0], values[-1] = values[0][live], values[-1][live]
    if "keep" in options:
        options["keep"] = options["keep"].astype(dtype)
    last = cell.states[-1]
    result, pullback = cell.vjp(**as_keywords(cell, arrays), save=[last], recompute=recompute, **options)
    found = pullback(*seeds[:-1], gates={last: seeds[-1]}, wrt=wrt)

    assert set(found.names) == set(wrt or arrays)
    pairs = [*zip([*result, *result.gates], expected, strict=True), *((found[k], gradients[k]) for k in found.names)]
    for (value, wanted), name in zip(pairs, [*result.names, "saved", *found.names], strict=True):
        assert value.dtype == dtype
        scale = max(1, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(value.astype(np.float64), wanted, rtol=0, atol=tolerance * scale, err_msg=name)


def every_option(cell, steps, batch, hidden, per_unit=False):
    rng = np.random.default_rng(2)
    width = max(1, hidden // 2) if cell.projected else hidden
    return {
        "lengths": rng.permutation(np.linspace(0, steps, batch).astype(int)),
        "mask": rng.random((steps, batch, hidden) if per_unit else (steps, batch)) < 0.7,
        "reset": rng.random((steps, batch)) < 0.2,
        "keep": (rng.random((batch, width)) < 0.8) / 0.8,
        "reverse": True,
    }


def check_drawn(seed):
    """Sizes past every block, strip and tile of the kernels, which small tests stay inside."""
    rng = np.random.default_rng(seed)
    cells = [ts.cells.lstm, ts.cells.gru] * 4 + list(LOOPS)
    cell, shape = cells[rng.integers(len(cells))], None
    while shape is None or np.prod(shape[:2]) > 3000 or np.prod(shape[:2]) * sum(shape[2:]) * shape[3] > 6e7:
        shape = tuple(int(np.exp(rng.uniform(0, np.log(most)))) for most in (300, 300, 1000, 600))
        shape = shape if max(shape[2:]) > 30 and shape[3] > 2 else None
    options = {name: value for name, value in every_option(cell, *shape[:2], shape[3]).items() if rng.random() < 0.2}
    if cell is not ts.cells.layer_norm_lstm and rng.random() < 0.6:  # which magnifies rounding errors
        options |= {"dtype": np.float32, "tolerance": 1e-4}
    ts.set_num_threads(int(rng.choice([1, 2, 2, 3, 8])))
    print(seed, cell, shape, *options, ts.get_num_threads(), "threads", flush=True)
    check(cell, shape, recompute=rng.random() < 0.15, **options)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check_drawn(seed)

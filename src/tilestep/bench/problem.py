"""Random data for a recurrent shape, and the plain NumPy computation of its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from tilestep.bench.workloads import GATES, StackShape

# The relative error beyond which an answer counts as wrong, by precision.
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2, "int16": 2e-3, "int8": 5e-2}
HALF_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def parameter_names(layer: int, direction: int) -> list[str]:
    return [f"{name}_l{layer}{'_reverse' * direction}" for name in PARAMETERS]


def as_state(parts: Sequence[Any] | None) -> Any:
    """The state as layers take it: None, h, or (h, c)."""
    return None if not parts else parts[0] if len(parts) == 1 else tuple(parts)


def state_parts(state: Any) -> list[Any]:
    return list(state) if isinstance(state, tuple) else [state]


@dataclass(frozen=True)
class Problem:
    """Inputs of a stack, named and laid out as in `torch.nn.LSTM`. Its answer is [y, h] or [y, h, c]."""

    shape: StackShape
    weights: dict[str, np.ndarray]
    x: np.ndarray
    state: tuple[np.ndarray, ...]  # empty unless the call is one step of a longer run
    lengths: np.ndarray | None

    @classmethod
    def draw(cls, shape: StackShape, seed: int = 0) -> "Problem":
        rng = np.random.default_rng(seed)

        def uniform(size: tuple[int, ...], bound: float) -> np.ndarray:
            return (rng.random(size, np.float32) * 2 - 1) * bound

        rows, weights = GATES[shape.cell] * shape.hidden, {}
        for layer, direction in np.ndindex(shape.layers, shape.directions):
            sizes = [(rows, shape.layer_inputs(layer)), (rows, shape.hidden), (rows,), (rows,)]
            for name, size in zip(parameter_names(layer, direction), sizes, strict=True):
                weights[name] = uniform(size, shape.hidden**-0.5)
        x = rng.standard_normal((shape.steps, shape.batch, shape.inputs), np.float32)
        parts = (2 if shape.cell == "lstm" else 1) if shape.steps == 1 else 0
        state = tuple(uniform((shape.layers * shape.directions, shape.batch, shape.hidden), 1) for _ in range(parts))
        lengths = None
        if shape.shortest is not None:
            lengths = rng.integers(shape.shortest, shape.steps, shape.batch, endpoint=True)
            lengths[rng.integers(shape.batch)] = shape.steps
        return cls(shape, weights, x, state, lengths)

    def astype(self, dtype: Any) -> "Problem":
        weights = {name: weight.astype(dtype) for name, weight in self.weights.items()}
        return replace(self, weights=weights, x=self.x.astype(dtype), state=tuple(s.astype(dtype) for s in self.state))

    def layer(self, layer: int, direction: int) -> list[np.ndarray]:
        """w_ih, w_hh, b_ih and b_hh."""
        return [self.weights[name] for name in parameter_names(layer, direction)]

    @property
    def flops(self) -> int:
        """The floating-point operations of the products, padding left out."""
        tokens = self.shape.steps * self.shape.batch if self.lengths is None else int(self.lengths.sum())
        return 2 * tokens * self.shape.matrix_elements

    def expected(self) -> list[np.ndarray]:
        return layerwise_answer(layer_by_layer(self.astype(np.float64), numpy_operator)())


def layer_by_layer(problem: Problem, operator: Callable[..., Any]) -> Callable[[], Any]:
    """A call that runs the stack through an operator with the signature of `ts.lstm` or `ts.gru`."""
    shape = problem.shape

    def arguments(layer: int, direction: int) -> tuple[list[np.ndarray], dict[str, Any]]:
        index = layer * shape.directions + direction
        state = {name: part[index] for name, part in zip(("h0", "c0"), problem.state, strict=False)}
        return problem.layer(layer, direction), {**state, "lengths": problem.lengths, "reverse": bool(direction)}

    stack = [[arguments(layer, direction) for direction in range(shape.directions)] for layer in range(shape.layers)]

    def call() -> tuple[np.ndarray, list[list[np.ndarray]]]:
        x, finals = problem.x, []
        for directions in stack:
            outputs = []
            for weights, options in directions:
                y, *final = operator(x, *weights, **options)
                outputs.append(y)
                finals.append(final)
            x = y if len(outputs) == 1 else np.concatenate(outputs, axis=2)
        return x, finals

    return call


def layerwise_answer(result: tuple[np.ndarray, list[list[np.ndarray]]]) -> list[np.ndarray]:
    y, finals = result
    return [y, *(np.stack(parts) for parts in zip(*finals, strict=True))]


def numpy_operator(
    x: np.ndarray,
    w_ih: np.ndarray,
    w_hh: np.ndarray,
    b_ih: np.ndarray,
    b_hh: np.ndarray,
    *,
    h0: np.ndarray | None = None,
    c0: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    reverse: bool = False,
) -> tuple[np.ndarray, ...]:
    """An LSTM or GRU as a careful NumPy user writes it. It is a peer in float32 and the judge in float64."""
    (steps, batch, inputs), hidden = x.shape, w_hh.shape[1]
    is_lstm = len(w_hh) == 4 * hidden
    from_x = (x.reshape(-1, inputs) @ w_ih.T).reshape(steps, batch, -1)
    from_x += b_ih + b_hh if is_lstm else b_ih
    h, c = (np.zeros((batch, hidden), x.dtype) if given is None else given for given in (h0, c0))
    y = np.empty((steps, batch, hidden), x.dtype)
    first, second, third, fourth = (np.s_[:, gate * hidden : (gate + 1) * hidden] for gate in range(4))
    for t in reversed(range(steps)) if reverse else range(steps):
        from_h = h @ w_hh.T
        if is_lstm:
            from_h += from_x[t]
            gates = 0.5 * np.tanh(0.5 * from_h) + 0.5
            new_c = gates[second] * c + gates[first] * np.tanh(from_h[third])
            new_h = gates[fourth] * np.tanh(new_c)
        else:
            from_h += b_hh
            gates = 0.5 * np.tanh(0.5 * (from_x[t, :, : 2 * hidden] + from_h[:, : 2 * hidden])) + 0.5
            candidate = np.tanh(from_x[t][third] + gates[first] * from_h[third])
            new_h, new_c = candidate + gates[second] * (h - candidate), c
        if lengths is None:
            y[t], h, c = new_h, new_h, new_c
        else:
            live = (t < lengths)[:, None]
            y[t], h, c = new_h * live, np.where(live, new_h, h), np.where(live, new_c, c)
    return (y, h, c) if is_lstm else (y, h)

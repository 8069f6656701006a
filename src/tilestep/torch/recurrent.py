"""A `torch.nn.Module` for any cell."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from tilestep.ops.recurrent import TORCH_NAMES, CellDefinition, Sizes, initial_states, refuse_unknown, torch_name
from tilestep.recurrent import Recurrence
from tilestep.torch import calls, internals
from tilestep.torch.calls import Call
from tilestep.torch.cells import runner_of
from tilestep.torch.routes import autocast_type, cast, promoted, route_of
from tilestep.torch.sequences import reordered, repacked, rows_of, sequences_in

Initialiser = float | Callable[[Tensor], Any]
_BY_PREFIX = {"gain": 1.0, "scale": 1.0, "gamma": 1.0, "shift": 0.0, "beta": 0.0}


class Recurrent(nn.Module):
    """Layers of `cell`, with the arguments, parameter names and shapes of `torch.nn.LSTM`.

    A cell's own parameter `gain` is `gain_l0`, `gain_l0_reverse` and so on. `init` maps its name, or "weight_hh" and
    the like, to a number or to a function that fills a tensor. `recurrent_dropout` drops the same units of h from the
    hidden product at every step of a sequence. `recompute` trains in memory of the order of sqrt(steps). `sizes`
    has the cell's other named sizes, as far as its weights need them. If it has no gates, `input_size` is x's last.
    """

    __module__ = "tilestep.torch"
    _acceleration: Any = None  # from `accelerate`, which may freeze it

    def __init__(
        self,
        cell: CellDefinition,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        recurrent_dropout: float = 0.0,
        recompute: bool = False,
        init: Mapping[str, Initialiser] | None = None,
        sizes: Mapping[str, int] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(cell, CellDefinition):
            raise TypeError(f"cell has type {type(cell).__name__}; expected a function marked with @ts.cell")
        counts = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        self.sizes = dict(sizes or {})
        counts |= {f"sizes[{name!r}]": size for name, size in self.sizes.items()}
        for name, count in (counts | ({"proj_size": proj_size} if cell.projected else {})).items():
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} is {count!r}; expected a positive int")
        if proj_size and not cell.projected:
            raise ValueError(f"proj_size is {proj_size}; expected 0, as {cell.name} is not projected")
        for name, chance in {"dropout": dropout, "recurrent_dropout": recurrent_dropout}.items():
            if isinstance(chance, bool) or not 0 <= chance <= 1:
                raise ValueError(f"{name} is {chance!r}; expected a probability")
        if recurrent_dropout and not cell.hidden_gates:
            raise ValueError(f"recurrent_dropout acts on the hidden product, and {cell.name} has none")
        self.cell, self._runner, self.init = cell, runner_of(cell), dict(init or {})
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bidirectional, self.bias = num_layers, bool(bidirectional), bool(bias)
        self.batch_first, self.recompute = bool(batch_first), bool(recompute)
        self.dropout, self.recurrent_dropout = float(dropout), float(recurrent_dropout)
        if unknown := [name for name in self.init if name not in self._shapes(0)]:
            raise ValueError(f"init names {unknown[0]!r}; expected some of {', '.join(self._shapes(0))}")
        self._parts: dict[str, str] = {}  # what each parameter is of its layer
        for layer in range(num_layers):
            for d in range(self._directions):
                for part, shape in self._shapes(layer).items():
                    self._parts[name := torch_name(part, layer, d)] = part
                    self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _usual_sizes(self) -> dict[Any, int]:
        return {"H": self.hidden_size, "P": self.proj_size or self.hidden_size}

    def _sizes(self) -> Sizes:
        cell, known = self.cell, self._usual_sizes()
        names = {n for shape in (cell.params | cell.shapes).values() for n in shape if isinstance(n, str)} - {*known}
        if unknown := [name for name in self.sizes if name not in names]:
            raise ValueError(f"sizes has {unknown[0]!r}; expected some of {sorted(names)}")
        known |= self.sizes
        if not cell.gates:
            last = cell.shapes["x"][-1]
            if (width := known.setdefault(last, self.input_size) if isinstance(last, str) else last) != self.input_size:
                raise ValueError(f"input_size is {self.input_size}; expected {width}, as x ends in {last!r}")
        needed = [*cell.params.values(), *[cell.shapes[cell.output]] * bool(cell.gates and self.num_layers > 1)]
        if missing := [n for shape in needed for n in shape if isinstance(n, str) and n not in known]:
            raise ValueError(f"the weights of {cell.name} need a size for {missing[0]!r}; give it in sizes")
        return Sizes.named(known, cell.projected)

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        cell, sizes = self.cell, self._sizes()
        from_x, from_h = cell.gates * sizes.hidden, cell.hidden_gates * sizes.hidden
        inputs = self._directions * sizes.of(cell.shapes[cell.output])[-1] if layer and cell.gates else self.input_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (from_x, inputs),
            "weight_hh": (from_h, sizes.output),
            "bias_ih": (from_x * self.bias,),
            "bias_hh": (from_h * self.bias,),
        }
        if clash := [name for name in cell.params if name in shapes]:
            raise ValueError(f"{cell.name} has a parameter called {clash[0]!r}, which is the name of a layer's own")
        shapes |= {name: sizes.of(shape) for name, shape in cell.params.items()}
        return {name: shape for name, shape in shapes.items() if shape[0]}

    def weights(self) -> dict[str, Tensor]:
        """The parameters by name, after any parametrisation or pruning."""
        return dict(zip(self._parts, internals.current_weights(self, self._parts), strict=True))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Uniform, as in `torch.nn`; but 1 for a name that starts with gain, scale or gamma, 0 for shift or beta."""
        bound = self.hidden_size**-0.5
        for name, weight in self.weights().items():
            part = self._parts[name]
            rule = self.init.get(part, next((v for prefix, v in _BY_PREFIX.items() if part.startswith(prefix)), None))
            if rule is None:
                weight.uniform_(-bound, bound)
            elif callable(rule):
                rule(weight)
            else:
                weight.fill_(rule)

    def forward(
        self,
        input: Any,
        state: Any = None,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        save: Sequence[str] = (),
        **inputs: Any,
    ) -> tuple[Any, ...]:
        """Gives (y, state), and with `save` also a dict of those states or named values at every step.

        `inputs` are the cell's own. They, `mask` and `reset` go to every layer, and are packed if `input` is.
        """
        cell, packed = self.cell, isinstance(input, PackedSequence)
        refuse_unknown(cell, inputs, [*cell.step_inputs, *cell.sequence_inputs])
        save = (save,) if isinstance(save, str) else tuple(save)
        named = {"x": input, **initial_states(cell, state), "mask": mask, "reset": reset, **inputs}
        given = {name: rows_of(name, value, input) for name, value in named.items() if value is not None or name == "x"}
        x = given["x"]
        if x.dim() - cell.x_rank not in (1, 2):
            rank = cell.x_rank + 2
            raise ValueError(f"x has shape {tuple(x.shape)}; expected {rank} axes, or {rank - 1} for one sequence")
        if lengths is not None:  # a list stays on the CPU, as a copy to a GPU would wait for it
            lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
            given["lengths"] = lengths if lengths.numel() else lengths.long()  # an empty list gives floats
        if packed:
            given["batch_sizes"] = input.batch_sizes
        self._check_states(given, input)
        for name in [*[f"{name}0" for name in cell.states], *cell.sequence_inputs] if packed else []:
            if name in given:
                given[name] = reordered(given[name], input.sorted_indices, int(name not in cell.sequence_inputs))
        if self.training and self.recurrent_dropout:
            ones = x.new_ones(*self._by_layer(input), self.proj_size or self.hidden_size)
            given["keep"] = functional.dropout(ones, self.recurrent_dropout)
        y, *rest = self._run(given, save)
        final, saved = rest[: len(cell.states)], rest[len(cell.states) :]
        if packed:
            y, *saved = [repacked(rows, input) for rows in (y, *saved)]
            final = [reordered(part, input.unsorted_indices) for part in final]
        results = y, final[0] if len(final) == 1 else tuple(final)
        return (*results, dict(zip(save, saved, strict=True))) if save else results

    def _run(self, given: dict[str, Tensor], save: tuple[str, ...]) -> Sequence[Any]:
        weights, narrow = self.weights(), autocast_type(given["x"])
        if narrow is not None:
            # A loop's state would start in the type of x, and be widened by all that it meets outside the products.
            met = [tensor for name, tensor in given.items() if name not in ("mask", "reset", "keep")]
            met += [weights[name] for name, part in self._parts.items() if part not in TORCH_NAMES.values()]
            dtype = promoted(narrow, met)
            given, weights = cast(given, dtype), cast(weights, dtype)
        options: dict[str, Any] = {"batch_first": self.batch_first, "save": save, "recompute": self.recompute}
        recurrence = Recurrence(self.cell, "stack", self.num_layers, self._directions, **options)
        route, dropout = route_of([*given.values(), *weights.values()]), self.dropout if self.training else 0.0
        packed = weights and self._acceleration and self._acceleration.packed_weights
        frozen = packed and packed.runner_for(self, route, self.cell, given["x"], weights, dropout or "keep" in given)
        call = Call(frozen or self._runner, recurrence, "matmul" if narrow is None else "autocast")
        return calls.run(route, call, given if frozen else given | weights, dropout)

    def _by_layer(self, input: Any, state: Tensor | None = None) -> tuple[int, ...]:
        """The leading sizes of a state."""
        if isinstance(input, PackedSequence):
            batch = [sequences_in(input, state)]
        else:
            batch = [] if input.dim() == self.cell.x_rank + 1 else [input.shape[0 if self.batch_first else 1]]
        return self.num_layers * self._directions, *batch

    def _check_states(self, given: Mapping[str, Tensor], input: Any) -> None:
        """Each layer sees only its own slice, so would miss one too many."""
        usual = self._usual_sizes()
        for name in self.cell.states:
            if (found := given.get(f"{name}0")) is not None:
                leading, own = self._by_layer(input, found), [usual.get(n, n) for n in self.cell.shapes[name]]
                if found.shape[: -len(own)] != leading:
                    raise ValueError(f"{name}0 has shape {tuple(found.shape)}; expected {(*leading, *own)}")

    def extra_repr(self) -> str:
        usual: dict[str, Any] = {
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
        }
        usual |= {"proj_size": 0, "recurrent_dropout": 0, "recompute": False, "sizes": {}}
        unusual = [f"{name}={getattr(self, name)}" for name, value in usual.items() if getattr(self, name) != value]
        return ", ".join([repr(self.cell), str(self.input_size), str(self.hidden_size), *unusual])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_runner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"sizes": {}} | state | {"_runner": runner_of(state["cell"])})

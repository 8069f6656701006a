"""`@ts.cell`: a short function becomes an operator."""

from __future__ import annotations

import importlib
import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilestep.ops.recurrent.arguments import initial_states, refuse_unknown
from tilestep.ops.recurrent.call import Call, Pullback
from tilestep.ops.recurrent.definition import CellDefinition, Dimension
from tilestep.ops.recurrent.results import Result
from tilestep.runtime.plan import Plan


class Cell(CellDefinition):
    """Calling a cell runs it over a batch of sequences: one layer, one direction."""

    def request(
        self,
        x: Any,
        w_ih: Any,
        w_hh: Any = None,
        b_ih: Any = None,
        b_hh: Any = None,
        *,
        state: Any = None,
        lengths: Any = None,
        batch_sizes: Any = None,
        mask: Any = None,
        reset: Any = None,
        keep: Any = None,
        reverse: bool = False,
        save: Sequence[str] = (),
        out: Any = None,
        **extras: Any,
    ) -> Call:
        """`extras` are the cell's parameters and inputs, by name."""
        names = [*self.params, *self.step_inputs, *self.sequence_inputs]
        refuse_unknown(self, extras, names)
        given = {"x": x, "w_ih": w_ih, "w_hh": w_hh, "b_ih": b_ih, "b_hh": b_hh} | initial_states(self, state)
        given |= {"lengths": lengths, "batch_sizes": batch_sizes, "mask": mask, "reset": reset, "keep": keep}
        given |= {name: extras.get(name) for name in names}
        return Call(self, given, reverse, (save,) if isinstance(save, str) else tuple(save), out)

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Takes what `request` does."""
        return self.request(*args, **kwargs).run()

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self.request(*args, **kwargs).plan()

    def vjp(self, *args: Any, recompute: bool = False, **kwargs: Any) -> tuple[Result, Pullback]:
        """The result, and a function from its gradients to those of the arguments."""
        return self.request(*args, **kwargs).vjp(recompute)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is."""
        if self.options:
            return operator.methodcaller("with_options", **self.options), (self.root,)
        if "<locals>" in self.body.__qualname__:
            raise TypeError(f"{self.name} cannot be pickled: define it at the top level of a module")
        path = f"{self.body.__module__}:{self.body.__qualname__}".replace(f"{__package__}.cells:", "tilestep:cells.")
        if pkgutil.resolve_name(path) is not self:
            raise TypeError(f"{self.name} cannot be pickled: {path} is another object; use ts.cell as a decorator")
        return pkgutil.resolve_name, (path,)

    def __deepcopy__(self, memo: Any) -> Cell:
        return self


def _find(module: str, name: str, options: dict[str, Any]) -> Cell:
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found.with_options(**options) if options else found


def cell(
    gates: int,
    *,
    hidden_gates: int | None = None,
    projected: bool = False,
    params: Mapping[str, Sequence[Dimension]] | None = None,
    step_inputs: Mapping[str, Dimension] | None = None,
    sequence_inputs: Mapping[str, Dimension] | None = None,
) -> Callable[[Callable[..., Any]], Cell]:
    """Marks `def body(x, u, h, *more_states, **extras)` as a cell.

    `x` is a tuple of `gates` tiles, the input product with its bias, and `u` the same for the product with the first
    state, which has only the first `hidden_gates` gates. Each tile is (rows, H). The body returns the new states,
    and then perhaps a dict of other values that callers may save. The first state is the output; if `projected`, it
    has a width "P" of its own. `params` gives the shapes of further weights, and `step_inputs` and `sequence_inputs`
    the widths of further inputs, in terms of "H", "P" and ints; the body takes them all by keyword.
    """
    return lambda body: Cell(body, gates, hidden_gates, projected, params, step_inputs, sequence_inputs)

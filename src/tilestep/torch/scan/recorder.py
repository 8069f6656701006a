"""Writes down the ATen operations of a step as it runs. Those in place become plain ones, through views too."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.torch import internals
from tilestep.torch.plans import OUR_TYPES
from tilestep.torch.scan.aten import COMPARISONS, OPERATIONS
from tilestep.torch.scan.recording import Instruction, type_name
from tilestep.torch.scan.watching import Line, Watcher

Reference = dict[str, int]
MOST_OPERATIONS = 800
_SIZES = {"size", "start", "end"}  # the names of arguments that may change with the tensors' shapes
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"}
_RESHAPES = {"view", "squeeze", "unsqueeze", "alias"}
_VALUE_READS = {"_local_scalar_dense", "is_nonzero", "item", "equal", "allclose"}


class _View(NamedTuple):
    parent: _Slot
    op: str
    args: list[Any]  # after the parent


@dataclass(eq=False)
class _Slot:
    """A tensor's present value."""

    tensor: Tensor
    shape: Sequence[int]
    reference: Reference
    view: _View | None = None
    of: Reference | None = None  # what the parent held when the view was taken
    is_unseen: bool = False
    is_written: bool = False


class Recorder(internals.DispatchMode):
    def __init__(self, watcher: Watcher, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.watcher, self.inputs = watcher, list[Tensor]()
        self.instructions: list[Instruction] = []
        self.sizes: list[int] = []
        self.numbers: list[float] = []
        self.lines: dict[int, Line | None] = {}  # by what was made there
        self._slots: dict[int, _Slot] = {}
        self._count, self._has_gradients = itertools.count(), torch.is_grad_enabled()
        self._customs: dict[Any, tuple[Instruction, dict[int, Tensor]]] = {}  # by autograd's node
        self._plain: dict[int, Reference] | None = None  # in a custom rule: what each mark for gradients stands on
        for tensor in arguments:
            self._slot(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self.watcher.obstacle or func.namespace == "prim":
            return func(*args, **kwargs)
        with self:  # inference mode has not taken such operations apart
            if (result := internals.decomposed(func, *args, **kwargs)) is not NotImplemented:
                return result
        is_in_place = name.endswith("_") and not name.endswith("__")
        op = name.removesuffix("_") if is_in_place else name
        if func.namespace != "aten" or "out" in kwargs or not (op in OPERATIONS or op in _SPLITS or op == "lift_fresh"):
            self.watcher.refuse(_reason(func, name))
            return func(*args, **kwargs)
        if len(self.instructions) > MOST_OPERATIONS:
            self.watcher.refuse(f"it has more than {MOST_OPERATIONS} operations")
        if op == "lift_fresh":
            return self._constant(args[0], func(*args))
        slot = self._slot(args[0]) if args and isinstance(args[0], Tensor) else None
        described = internals.schema_of(func).arguments
        operands = [self.reference(x) if isinstance(x, Tensor) else x for x in args]
        result = func(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if odd := [y for y in results if y.dtype not in OUR_TYPES or not y.is_cpu or y.layout is not torch.strided]:
            self.watcher.refuse(f"it makes a tensor of type {odd[0].dtype} on {odd[0].device}")
        elif slot and op in _SPLITS:
            self._split(slot, op, args, results)
        else:
            is_real = results[0].is_floating_point() or (op in COMPARISONS and args[0].is_floating_point())
            encoded = [self._encoded(x, own, is_real) for x, own in zip(operands, described, strict=False)]
            options = {
                own.name: self._encoded(kwargs[own.name], own, is_real)
                for own in described
                if own.name in kwargs.keys() - _IGNORED
            }
            made = self._emit(op, encoded, results, options)
            if op in COMPARISONS:
                self.instructions[-1]["within"] = type_name(torch.result_type(*args))
            if slot and (func.is_view or torch.Tag.inplace_view in func.tags):
                self._add(result, made[0], _View(slot, op, encoded[1:]))
            elif slot and is_in_place:
                self._write(slot, made[0], self._is_unseen(result))
            else:
                for tensor, reference in zip(results, made, strict=True):
                    self._add(tensor, reference)
        return result

    def reference(self, tensor: Tensor) -> Reference:
        slot = self._slot(tensor)
        reference = self._current(slot)
        if self._plain is not None:
            while reference.get("made") in self._plain:
                reference = self._plain[reference["made"]]
            return reference
        if "made" in reference and (node := internals.custom_node(tensor)) and node not in self._customs:
            self._add_custom(node)
        return slot.reference

    def _add_custom(self, node: Any) -> None:
        """Marks the results of a call of an `autograd.Function`, once one of them is used."""
        sources = [self._source(*edge) for edge in node.next_functions if edge[0] is not None]
        if any(source is None for source in sources):
            self.watcher.refuse("an autograd.Function changes its input")
        inputs = [self.reference(source) for source in sources if source is not None]
        slots = [slot for slot in self._slots.values() if slot.tensor.grad_fn is node]
        made = self._emit("custom", [list(map(self._current, slots)), inputs], [slot.tensor for slot in slots])
        self._customs[node] = self.instructions[-1], {slot.tensor.output_nr: slot.tensor for slot in slots}
        for slot, reference in zip(slots, made, strict=True):
            slot.reference, slot.view = reference, None  # autograd lets nothing write to such a view, or to its base

    def _slot(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = _Slot(tensor, tensor.shape, {"input": len(self.inputs)})
            self.inputs.append(tensor)
        return self._slots[id(tensor)]

    def _current(self, slot: _Slot) -> Reference:
        if slot.view and (parent := self._current(slot.view.parent)) != slot.of:
            if slot.is_written:
                self.watcher.refuse("it writes both to a tensor and to a detached one that shares its memory")
            (again,) = self._emit(slot.view.op, [parent, *slot.view.args], [slot.tensor])
            if self._plain is not None:  # a rule's instructions are its own
                return again
            (slot.reference,) = self._emit("detach", [again], [slot.tensor]) if slot.is_unseen else [again]
            slot.of = parent
        return slot.reference

    def _emit(self, op: str, args: list[Any], results: Sequence[Tensor], kwargs: Any = None) -> list[Reference]:
        made = [next(self._count) for _ in results]
        types = [type_name(tensor.dtype) for tensor in results]
        self.instructions.append({"op": op, "args": args, "kwargs": kwargs or {}, "made": made, "types": types})
        self.lines[made[0]] = self.watcher.line
        return [{"made": number} for number in made]

    def _is_unseen(self, result: Tensor) -> bool:
        """By autograd, because the step has turned it off."""
        return (
            self._has_gradients and not torch.is_grad_enabled() and self._plain is None and result.is_floating_point()
        )

    def _add(self, tensor: Tensor, reference: Reference, view: _View | None = None) -> None:
        if is_unseen := self._is_unseen(tensor):
            (reference,) = self._emit("detach", [reference], [tensor])
        self._slots[id(tensor)] = _Slot(
            tensor, tensor.shape, reference, view, view and view.parent.reference, is_unseen
        )

    def _encoded(self, x: Any, described: Any, is_real: bool) -> Any:
        if isinstance(x, Tensor):
            return self.reference(x)
        if isinstance(x, tuple | list):
            return [self._encoded(item, described, is_real) for item in x]
        if isinstance(x, torch.dtype):
            return {"dtype": type_name(x)}
        if isinstance(x, torch.SymInt) or (type(x) is int and described.name in _SIZES):
            return self.size(x)
        if type(x) in (int, float) and is_real and any(kind in str(described.type) for kind in ("Tensor", "number")):
            self.numbers.append(x)
            return {"number": len(self.numbers) - 1}
        if isinstance(x, torch.SymFloat):
            return float(x)
        if not isinstance(x, dict | int | float | str | None):
            self.watcher.refuse(f"an operation is given a {type(x).__name__}")
        return x

    def size(self, size: Any) -> Any:
        if type(size) is int and not 0 <= size < 1 << 62:
            return size
        self.sizes.append(size)
        return {"size": len(self.sizes) - 1}

    def _constant(self, given: Tensor, result: Tensor) -> Tensor:
        if internals.has_no_values(given) or given.dtype not in OUR_TYPES:
            self.watcher.refuse("it makes a tensor from Python's numbers")
        else:
            self._add(result, self._emit("constant", [given.tolist()], [result])[0])
        return result

    def _split(self, slot: _Slot, op: str, args: Sequence[Any], parts: Sequence[Tensor]) -> None:
        """An unsafe split's parts may be written to, but its whole is then never read."""
        axis, start = next(iter(args[1 if op == "unbind" else 2 :]), 0), 0
        for place, part in enumerate(parts):
            if op == "unbind":
                view = _View(slot, "select", [axis, place])
            else:
                view = _View(slot, "slice", [axis, self.size(start), self.size(start := start + part.shape[axis])])
            (made,) = self._emit(view.op, [slot.reference, *view.args], [part])
            self._add(part, made, None if op.startswith("unsafe") else view)

    def _write(self, slot: _Slot, new: Reference, is_unseen: bool) -> None:
        """Only the whole tensor changes here. Its views are taken again when they are next read."""
        if slot.view and slot.view.op == "detach":  # it has the parent's values, and from now on gradients of its own
            self._write(slot.view.parent, new, slot.tensor.is_floating_point())
            slot.of, slot.is_written = self._current(slot.view.parent), True
        elif slot.view:
            parent, op, args = slot.view
            if op in ("slice", "select"):
                op, args = f"{op}_scatter", [self._current(parent), new, *args]
            elif op in _RESHAPES:
                op, args = "view", [new, list(map(self.size, parent.shape))]
            elif op in ("t", "transpose"):
                args = [new, *args]
            elif op == "permute":
                args = [new, sorted(range(len(args[0])), key=lambda axis: args[0][axis] % len(args[0]))]
            else:
                return self.watcher.refuse(f"it writes to the result of {op}")
            return self._write(parent, self._emit(op, args, [parent.tensor])[0], is_unseen)
        if "input" in slot.reference:
            self.watcher.refuse("it writes to a tensor that it did not make")
        if is_unseen:  # so autograd takes the new value for the old
            (new,), seed = self._emit("custom", [[new], [slot.reference]], [slot.tensor]), next(self._count)
            self.instructions[-1] |= {"seeds": [seed], "rule": [], "gradients": [{"made": seed}]}
        slot.reference = new

    def _source(self, node: Any, number: int) -> Tensor | None:
        """The tensor whose gradient goes to this input of a node of autograd's."""
        if hasattr(node, "variable"):
            return node.variable
        known = [*[slot.tensor for slot in self._slots.values()], *self.watcher.state.tensors]
        return next((tensor for tensor in known if tensor.grad_fn is node and tensor.output_nr == number), None)

    def add_rules(self) -> None:
        """Records the backward pass of each `autograd.Function` whose result was used."""
        self._plain = {each["made"][0]: each["args"][0] for each in self.instructions if each["op"] == "detach"}
        for custom in (each for each in self.instructions if each["op"] == "custom"):
            self._plain.update(zip(custom["made"], custom["args"][0], strict=True))
        for node, (custom, results) in self._customs.items():
            given = {place: torch.ones_like(result) for place, result in results.items()}
            custom["seeds"] = [next(self._count) for _ in given]
            for seed, number in zip(given.values(), custom["seeds"], strict=True):
                self._add(seed, {"made": number})
            with self._writing(custom.setdefault("rule", [])), torch.autocast("cpu", enabled=False):
                seeds = [
                    given[place] if place in given else torch.zeros(own.shape, dtype=own.dtype)
                    for place, own in enumerate(internals.results_of(node))
                ]
                found = node.apply(*seeds)
                found = itertools.compress(found if isinstance(found, tuple) else [found], node.needs_input_grad)
                pairs = [pair for pair in zip(custom["args"][1], found, strict=True) if pair[1] is not None]
                custom["gradients"] = [self.reference(gradient) for _, gradient in pairs]
            custom["args"][1] = [source for source, _ in pairs]

    @contextmanager
    def _writing(self, instructions: list[Instruction]) -> Iterator[None]:
        around, self.instructions = self.instructions, instructions
        with torch.no_grad(), self:
            yield
        self.instructions = around


def _reason(func: Any, name: str) -> str:
    if name in _VALUE_READS:
        return "it reads a tensor's value into Python"
    if torch.Tag.nondeterministic_seeded in func.tags:
        return f"it draws random numbers ({name})"
    return f"tilestep lacks the operation {func}"

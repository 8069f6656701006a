"""The gradient of a scan is another scan, run the other way.

The forward pass tapes the carries, products and reductions that the backward step reads, and that step computes the
elementwise work again. A large carry is kept only at the start of each chunk of steps, which is then run again.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tilestep.graph.arithmetic import Map, Product, Reduce
from tilestep.graph.array import Array
from tilestep.graph.blocks import needed_for, readers_in, traced
from tilestep.graph.functions import concatenate
from tilestep.graph.gradients import Gradients, Pullback, differentiable, linearise, linearised, or_zeros
from tilestep.graph.nodes import Unsupported, Value
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.function import scan
from tilestep.graph.scan.operator import Scan

CHUNK = 16  # steps, whose carries fit a core's cache once a schedule has divided them


@linearise.register
def _scan(node: Scan, inputs: list[Array], wanted: list[bool]) -> tuple[list[Array], Pullback] | None:
    if node.body.stops:
        if any(wanted):
            raise Unsupported("a scan that may end early has no derivative; run it again for the steps that it made")
        return None
    derivative = _Derivative(node.body, wanted, node.reverse)
    is_small = all(map(node.body.is_small, derivative.tape))
    return (derivative.taped if is_small or node.length == 1 else derivative.recomputed)(inputs, node.length)


class _Derivative:
    def __init__(self, body: Body, wanted: Sequence[bool], reverse: bool) -> None:
        self.body, self.reverse, block = body, reverse, body.block
        self.sources = {value for value, flag in zip(block.arguments, wanted, strict=True) if flag}
        while True:  # a carry needs a gradient if what becomes it does
            active = differentiable(block, self.sources)
            reached = {old for old, new in zip(body.carry, body.following, strict=True) if new in active}
            if reached <= self.sources:
                break
            self.sources |= reached
        self.places = [
            [place for place, value in enumerate(block.arguments) if value in active and value in part]
            for part in body.split(block.arguments)
        ]
        self.tape = self._tape()

    def _tape(self) -> list[Value]:
        """Found by tracing the backward step with all that might be kept."""
        body, block = self.body, self.body.block
        readers, costly = readers_in(block), []
        for node in block.nodes:
            (value, *_), inputs = node.outputs, node.inputs
            is_biased = node.operator == Map(operator.add) and any(x in costly and readers[x] == [node] for x in inputs)
            if (is_biased or isinstance(node.operator, Product | Reduce)) and body.is_small(value):
                costly.append(value)

        def backward(*arrays: Array) -> list[Array]:
            kept = dict(zip(costly, [x.value for x in arrays], strict=False))
            arguments, seeds = arrays[len(costly) : -len(block.results)], arrays[-len(block.results) :]
            return [g for g in linearised(block, arguments, self.sources, kept)[1](seeds) if g is not None]

        trial, _ = traced(backward, [*costly, *block.arguments, *block.results])
        read = needed_for(trial, trial.results)
        return [
            value for value, stand_in in zip([*costly, *body.carry], trial.arguments, strict=False) if stand_in in read
        ]

    def _forward(self, inputs: Sequence[Array], length: int, tape: Sequence[Value]) -> tuple[list[Array], list[Array]]:
        body = self.body
        first, xs, fixed = body.split(inputs)

        def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            replay, _ = linearised(body.block, [*carry, *x, *fixed], ())
            return replay.results[: body.carried], [replay[value] for value in (*body.ys, *tape)]

        last, ys = scan(step, first, xs, length=length, reverse=self.reverse)
        return [*last, *ys[: len(body.ys)]], ys[len(body.ys) :]

    def _backward(self, pull_step: Any, xs: Sequence[Array], seeds: Sequence[Array | None], length: int) -> Gradients:
        """Scans `pull_step(xs, seeds)`, which gives a gradient for each argument, from the end to the start."""
        body = self.body
        carried, scanned, fixed = self.places
        seeded = [place for place, seed in enumerate(seeds) if seed is not None and place >= body.carried]

        def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            given = dict(zip([*carried, *seeded], [*carry, *x[len(xs) :]], strict=True))
            found = pull_step(x[: len(xs)], [given.get(place) for place in range(len(seeds))])
            return [found[place] for place in carried], [found[place] for place in (*scanned, *fixed)]

        last = or_zeros([seeds[place] for place in carried], [body.carry[place] for place in carried])
        dys = [seeds[place] for place in seeded]
        first, others = scan(step, last, [*xs, *dys], length=length, reverse=not self.reverse, summed=len(fixed))
        gradients = dict(zip([*carried, *scanned, *fixed], [*first, *others], strict=True))
        return [gradients.get(place) for place in range(len(body.block.arguments))]

    def taped(self, inputs: Sequence[Array], length: int) -> tuple[list[Array], Pullback]:
        body = self.body
        first, xs, fixed = body.split(inputs)
        outputs, tape = self._forward(inputs, length, self.tape)

        def pull_step(x: list[Array], seeds: Gradients) -> list[Array]:
            kept = {value: row.value for value, row in zip(self.tape, x[len(xs) :], strict=True)}
            arguments = [*first, *x[: len(xs)], *fixed]  # a carry that is not on the tape is not read
            return or_zeros(linearised(body.block, arguments, self.sources, kept)[1](seeds), arguments)

        return outputs, lambda seeds: self._backward(pull_step, [*xs, *tape], seeds, length)

    def recomputed(self, inputs: Sequence[Array], length: int) -> tuple[list[Array], Pullback]:
        count, rest = length // CHUNK, length % CHUNK
        if count == 0 or rest == 0:
            return self._in_chunks(inputs, *((1, rest) if count == 0 else (count, CHUNK)))
        carried, (first, xs, fixed) = self.body.carried, self.body.split(inputs)
        early, late = (slice(rest, None), slice(rest)) if self.reverse else (slice(length - rest), slice(-rest, None))
        head, pull_head = self._in_chunks([*first, *[x[early] for x in xs], *fixed], count, CHUNK)
        tail, pull_tail = self._in_chunks([*head[:carried], *[x[late] for x in xs], *fixed], 1, rest)

        def joined(before: Any, after: Any) -> Array:
            return concatenate([after, before] if self.reverse else [before, after])

        def pull(seeds: Sequence[Array | None]) -> Gradients:
            after = pull_tail([*seeds[:carried], *[_sliced(g, late) for g in seeds[carried:]]])
            gradients: list[Any] = pull_head([*after[:carried], *[_sliced(g, early) for g in seeds[carried:]]])
            for place in self.places[1]:
                gradients[place] = joined(gradients[place], after[place])
            for place in self.places[2]:
                gradients[place] += after[place]
            return gradients

        return [*tail[:carried], *map(joined, head[carried:], tail[carried:])], pull

    def _in_chunks(self, inputs: Sequence[Array], count: int, size: int) -> tuple[list[Array], Pullback]:
        body = self.body
        first, xs, fixed = body.split(inputs)

        def chunked(x: Array) -> Array:
            return x.reshape(count, size, *x.shape[1:])

        def joined(x: Array) -> Array:
            return x.reshape(count * size, *x.shape[2:])

        def chunk(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs, _ = self._forward([*carry, *x, *fixed], size, ())
            return outputs[: body.carried], [*carry, *outputs[body.carried :]]

        def pull_chunk(x: list[Array], seeds: Gradients) -> Gradients:
            return self.taped([*x, *fixed], size)[1](seeds)

        last, stacks = scan(chunk, first, list(map(chunked, xs)), length=count, reverse=self.reverse)

        def pull(seeds: Sequence[Array | None]) -> Gradients:
            seeds = [g if g is None or place < body.carried else chunked(g) for place, g in enumerate(seeds)]
            gradients: list[Any] = self._backward(
                pull_chunk, [*stacks[: body.carried], *map(chunked, xs)], seeds, count
            )
            return [joined(g) if place in self.places[1] else g for place, g in enumerate(gradients)]

        return [*last, *map(joined, stacks[body.carried :])], pull


def _sliced(g: Array | None, part: slice) -> Array | None:
    return None if g is None else g[part]

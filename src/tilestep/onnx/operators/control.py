"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.onnx.operators.counters import Passes, as_array
from tilestep.onnx.operators.loop_analysis import LoopAnalysis
from tilestep.onnx.operators.sequences import items
from tilestep.onnx.operators.signature import Ints, Rows, Subgraph, Value

Step = Callable[[list[Array], list[Array]], tuple[list[Array], list[Array]]]
MAX_UNROLLED_NODES = 512  # in a model. Their shapes differ, so each copy is compiled anew
MAX_ROWS = 65_536  # of a stack whose loop may end early: there is room for all of them


def _arrays(values: Sequence[Value]) -> list[Array]:
    arrays = list(map(as_array, values))
    if not all(isinstance(value, Array) for value in arrays):
        raise g.Unsupported("a sequence would pass through a branch or a loop that is decided at run time")
    return arrays


def If(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    if condition.constant is not None:
        return tuple((then_branch if condition.reshape(()).tolist() else else_branch)())

    def traced(branch: Subgraph) -> Callable[[], list[Array]]:
        def trace() -> list[Array]:
            try:
                return _arrays(branch())
            except ValueError as error:  # no fault of the model's, if the branch is never taken with these shapes
                raise g.Unsupported(f"its condition is known only at run time, and {error}") from error

        return trace

    return tuple(g.cond(condition, traced(then_branch), traced(else_branch)))


def Loop(most: Array | None, begin: Array | None = None, *initial: Value, body: Subgraph) -> tuple[Value, ...]:
    if len(body.graph.inputs) != 2 + len(initial) or len(body.graph.outputs) < 1 + len(initial):
        raise ValueError(f"its body does not take and give the {len(initial)} values that it carries")
    # ONNX Runtime heeds the body's condition even where the node has none.
    begin = g.asarray(True) if begin is None else begin
    try:
        return _rolled(most, begin, initial, body)
    except g.Unsupported:
        if (results := _unrolled(most, begin, initial, body)) is None:
            raise
        return results


def _rolled(most: Array | None, begin: Array, initial: Sequence[Value], body: Subgraph) -> tuple[Value, ...]:
    analysis = LoopAnalysis(body, initial)
    count, is_exact = analysis.passes(most, begin)
    graph, carried = body.graph, analysis.carried
    stacked = [*analysis.appended.values(), *graph.outputs[1 + len(initial) :]]
    limit = None if count is None or count.constant is None else count.tolist()
    if stacked and not is_exact and limit is not None and limit > MAX_ROWS:
        raise g.Unsupported(f"it may end early, and might stack more than {MAX_ROWS:,} rows")
    wanted = [*(graph.outputs[1 + k] for k in carried), *stacked]

    def evaluate(number: Array, carry: list[Array], names: list[str]) -> list[Array]:
        inputs = {graph.inputs[2 + k]: x for k, x in zip(carried, carry, strict=True)}
        return _arrays(body.evaluate(analysis.inputs_in(Passes(number, limit)) | inputs, names))

    def step(carry: list[Array], numbers: list[Array]) -> tuple[list[Array], list[Array]]:
        results = evaluate(numbers[0], carry, wanted)
        return results[: len(carried)], results[len(carried) :]

    def one_pass(number: Array, carry: list[Array]) -> tuple[Array, list[Array], list[Array]]:
        go_on, *results = evaluate(number, carry, [graph.outputs[0], *wanted])
        return go_on, results[: len(carried)], results[len(carried) :]

    first = _arrays([initial[k] for k in carried])
    if is_exact and count is not None and limit is not None:
        (carry, stacks), passes = _scan(step, first, [g.arange(limit)]), count
    else:
        carry, stacks, passes = g.loop(one_pass, first, count, begin)
    rows = [Rows(stack, None if is_exact else passes) for stack in stacks]
    finals = dict(enumerate(analysis.values_after(passes))) | dict(zip(carried, carry, strict=True))
    for k, appended in zip(analysis.appended, rows, strict=False):
        finals[k] = [*items(initial[k]), *items(appended)] if items(initial[k]) else appended
    return *finals.values(), *(each.array if is_exact else each for each in rows[len(analysis.appended) :])


def _unrolled(most: Array | None, begin: Array, initial: Sequence[Value], body: Subgraph) -> tuple[Value, ...] | None:
    """For a carry that changes its shape. None unless the passes are few, and known at plan time."""
    if most is not None and most.constant is None:
        return None
    go_on, carry, rows = begin, list(initial), list[list[Any]]()
    while go_on.constant is not None and max(len(rows), len(body.unrolled)) <= MAX_UNROLLED_NODES:
        if not go_on.reshape(()).tolist() or (most is not None and len(rows) >= most.reshape(()).tolist()):
            return (*carry, *(g.stack(_arrays(column)) for column in zip(*rows, strict=True))) if rows else None
        body.unrolled.extend(node for node in body.graph.walk() if node.op_type not in ("Constant", "Identity"))
        condition, *results = map(as_array, body(g.asarray(len(rows), ts.int64), go_on, *carry))
        go_on, carry = condition, results[: len(carry)]
        rows.append(results[len(carry) :])
    return None


def Scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    opset: int,
) -> tuple[Array, ...]:
    if opset < 9:
        raise g.Unsupported("before opset 9 it had a batch axis")
    states = len(inputs) - num_scan_inputs
    scanned = [
        _in_direction(g.moveaxis(x, scan_input_axes[k] if scan_input_axes else 0, 0), scan_input_directions, k)
        for k, x in enumerate(inputs[states:])
    ]
    if any(x.shape[0] != scanned[0].shape[0] for x in scanned):
        raise ValueError(f"the inputs that it scans have different lengths: {[x.shape[0] for x in scanned]}")

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _arrays(body(*carry, *rows))
        return results[:states], results[states:]

    finals, ys = _scan(step, inputs[:states], scanned)
    stacks = [
        g.moveaxis(_in_direction(y, scan_output_directions, k), 0, scan_output_axes[k] if scan_output_axes else 0)
        for k, y in enumerate(ys)
    ]
    return *finals, *stacks


def _scan(step: Step, first: Sequence[Array], xs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """A scan computes what does not depend on the carry for all steps at once, and fuses the rest."""

    def checked(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        following, ys = step(carry, rows)
        if [x.shape for x in following] != [x.shape for x in carry]:
            raise g.Unsupported("a value that it carries changes its shape")
        return following, ys

    return g.scan(checked, first, xs)


def _in_direction(x: Array, directions: Ints | None, k: int) -> Array:
    return x[::-1] if directions and directions[k] else x

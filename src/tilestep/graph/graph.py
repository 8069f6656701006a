"""A traced computation, and the program that it compiles to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilestep.graph.arithmetic import Product
from tilestep.graph.array import Array, asarray
from tilestep.graph.control import Cond, Loop
from tilestep.graph.lowering import Lowering
from tilestep.graph.nodes import Block, Value, new_scope
from tilestep.graph.stacking import join_layers
from tilestep.graph.storage import Storage
from tilestep.graph.views import Reshape, View
from tilestep.runtime.program import Buffer, Layout, Program
from tilestep.runtime.sizes import recorded


class Work(NamedTuple):
    """An estimate for one call, at the sizes that the graph was traced for."""

    products: int = 0  # multiply-adds, in matrix products and convolutions
    recurrences: int = 0  # the same, in recurrent layers
    elements: int = 0  # that the other nodes make
    nodes: int = 0


@dataclass(eq=False)
class Graph:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    block: Block

    def add_to(self, program: Program, buffers: Mapping[str, Buffer] | None = None) -> Program:
        """Reads `buffers`, by default the program's inputs of the same names, and adds an output for each result."""
        buffers = {buffer.allocation.name: buffer for buffer in program.inputs} if buffers is None else buffers
        if program.threads > 1:
            join_layers(self.block)
        lowering = Lowering(program)
        lowering.regions.update({value: Storage.of(buffers[name]).whole for name, value in self.inputs.items()})
        outputs = [program.output(name, value.shape, value.dtype) for name, value in self.outputs.items()]
        lowering.add_block(self.block, [Storage.of(buffer).whole for buffer in outputs])
        lowering.finish()
        return program

    @property
    def work(self) -> Work:
        return _work(self.block)


def trace(
    function: Callable[[dict[str, Array]], Mapping[str, Any]], inputs: Mapping[str, Any], precision: str | None = None
) -> Graph:
    """`function` takes and gives arrays by name. Each of `inputs` has a `dtype` and a `shape`.

    With a `precision` of "int16" or "int8", large products with constant weights are done in integers.
    """
    with new_scope(outermost=True, precision=precision) as scope:
        arguments = {name: Value(each.dtype, tuple(each.shape), scope=scope) for name, each in inputs.items()}
        results = {
            name: asarray(x).value for name, x in function({name: Array(x) for name, x in arguments.items()}).items()
        }
        return Graph(arguments, results, Block.of(scope, list(arguments.values()), list(results.values())))


def build(
    function: Callable[[dict[str, Array]], Mapping[str, Any]],
    inputs: Mapping[str, Layout],
    precision: str | None = None,
    **fields: Any,
) -> Program:
    """For a planner. `fields` are those of a program, such as its target."""
    return trace(function, inputs, precision).add_to(Program.taking(inputs, **fields))


def _work(block: Block) -> Work:
    parts = [Work()]
    for node in block.nodes:
        operator = node.operator
        count = recorded(operator.multiply_adds(*node.inputs))
        if isinstance(operator, Cond):
            parts.append(max(map(_work, operator.blocks), key=sum))
        elif isinstance(operator, Loop):
            parts.append(Work(*[amount * max(1, recorded(operator.rows)) for amount in _work(operator.body)]))
        elif count:
            parts.append(Work(count, nodes=1) if isinstance(operator, Product) else Work(recurrences=count, nodes=1))
        elif not isinstance(operator, View | Reshape):
            parts.append(Work(elements=max(recorded(value.size) for value in (*node.inputs, *node.outputs)), nodes=1))
    return Work(*map(sum, zip(*parts, strict=True)))

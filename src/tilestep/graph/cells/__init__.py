"""A cell's call as part of a graph: a gated layer's node, or else a scan of its step."""

from tilestep.graph.cells.functions import recurrence, recurrent

__all__ = ["recurrence", "recurrent"]

"""TODO(rename): delete this module once nothing imports it."""

from lucebox.engine.graph import Graph
from lucebox.engine.program import Program

SplitProgram = Program


def only_pass(graph: Graph, pass_index: int) -> Graph:
    return graph.subgraph([pass_index])

"""TODO(rename): delete this module once nothing imports it."""

from lucebox.engine.graph import Graph


def only_pass(graph: Graph, pass_index: int) -> Graph:
    return graph.subgraph([pass_index])

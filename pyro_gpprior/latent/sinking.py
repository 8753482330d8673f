"""A graph rewritten so that ``exp(effect)[group]`` is ``exp(effect[group])``.

As first written, a group's rows share one predictor, and so would all be one row of the likelihood.
"""

import math
from collections.abc import Collection, Iterator

import torch

from ..compiler.degrees import degrees
from ..compiler.graph import Graph, Node, Value, name_of

_GATHERS = "index", "index_select", "gather"


def with_links_after_gathers(graph: Graph, sources: Collection[Value]) -> Graph:
    """The same function, which spreads what is affine in the ``sources`` before any link."""
    found, nodes = degrees(graph, sources), list[Node]()
    links = {
        result: node
        for node in graph.nodes
        if (result := node.results[0]) and found.get(result, 0) > 1
        if torch.Tag.pointwise in node.op.tags and len(node.results) == 1
    }
    for node in graph.nodes:
        is_early = name_of(node.op) in _GATHERS and node.args[0] in links
        is_early = is_early and math.prod(node.results[0].shape) > math.prod(node.args[0].shape)  # type: ignore[union-attr]
        nodes += _gathered_first(node, links) if is_early else [node]
    return Graph(graph.inputs, nodes, graph.outputs, graph.guards).giving(graph.outputs)


def _gathered_first(gather: Node, links: dict[Value, Node]) -> Iterator[Node]:
    """``links`` has the entrywise operations, in order, by their results."""
    (whole, *places), (result,) = gather.args, gather.results
    assert result is not None
    moved, chain = {whole: result}, []
    for value, node in reversed(links.items()):
        if value in moved:
            chain.append(node)
            moved = {v: Value(result.shape, v.dtype) for v in node.operands if v.shape} | moved
    for value in (value for value in moved if value not in links):
        wide = Value(whole.shape, value.dtype)
        yield Node(torch.ops.aten.expand.default, (value, list(whole.shape)), {}, (wide,))
        yield gather._replace(args=(wide, *places), results=(moved[value],))
    for node in reversed(chain):
        args = (moved.get(one, one) if isinstance(one, Value) else one for one in node.args)
        yield node._replace(args=tuple(args), results=(moved[node.results[0]],))

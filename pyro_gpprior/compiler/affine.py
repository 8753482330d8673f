"""Which of a graph's values are affine in some inputs: a proof, where probes could miss a kink."""

import math
from collections.abc import Collection

from .graph import Graph, Node, Value, name_of, values_in

_SUMS = {"add", "sub", "rsub", "neg", "_to_copy", "to", "reshape", "expand", "squeeze", "unsqueeze"}
# Affine in all but the argument at this position.
_EXCEPT = {"div": 1, "where": 0}


def dependants(graph: Graph, variables: Collection[Value]) -> dict[Value, bool]:
    """Each value that depends on the ``variables``, and whether it is affine, entry by entry."""
    found = dict.fromkeys(variables, True)
    for node in graph.nodes:
        if any(value in found for value in node.operands):
            found |= {result: _is_affine(node, result, found) for result in node.results if result}
    return found


def _is_affine(node: Node, result: Value, found: dict[Value, bool]) -> bool:
    name, moving = name_of(node.op), [value for value in node.operands if value in found]
    # Without broadcasting, each entry keeps its place in the order.
    is_by_entry = all(found[v] and math.prod(v.shape) == math.prod(result.shape) for v in moving)
    if not is_by_entry or not result.dtype.is_floating_point or node.kwargs.get("rounding_mode"):
        return False
    if name in _EXCEPT:
        return not any(value in found for value in values_in([node.args[_EXCEPT[name]]]))
    return name in _SUMS or (name == "mul" and len(moving) == 1)

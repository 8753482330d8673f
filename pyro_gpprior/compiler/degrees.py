"""Which of a graph's values are polynomials in some inputs: a proof, where probes miss a kink."""

import math
from collections.abc import Collection

from .graph import Graph, Node, Value, all_of, name_of

RESHAPES = {"reshape", "squeeze", "unsqueeze", "_to_copy", "to"}
# Linear in all their real operands together.
SUMS = RESHAPES | {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "where", "masked_fill", "copy"),
    *("expand", "permute", "transpose", "t", "flip", "roll", "repeat", "constant_pad_nd"),
    *("select", "slice", "index", "index_select", "gather", "take", "embedding", "diagonal"),
    *("cat", "stack", "split", "split_with_sizes", "unbind", "diag_embed", "tril", "triu"),
    *("index_put", "index_add", "scatter_add", "slice_scatter", "select_scatter"),
    *("masked_select", "masked_scatter", "avg_pool2d", "_adaptive_avg_pool2d"),
}
# Linear in the operand at each of these positions, while the others stay fixed.
_PRODUCTS = {
    **dict.fromkeys(("mul", "mm", "bmm", "mv", "dot", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "addmv", "addcmul"), (1, 2)),
    **dict.fromkeys(("div", "cholesky_solve"), (0,)),
    **dict.fromkeys(("linalg_solve_triangular", "_linalg_solve_ex"), (1,)),
}
# The position of a term that a product is added to.
_ADDENDS = {"addmm": 0, "addmv": 0, "addcmul": 0, "convolution": 2}


def degrees(graph: Graph, variables: Collection[Value]) -> dict[Value, float]:
    """Each value that depends on the graph's inputs, with its degree in the ``variables``.

    It is infinite for a value that is no polynomial. Where another input chooses among a value's
    entries, that counts as none either, so an affine value always reads the same entries.
    """
    found = {value: float(value in variables) for value in graph.inputs}
    for node in graph.nodes:
        degree = _degree(node, found) if any(map(found.get, node.operands)) else 0.0
        for result in filter(None, node.results):
            found[result] = degree if result.dtype.is_floating_point or not degree else math.inf
    return found


def _degree(node: Node, found: dict[Value, float]) -> float:
    name, moving = name_of(node.op), [value for value in node.operands if value in found]
    if node.kwargs.get("rounding_mode") or not all(v.dtype.is_floating_point for v in moving):
        return math.inf
    if name in SUMS:
        return max(found[value] for value in moving)
    each = [max([0.0, *(found.get(v, 0.0) for v in all_of(Value, [one]))]) for one in node.args]
    if name == "pow" and isinstance(node.args[1], int | float) and node.args[1] == 2:
        return 2 * each[0]
    factors, addend = _PRODUCTS.get(name, ()), _ADDENDS.get(name)
    if not factors or any(one for i, one in enumerate(each) if i not in (*factors, addend)):
        return math.inf
    return max(sum(each[i] for i in factors), 0.0 if addend is None else each[addend])

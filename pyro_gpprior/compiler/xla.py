"""A graph as a JAX function. Only a sampler that has found JAX imports this."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch._decomp import decomposition_table

from .domains import DOMAINS
from .graph import CannotLower, Graph, Node, Value, name_of, returns_several, with_each
from .rules import RULES, dtype_of
from .tracing import Untraceable, trace

# A larger constant is passed as an argument, or XLA would spend its time on folding it.
_LARGEST_LITERAL = 64
# A mask must stay known, as it decides a shape. A known index is simplified.
_LARGEST_LITERALS = {torch.bool: math.inf, torch.int64: 2**16}
# The result's shape is all that these need.
_BY_SHAPE: dict[str, Any] = dict.fromkeys(("reshape", "squeeze", "unsqueeze"), jnp.reshape)
_BY_SHAPE |= dict.fromkeys(("expand", "copy", "fill"), jnp.broadcast_to)


def large_constants(graph: Graph) -> list[Value]:
    """Those that :func:`evaluate` may be given."""
    sizes = ((v, v.constant.numel()) for v in graph.constants if v.constant is not None)
    return [v for v, size in sizes if size > _LARGEST_LITERALS.get(v.dtype, _LARGEST_LITERAL)]


def evaluate(
    graph: Graph, given: dict[Value, Array], within: Sequence[Any] = ()
) -> tuple[list[Array], Any]:
    """The outputs, and whether the guards hold and every operation is within its domain.

    ``given`` has the inputs and any large constants. ``within`` has the operations whose
    decomposition this graph is.
    """
    known: dict[Value, Any] = {v: _broadcast(a, v) for v, a in given.items()}

    def array(value: Value) -> Any:
        if value not in known and value.constant is not None:
            is_real = value.dtype.is_floating_point
            known[value] = _broadcast((value.constant if is_real else value.tensor).numpy(), value)
        return known[value]

    read, holds = partial(with_each, Value, array), list[Any]()
    for node in graph.nodes:
        results = _apply(node, read, within, holds)
        for value, result in zip(node.results, results, strict=True):
            if value is not None and torch.Size(value.shape).numel():
                if jnp.shape(result) != value.shape:
                    raise CannotLower(name_of(node.op))
                known[value] = _cast(result, dtype_of(value.dtype))
    holds += read([guard.holds for guard in graph.guards])
    return read(graph.outputs), reduce(operator.and_, (h for h in holds if h is not True), True)


def _broadcast(array: Any, value: Value) -> Any:
    return array if array.shape == value.shape else jnp.broadcast_to(array, value.shape)


def _apply(node: Node, read: Any, within: Sequence[Any], holds: list[Any]) -> Sequence[Any]:
    """The results. What must be true for them to be right is added to ``holds``."""
    name = name_of(node.op)
    if name in _BY_SHAPE and node.results[0]:
        return [_BY_SHAPE[name](read(node.args[name in ("copy", "fill")]), node.results[0].shape)]
    is_aten = node.op.namespace != "prims"
    args, kwargs = read((node.args, node.kwargs))
    # The two libraries promote types differently.
    if is_aten and (dtype := _common_dtype(node)) and dtype.is_floating_point:
        first = {"where": 1, "masked_fill": 2}.get(name, 0)
        args[first:] = [_cast(one, dtype_of(dtype)) for one in args[first:]]
    try:
        holds.append(DOMAINS[name](*args, **kwargs) if is_aten and name in DOMAINS else True)
        if is_aten and name in RULES:
            results = RULES[name](*args, **kwargs)
            return results if returns_several(node.op) else [results]
    except Exception as error:  # An overload or an option that the rule does not take.
        raise CannotLower(name) from error
    results, inner = _decomposed(node, read, within)
    holds.append(inner)
    return results


def _common_dtype(node: Node) -> torch.dtype | None:
    """That in which ATen computes an elementwise operation."""
    if name_of(node.op) in ("eq", "ne", "lt", "le", "gt", "ge"):
        like = with_each(Value, lambda v: torch.empty(v.shape and 0, dtype=v.dtype), node.args)
        return torch.result_type(*like)
    result = node.results[0]
    return result.dtype if result and torch.Tag.pointwise in node.op.tags else None


def _cast(item: Any, dtype: Any) -> Any:
    if getattr(item, "dtype", dtype) == dtype:
        return item
    # XLA makes a choice of a product with a converted flag, and zero times NaN is then zero.
    return (jnp.where(item, 1, 0) if item.dtype == bool else item).astype(dtype)


def _decomposed(node: Node, read: Any, within: Sequence[Any]) -> tuple[list[Array], Any]:
    """Through PyTorch's own definition of the operation by simpler ones."""
    definition = getattr(node.op, "impl_aten", None) or decomposition_table.get(node.op)
    if definition is None or node.op in within or node.is_random:
        raise CannotLower(name_of(node.op))
    variables = [v for v in dict.fromkeys(node.operands) if v.constant is None]

    def run(*examples: Tensor) -> list[Tensor]:
        given = {v: v.tensor for v in node.operands if v.constant is not None}
        given |= zip(variables, examples, strict=True)
        args, kwargs = with_each(Value, given.get, node[1:3])
        result = definition(*args, **kwargs)
        results = result if returns_several(node.op) else [result]
        return [torch.zeros(()) if one is None else one for one in results]

    try:
        inner = trace(run, *(torch.zeros(v.shape, dtype=v.dtype) for v in variables))
    except (Untraceable, RuntimeError, TypeError) as error:
        raise CannotLower(name_of(node.op)) from error
    given = dict(zip(inner.inputs, read(variables), strict=True))
    if inner.guards:
        raise CannotLower(name_of(node.op))
    return evaluate(inner, given, [*within, node.op])

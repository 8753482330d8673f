"""A graph as a JAX function. Only a sampler that has found JAX imports this."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch._decomp import decomposition_table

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
) -> tuple[list[Array], Array]:
    """The outputs, and whether the guards hold. ``given`` has the inputs and any large constants.

    ``within`` has the operations whose decomposition this graph is.
    """
    known: dict[Value, Any] = {v: _broadcast(a, v) for v, a in given.items()}

    def array(value: Value) -> Any:
        if value not in known and value.constant is not None:
            is_real = value.dtype.is_floating_point
            known[value] = _broadcast((value.constant if is_real else value.tensor).numpy(), value)
        return known[value]

    read = partial(with_each, Value, array)
    for node in graph.nodes:
        results = _apply(node, read, within)
        for value, result in zip(node.results, results, strict=True):
            if value is not None and torch.Size(value.shape).numel():
                if jnp.shape(result) != value.shape:
                    raise CannotLower(name_of(node.op))
                dtype = dtype_of(value.dtype)
                known[value] = result if result.dtype == dtype else result.astype(dtype)
    holds = reduce(jnp.logical_and, read([guard.holds for guard in graph.guards]), jnp.array(True))
    return read(graph.outputs), holds


def _broadcast(array: Any, value: Value) -> Any:
    return array if array.shape == value.shape else jnp.broadcast_to(array, value.shape)


def _apply(node: Node, read: Any, within: Sequence[Any]) -> Sequence[Any]:
    name = name_of(node.op)
    if name in _BY_SHAPE and node.results[0]:
        return [_BY_SHAPE[name](read(node.args[name in ("copy", "fill")]), node.results[0].shape)]
    if name not in RULES or node.op.namespace == "prims":
        return _decomposed(node, read, within)
    args, kwargs = read((node.args, node.kwargs))
    result = node.results[0]
    if result and result.dtype.is_floating_point and torch.Tag.pointwise in node.op.tags:
        # The two libraries promote types differently.
        dtype, first = dtype_of(result.dtype), {"where": 1, "masked_fill": 2}.get(name, 0)
        args[first:] = [_cast(one, dtype) for one in args[first:]]
    try:
        results = RULES[name](*args, **kwargs)
    except Exception as error:  # An overload or an option that the rule does not take.
        raise CannotLower(name) from error
    return results if returns_several(node.op) else [results]


def _cast(item: Any, dtype: Any) -> Any:
    return item.astype(dtype) if getattr(item, "dtype", dtype) != dtype else item


def _decomposed(node: Node, read: Any, within: Sequence[Any]) -> Sequence[Any]:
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
    return evaluate(inner, given, [*within, node.op])[0]

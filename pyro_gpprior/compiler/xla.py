"""A graph as a JAX function. Only a sampler that has found JAX imports this."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch._decomp import decomposition_table

from .graph import Graph, Node, Value, name_of, returns_several
from .rules import RULES, dtype_of
from .tracing import Untraceable, trace

# A larger constant is passed as an argument, or XLA would spend its time on folding it.
_LARGEST_LITERAL = 64


class CannotLower(Exception):
    """The message is the operation's name."""


def large_constants(graph: Graph) -> list[Value]:
    """Those that :func:`evaluate` may be given. A mask must stay known, as it decides a shape."""
    tensors = ((value, value.constant) for value in graph.constants if value.dtype != torch.bool)
    return [value for value, t in tensors if t is not None and t.numel() > _LARGEST_LITERAL]


def evaluate(
    graph: Graph, given: dict[Value, Array], within: Sequence[Any] = ()
) -> tuple[list[Array], Array]:
    """The outputs, and whether the guards hold. ``given`` has the inputs and any large constants.

    ``within`` has the operations whose decomposition this graph is.
    """
    known: dict[Value, Any] = {v: _broadcast(a, v) for v, a in given.items()}

    def read(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [read(one) for one in item]
        if not isinstance(item, Value):
            return item
        if item not in known and item.constant is not None:
            is_mask = item.dtype == torch.bool
            array = (item.constant.expand(item.shape) if is_mask else item.constant).numpy()
            known[item] = _broadcast(array, item)
        return known[item]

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
    if name not in RULES or node.op.namespace == "prims":
        return _decomposed(node, read, within)
    args, kwargs = read(node.args), {key: read(item) for key, item in node.kwargs.items()}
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
        def example(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [example(one) for one in item]
            if not isinstance(item, Value):
                return item
            if item.constant is None:
                return examples[variables.index(item)]
            return item.constant.expand(item.shape)

        result = definition(*example(node.args), **{k: example(v) for k, v in node.kwargs.items()})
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

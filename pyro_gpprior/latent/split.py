"""Where a model's graph stops being linear in its Gaussian latents: its linear predictors."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from ..compiler.degrees import RESHAPES, SUMS, degrees
from ..compiler.graph import Graph, Node, Value, name_of

_ADDITIONS = ("add", "sub", "rsub")


@dataclass(frozen=True)
class Split:
    """The log-likelihood is the sum of the ``terms``, each times its factor.

    The Gaussian latents reach those only through the ``predictors``, which are affine in them.
    """

    degrees: dict[Value, float]
    terms: Sequence[tuple[Value, float]]
    predictors: Sequence[Value]

    @classmethod
    def of(
        cls,
        graph: Graph,
        sources: Collection[Value],
        densities: Sequence[Value],
        is_spread: bool = False,
    ) -> "Split":
        """``sources`` are the graph's Gaussian inputs, and ``densities`` its log-likelihoods.

        A long predictor may meet a few constants in each row, as it does an ordinal's cutpoints.
        If it ``is_spread``, each of those results counts as a predictor.
        """
        found = degrees(graph, sources)
        makers = {result: node for node in graph.nodes for result in node.results if result}
        terms = [term for value in densities for term in _summands(value, 1.0, makers, found)]
        nodes = graph.between(graph.inputs, [value for value, _ in terms]).nodes
        read = [
            v for n in nodes if any(found.get(r, 0) > 1 for r in n.results if r) for v in n.operands
        ]
        frontier = [v for v in (*read, *(value for value, _ in terms)) if found.get(v) == 1]
        return cls(found, terms, _fewest(frontier, nodes, makers, found, is_spread))

    @property
    def size(self) -> int:
        return sum(map(_size, self.predictors))

    @property
    def is_conjugate(self) -> bool:
        """Whether the log-likelihood is quadratic."""
        return all(self.degrees.get(value, 0) <= 2 for value, _ in self.terms)

    def moves(self, values: Collection[Value]) -> bool:
        """Whether any of these depends on a Gaussian latent."""
        return any(map(self.degrees.get, values))


def scaled_sources(linear: Graph, sources: Collection[Value]) -> set[Value]:
    """Those of an affine graph's inputs whose coefficients depend on its other inputs."""
    reached: dict[Value, set[Value]] = {v: {v} & set(sources) for v in linear.inputs}
    scaled: set[Value] = set()
    for node in linear.nodes:
        operands = [reached[value] for value in node.operands if value in reached]
        own = set().union(*operands)
        scaled |= own if name_of(node.op) not in SUMS and not all(operands) else set()
        reached |= {result: own for result in node.results if result}
    return scaled


def _summands(
    value: Value, factor: float, makers: dict[Value, Node], found: dict[Value, float]
) -> Iterator[tuple[Value, float]]:
    """What a total was summed from, since a factor may have added its rows up already."""
    node, parts = makers.get(value), list[tuple[Value, float]]()
    name = name_of(node.op) if node and found.get(value) and not node.kwargs.get("alpha") else ""
    operands = list(node.operands) if node else []
    if name in ("sum", "mean", *RESHAPES):
        share = _size(value) / _size(operands[0]) if name == "mean" else 1.0
        parts = [(operands[0], factor * share)]
    elif name in ("add", "sub") and len(operands) == 2:
        signs = 1, 1 if name == "add" else -1
        pairs = zip(operands, signs, strict=True)
        parts = [(one, factor * sign * _size(value) / _size(one)) for one, sign in pairs]
    elif node and name in ("neg", "mul", "div") and (number := _number(node)) is not None:
        parts = [(next(v for v in operands if v in found), factor * number)]
    below = [term for part in parts for term in _summands(*part, makers, found)]
    is_finer = any(found.get(one) and _size(one) > _size(value) for one, _ in below)
    yield from below if is_finer else [(value, factor)]


def _number(node: Node) -> float | None:
    """What it multiplies its one variable by, if that is a constant."""
    if name_of(node.op) == "neg":
        return -1.0
    for one in node.args[name_of(node.op) == "div" :]:
        one = one.constant if isinstance(one, Value) and not one.shape else one
        if isinstance(one, int | float | torch.Tensor) and one and not node.kwargs:
            return float(one) ** (-1 if name_of(node.op) == "div" else 1)
    return None


def _fewest(
    frontier: Sequence[Value],
    nodes: Sequence[Node],
    makers: dict[Value, Node],
    found: dict[Value, float],
    is_spread: bool,
) -> list[Value]:
    """Affine values that are made entry by entry from one other need only that one."""
    chains: dict[Value, list[Value]] = {}
    for node in (
        node for node in nodes if found.get(node.results[0] or Value((), torch.bool)) == 1
    ):
        result, operands = node.results[0], [v for v in node.operands if found.get(v)]
        assert result is not None
        is_entrywise = torch.Tag.pointwise in node.op.tags or name_of(node.op) in RESHAPES
        is_long = not is_spread and len(operands) == 1 and _size(operands[0]) ** 2 > _size(result)
        is_entrywise &= is_long or all(_size(one) == _size(result) for one in operands)
        spreads_rows = name_of(node.op) == "mm" and operands == [node.args[0]]
        if is_entrywise or (
            spreads_rows and operands[0].shape[0] > result.shape[1] > operands[0].shape[1]
        ):
            chains[result] = [*_common([chains.get(one, [one]) for one in operands]), result]
    by_origin: dict[Value, list[list[Value]]] = {}
    for chain in (chains.get(value, [value]) for value in frontier):
        by_origin.setdefault(chain[0], []).append(chain)
    return [_last_in_own_units(_common(group), makers, found) for group in by_origin.values()]


def _last_in_own_units(
    chain: Sequence[Value], makers: dict[Value, Node], found: dict[Value, float]
) -> Value:
    """A finished sum that a hyperparameter then scales, as the noise does, is the predictor."""
    is_sum = False
    for before, value in zip([None, *chain], chain, strict=False):
        name = name_of(makers[value].op) if value in makers else ""
        is_scaled = name in ("mul", "div") and 0 in map(found.get, makers[value].operands)
        if before and (_size(value) > _size(before) or (is_sum and is_scaled)):
            return before
        is_sum |= name in _ADDITIONS
    return chain[-1]


def _common(chains: Sequence[list[Value]]) -> list[Value]:
    steps = takewhile(lambda step: len(set(step)) == 1, zip(*chains, strict=False))
    return [step[0] for step in steps]


def _size(value: Value) -> int:
    return math.prod(value.shape)

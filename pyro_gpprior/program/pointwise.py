"""The proof that each value that is read from a model takes a layer's result at one row at most.

A mean over the draws then depends only on the layer's marginals, which need no prior network.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from .._util.pyro_compat import validation
from .._util.random import trial
from ..compiler.graph import Graph, Node, Value, all_of, name_of, with_each
from ..compiler.tracing import Untraceable, trace
from ..network.cosine_sum import is_transformed
from ..nn.events import Layer, LayerEvaluated, ZeroResults
from .arguments import Arguments
from .replay import Replay
from .splitting import Reader

logger = logging.getLogger("pyro_gpprior")

# An entry's label is the row that it reads, or one of these.
_NONE, _SEVERAL = -1, 2**62
# Besides those that PyTorch tags so.
_ELEMENTWISE = {
    *("to", "_to_copy", "copy", "rsub", "masked_fill", "softplus", "log_sigmoid_forward"),
    *("normal", "poisson", "bernoulli", "binomial", "_standard_gamma"),
    "binary_cross_entropy_with_logits",
}
# These only move the entries of their first argument.
_MOVES = {
    *("reshape", "squeeze", "unsqueeze", "expand", "permute", "transpose", "t", "select", "slice"),
    *("index", "index_select", "gather", "cat", "stack", "split", "split_with_sizes", "unbind"),
}
# These mix entries only along the axes that their second argument names.
_ALONG = {"sum", "mean", "prod", "amax", "logsumexp", "cumsum", "_softmax", "_log_softmax"}


def pointwise(replay: Replay, data: Arguments, read: Reader) -> Replay:
    """With the pointwise basis under each layer whose rows ``read`` does not join."""
    if all(basis.pointwise is basis for basis in replay.bases.values()):
        return replay
    try:
        layers = _read_by_row(replay, data, read)
    except Exception as error:  # If the fault is the model's own, its plain runs will raise it.
        logger.info("The layers are drawn as whole functions: %r", error)
        return replay
    samples, bases = dict(replay.samples), dict(replay.bases)
    for layer in layers:
        basis, site = bases[layer.name], layer.sites["output_weight"][-1]
        samples[site] = basis.pointwise_weights(layer.network, samples[site])
        bases[layer.name] = basis.pointwise
    return replace(replay, samples=samples, bases=bases)


class _Unknown(ZeroResults):
    """Gives random results, which a trace follows as it does its inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[list[Tensor]] = []
        self.arguments: list[Tensor] = []

    def on_evaluated(self, event: LayerEvaluated) -> None:
        if is_transformed(event.x) or (event.x.requires_grad and torch.is_grad_enabled()):
            raise Untraceable("takes a derivative of a layer")
        self.results.append([torch.rand_like(part) for part in self.zeros(event)])
        event.parts = [part.clone() for part in self.results[-1]]  # The model may write to them.
        index = [event.groups.index] if event.groups else []
        self.arguments += [one.clone() for one in (event.x, *event.setting.values.values(), *index)]
        self.evaluated.append(event)


def _read_by_row(replay: Replay, data: Arguments, read: Reader) -> list[Layer]:
    first, layers = {k: v[0].clone() for k, v in replay.samples.items()}, _Unknown()

    def run(*draw: Tensor) -> list[Tensor]:
        values = read(replay.run(data, 0, dict(zip(first, draw, strict=True)), layers))
        results = (part for parts in layers.results for part in parts)
        return [*results, *layers.arguments, *values.values()]

    with trial(), validation(False):
        graph = trace(run, *first.values())
    # The package's own are checks, which raise. After any other, another draw may join the rows.
    for guard in graph.guards:
        if not Path(guard.file).is_relative_to(Path(__file__).parents[1]):
            raise Untraceable(f"branches on a latent ({guard.place})")
    inputs, outputs = dict(zip(first, graph.inputs, strict=True)), iter(graph.outputs)
    results = [[next(outputs) for _ in parts] for parts in layers.results]
    arguments, wanted = [next(outputs) for _ in layers.arguments], list(outputs)
    calls = Counter(event.layer.name for event in layers.evaluated)
    found = []
    for event, parts in zip(layers.evaluated, results, strict=True):
        layer, (site, *others) = event.layer, event.layer.sites["output_weight"]
        if layer.name not in replay.bases or calls[layer.name] > 1 or others or site not in inputs:
            continue
        shape = torch.Size(
            (*parts[0].shape[:-1], 1) if layer.network.output_dim else parts[0].shape
        )
        rows = torch.arange(shape.numel(), device=event.x.device).view(shape)
        known = dict.fromkeys(parts, rows) | {inputs[site]: rows.new_tensor(_SEVERAL)}
        labels = _labels(graph, known)
        is_joined = any((labels[one] == _SEVERAL).any() for one in wanted if one in labels)
        if not is_joined and labels.keys().isdisjoint(arguments):
            found.append(layer)
    return found


def _labels(graph: Graph, known: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    """Those of all the values that depend on the ``known`` ones."""
    labels = {value: label.expand(value.shape) for value, label in known.items()}
    for node in graph.nodes:
        if own := [labels[value] for value in node.operands if value in labels]:
            found = _of_results(node, own, labels)
            for index, result in enumerate(node.results):
                if result:
                    labels[result] = _shaped(found[index % len(found)], result.shape)
    return labels


def _of_results(node: Node, own: Sequence[Tensor], labels: Mapping[Value, Tensor]) -> list[Tensor]:
    name, (first, *others) = name_of(node.op), node.args
    if torch.Tag.pointwise in node.op.tags or name in _ELEMENTWISE:
        return [_merged(torch.stack(torch.broadcast_tensors(*own)), 0)[0] if own[1:] else own[0]]
    if name in _MOVES and all(one.constant is not None for one in all_of(Value, others)):
        none = own[0].new_tensor(_NONE)
        first = with_each(Value, lambda one: labels.get(one, none.expand(one.shape)), first)
        others = with_each(Value, lambda one: one.tensor, others)
        return all_of(Tensor, [node.op(first, *others, **node.kwargs)])
    if name == "multinomial":
        return [_merged(own[0], -1)]
    if name in _ALONG and others:
        return [_merged(own[0], others[0])]
    return [_merged(torch.cat([one.flatten() for one in own]), 0)[0]]


def _merged(labels: Tensor, axes: int | Iterable[int] | None) -> Tensor:
    along = (axes,) if isinstance(axes, int) else tuple(axes or ())
    high = labels.amax(along, keepdim=True)
    is_mixed = ((labels != high) & (labels != _NONE)).any(along or None, keepdim=True)
    return high.masked_fill(is_mixed, _SEVERAL)


def _shaped(labels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A reduction may have dropped its axes, and any other operation may have broadcast."""
    return labels.reshape(shape) if labels.ndim > len(shape) else labels.expand(shape)

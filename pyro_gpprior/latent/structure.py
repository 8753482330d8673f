"""Found once from a model's graph: which of its latents are Gaussian, and what reads them."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..compiler.graph import Graph, Guard, Value
from ..compiler.tracing import OUTLIVING, Untraceable, trace
from ..network.bases import HIDDEN_SITES
from ..nn.events import LayerEvaluated
from ..program.arguments import Arguments
from .joint import FEW_VALUES, Call, Joint, Stochastic, Unsuited
from .sinking import with_links_after_gathers
from .split import Split

# The key of a call's inputs, beside those of its hyperparameters and hidden weights.
X = ""
# What these read of a latent is a check, and never changes the model.
_LIBRARIES = Path(pyro.__file__).parent, Path(__file__).parents[1]


@dataclass(frozen=True, eq=False)
class Structure:
    """A joint density on some rows, as a graph in float64.

    Its inputs are theta's parts and then the sources: the result of each of the ``calls``, and
    each effect's white noise. The other fields name its outputs.
    """

    joint: Joint
    data: Arguments
    calls: Sequence[Call]
    graph: Graph
    device: torch.device
    log_prior: Value
    log_likelihoods: Sequence[Value]
    values: Mapping[str, Value]
    inputs: Sequence[Mapping[str, Value]]

    @classmethod
    def of(cls, joint: Joint, data: Arguments) -> "Structure":
        calls, effects = joint.calls(joint.start, data), joint.no_effects()
        results = [call.event.x.new_zeros(call.rows, call.size) for call in calls]
        white = list(effects.values())
        latents, shapes = joint.split(joint.start)[0].clone(), list[Any]()

        def outputs(*_: Tensor) -> list[Tensor]:
            run = joint.run(data, latents, effects, joint.giving(calls, results))
            inputs = [
                _inputs(event, name in joint.wide)
                for event in run.evaluated
                if (name := event.layer.name) in joint.layers
                for _ in Call.all_of(event, joint.plates(name))
            ]
            tree = [run.log_prior, [*run.log_likelihoods.values()], run.values, inputs]
            flat, shape = tree_flatten(tree)
            shapes.append(shape)
            return flat

        try:
            # A layer does not check what has a gradient, as inference may try wild values.
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                sources = (one.requires_grad_() for one in (*results, *white))
                graph = trace(outputs, latents.requires_grad_(), *joint.leaves, *sources)
        except Untraceable as error:
            raise (Stochastic if str(error) == OUTLIVING else Unsuited)(f"it {error}") from error
        if any(node.is_random for node in graph.nodes):
            raise Stochastic("it draws random numbers outside pyro.sample")
        device = max([data.inputs, *results, *white], key=lambda one: not one.is_cpu).device
        graph = graph.in_float64(device)
        graph = with_links_after_gathers(graph, graph.inputs[1 + len(joint.leaves) :])
        return cls(joint, data, calls, graph, device, *tree_unflatten(graph.outputs, shapes[0]))

    @cached_property
    def sources(self) -> Sequence[Value]:
        return self.graph.inputs[1 + len(self.joint.leaves) :]

    @cached_property
    def names(self) -> list[str]:
        """The layer or the site of each source."""
        return [*(call.layer for call in self.calls), *self.joint.effects]

    @cached_property
    def guards(self) -> list[Guard]:
        """Where the user's own code branches on a latent."""
        return [
            guard
            for guard in self.graph.guards
            if not any(map(Path(guard.file).is_relative_to, _LIBRARIES))
        ]

    def split(self, names: Collection[str] | None = None, is_spread: bool = False) -> Split | None:
        """For these layers and effects. ``None`` if they reach a prior or a layer's inputs."""
        pairs = zip(self.sources, self.names, strict=True)
        sources = [value for value, name in pairs if names is None or name in names]
        split = Split.of(self.graph, sources, self.log_likelihoods, is_spread)
        return None if split.moves([self.log_prior, *tree_leaves(self.inputs)]) else split

    def feeding_layers(self) -> list[str]:
        return [name for name in self.joint.layers if self.split([name]) is None]

    def best_effects(self, few: float = FEW_VALUES, is_spread: bool = True) -> list[str]:
        """Those that join the layers' predictors, or that are too many to be hyperparameters.

        An effect that adds predictors of its own, as a scale's logarithm or a factor before a
        layer does, is known better among the hyperparameters if it has ``few`` values.
        """
        chosen, sites = list(self.joint.layers), self.joint.program.run.sites
        before, everything = self.split(chosen, is_spread), self.split(None, is_spread)
        assert before is not None
        is_masked = any(sites[name]["mask"] is not None for name in self.joint.effects)
        if (
            everything
            and not is_masked
            and (everything.is_conjugate or everything.size == before.size)
        ):
            return list(self.joint.effects)
        for name in self.joint.effects:
            if (after := self.split([*chosen, name], is_spread)) is None:
                continue
            if sites[name]["mask"] is not None:
                is_taken = not (self.split([name]) or after).size
            else:
                is_first = not before.size and after.size > 1
                # Factors that are broadcast against each other are fewer than their products.
                is_joined = after.size <= before.size and len(after.predictors) <= len(
                    before.predictors
                )
                is_taken = is_joined or after.is_conjugate or is_first
                is_taken |= sites[name]["value"].numel() > few
            chosen, before = ([*chosen, name], after) if is_taken else (chosen, before)
        return chosen[len(self.joint.layers) :]

    def with_effects(self, effects: Sequence[str]) -> "Structure":
        is_same = list(effects) == list(self.joint.effects)
        return self if is_same else self.of(replace(self.joint, effects=effects), self.data)


def _inputs(event: LayerEvaluated, is_wide: bool) -> dict[str, Tensor]:
    network, values = event.layer.network, event.setting.values
    hidden = {k: event.weights[k] for k in HIDDEN_SITES if k in network.shapes and not is_wide}
    return {X: event.x, **{name: values[name] for name in network.architecture.defaults}, **hidden}

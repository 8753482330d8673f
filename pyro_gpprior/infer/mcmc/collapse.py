"""Layers in the mean of Gaussian rows, whose output weights the sampler never has to see."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import Normal

from ...compiler.affine import dependants
from ...compiler.graph import Graph
from ...compiler.tracing import trace
from ...network.weights import Quadratic
from ...nn.events import LayerEvaluated
from ...program.sites import Site, is_observation
from ...program.summary import Program
from ..laplace.linearised import OutputWeights
from .centring import is_whole, without_events
from .coordinates import Score, Values
from .gaussian import Term, draw_weights, grouped_posterior, log_evidence

# In multiplications a step. Whitening serves as well as this while the features stay the same.
_MOST_WORK, _MOST_WORK_FOR_FIXED_FEATURES = 3e10, 3e7
# What these read of a latent is a check, and never changes the model.
_LIBRARIES = Path(pyro.__file__).parent, Path(__file__).parents[2]


@dataclass(frozen=True)
class Collapse:
    """The mean at ``site`` is affine in the ``used`` results, which reach the density no other way.

    ``zeros`` has all the results of their layers, by name and turn.
    """

    site: str
    weights: OutputWeights
    zeros: Mapping[Any, Tensor]
    used: Sequence[Any]

    @classmethod
    def find(cls, program: Program, free: Values) -> "Collapse | None":
        """Proved from the model's graph, at the coordinates ``free``."""
        observed = program.run.where(is_observation) if program.summary.evaluated else {}
        for name, site in observed.items():
            fn, value = without_events(site["fn"]), site["value"]
            is_plain = type(fn) in (Normal, pyro.distributions.Normal) and is_whole(site)
            if (
                is_plain
                and torch.is_tensor(value)
                and fn.batch_shape == value.shape == (value.numel(),)
            ):
                try:
                    if found := cls._at(name, program, free):
                        return found
                except Exception:  # Whatever stops a trace stops the proof.
                    return None
        return None

    @classmethod
    def _at(cls, site: str, program: Program, free: Values) -> "Collapse | None":
        run, rows = program.run, len(program.run.sites[site]["value"])
        with torch.no_grad():
            results = results_of(Score(free).run(program))
        everything, given = OutputWeights(run, program.summary.evaluated), {**free, **results}
        graph = _graph_of_mean(program, site, given, everything.sites)
        is_own = (
            not any(map(Path(guard.file).is_relative_to, _LIBRARIES)) for guard in graph.guards
        )
        if any(is_own) or any(node.is_random for node in graph.nodes):
            return None
        inputs, (mean, *others) = dict(zip(given, graph.inputs, strict=True)), graph.outputs
        layers, used, size = list[str](), list[Any](), 0
        for layer in everything.slices:
            weights, own = OutputWeights(run, [layer]), [key for key in results if key[0] == layer]
            reached = [key for key in own if mean in dependants(graph, [inputs[key]])]
            moving = dependants(graph, [inputs[key] for key in (*used, *own)])
            directly = dependants(graph, [inputs[name] for name in weights.sites])
            facts, together = program.summary.layers[layer], OutputWeights(run, [*layers, layer])
            columns = together.size
            work = together.work(rows) if together.arrow else rows * columns * min(rows, columns)
            is_fixed = facts.is_frozen and not facts.learns_inputs
            most = _MOST_WORK_FOR_FIXED_FEATURES if is_fixed and not together.arrow else _MOST_WORK
            if (
                reached
                and moving[mean]
                and moving.keys().isdisjoint(others)
                and directly.keys().isdisjoint(graph.outputs)
                and all(results[key].shape == (rows,) for key in reached)
                and all(map(_is_standard_vector, weights.sites.values()))
                and together.is_affordable
                and work <= most
            ):
                layers, used, size = [*layers, layer], used + reached, columns
        zeros = {key: torch.zeros_like(one) for key, one in results.items() if key[0] in layers}
        found = cls(site, OutputWeights(run, layers), zeros, used)
        # With no other latent there would be nothing to sample, and whitening is exact then.
        is_useful = 0 < size < program.summary.num_latents
        return found if is_useful and found._has_true_slopes(program, free) else None

    @torch.enable_grad()
    def _has_true_slopes(self, program: Program, free: Values) -> bool:
        """They come from autograd, which a ``detach`` in the model would mislead."""
        leaves, steps = (
            self.leaves(),
            {key: 100 * torch.randn_like(v) for key, v in self.zeros.items()},
        )
        scores = [Score(free, None, results).run(program) for results in (leaves, steps)]
        here, there = (without_events(score.sites[self.site]["fn"]).loc for score in scores)
        slopes = torch.autograd.grad(here.sum(), [leaves[key] for key in self.used])
        change = torch.stack([s * steps[k] for k, s in zip(self.used, slopes, strict=True)]).sum(0)
        return bool((there - here - change).norm() <= 1e-3 * change.norm())

    @property
    def free(self) -> dict[str, Tensor]:
        """Stand-ins for the weights, which nothing reads."""
        return {name: torch.zeros_like(one["value"]) for name, one in self.weights.sites.items()}

    @property
    def special(self) -> dict[str, Any]:
        return dict.fromkeys(self.weights.sites, _nothing) | {self.site: self._log_density}

    def leaves(self) -> dict[Any, Tensor]:
        """The results to run the model on, with gradients enabled."""
        return {
            key: zero.clone().requires_grad_(key in self.used) for key, zero in self.zeros.items()
        }

    def draw(self, score: Score) -> tuple[dict[str, Tensor], dict[Any, Tensor]]:
        """The weights, given all else in a finished run, and the results that they give."""
        site = score.sites[self.site]
        if self.weights.arrow:
            posterior = self._grouped(site, score)
            vector = posterior.mean + posterior.deviation(torch.randn_like(posterior.mean))
        else:
            vector = draw_weights(*self._system(site, score))
        results = {}
        for key, zero in self.zeros.items():
            event, part = score.turns[key]
            features, own = event.features()[part].double(), vector[self.weights.slices[key[0]]]
            if groups := event.groups:
                results[key] = (features * own.view(groups.count, -1)[groups.index]).sum(1).to(zero)
            else:
                results[key] = (features @ own).to(zero)
        return self.weights.unflatten(vector), results

    def _log_density(self, site: Site, score: Score) -> Tensor:
        if self.weights.arrow:
            return self._grouped(site, score).log_evidence()
        return log_evidence(*self._system(site, score))

    def _slopes(self, site: Site, score: Score) -> Iterator[tuple[LayerEvaluated, int, Tensor]]:
        """Of the mean by each used result, which is a part of a call."""
        loc, leaves = without_events(site["fn"]).loc, [score.results[key] for key in self.used]
        slopes = torch.autograd.grad(loc.sum(), leaves, create_graph=True)
        return ((*score.turns[key], one) for key, one in zip(self.used, slopes, strict=True))

    def _grouped(self, site: Site, score: Score) -> Quadratic:
        fn, arrow, calls, parts = without_events(site["fn"]), self.weights.arrow, [], []
        assert arrow is not None
        for event, part, slope in self._slopes(site, score):
            features = (event.features()[part] * slope[:, None]).double()
            calls.append((event.layer.name, event.groups))
            parts.append(arrow.placed(event.layer.name, features, event.groups))
        rows = arrow.rows(sum(parts[1:], parts[0])[:, None], calls)
        return grouped_posterior(rows, fn.scale, site["value"].double() - fn.loc)

    def _system(self, site: Site, score: Score) -> tuple[list[Term], Tensor, Tensor]:
        fn, terms = without_events(site["fn"]), dict[str, Term]()
        for event, part, slope in self._slopes(site, score):
            name = event.layer.name
            features = event.features()[part] * slope[:, None]
            x = None if event.is_split or name in terms else event.x
            features = features + terms[name].features if name in terms else features
            terms[name] = Term(features, event.layer.network, event.setting, x, slope.double())
        return list(terms.values()), fn.scale, site["value"].double() - fn.loc


def results_of(score: Score) -> dict[Any, Tensor]:
    return {key: event.parts[part] for key, (event, part) in score.turns.items()}


def _graph_of_mean(program: Program, site: str, given: Values, weights: Collection[str]) -> Graph:
    """From the coordinates and the layers' results to the site's mean, and then to all else."""

    def function(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(given, inputs, strict=True))
        score = Score(values, None, values, dict.fromkeys((site, *weights), _nothing)).run(program)
        fn, events = without_events(score.sites[site]["fn"]), score.evaluated
        arguments = [one for e in events for one in (e.x, *e.setting.values.values())]
        others = [one["value"] for name, one in score.sites.items() if name not in weights]
        return [fn.loc, fn.scale, score.total, *arguments, *filter(torch.is_tensor, others)]

    return trace(function, *(one.clone() for one in given.values()))


def _is_standard_vector(site: Site) -> bool:
    """A handler can give a layer's weights another prior."""
    fn, is_one = without_events(site["fn"]), not site["fn"].batch_shape and is_whole(site)
    return is_one and isinstance(fn, Normal) and not (fn.loc.any() or (fn.scale - 1).any())


def _nothing(site: Site, score: Score) -> float:
    return 0.0

"""Adam on a learned hidden layer, its output weights and the likelihood's own latents."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...network.chosen import Chosen
from ...network.learned import is_learnable
from ...network.wide import WideKernel
from ...nn.events import LayerEvaluated
from ...program.arguments import Arguments
from ..svi.batches import Shuffle
from ..svi.feed import Feed
from ..svi.optimisers import FusedAdam
from ..svi.schedule import Schedule
from ..svi.training import Trainer
from .anchoring import networks_of
from .pilot import Pilot, feature_columns, locations
from .rows import Rows
from .solvers import Layout

_LEARNING_RATE = 0.03
# The frequencies' steps, in inputs of unit spread, beside the weights'.
_FREQUENCY_STRIDE = 1.7
# They start wider than the kernel's spectrum, since Adam lowers one more easily than it raises it.
_STARTING_SPREAD = 2.0
_FEWEST_FREQUENCIES = 32
_ANCHORS_FOR_OTHER_BLOCKS = 128

Counts = Mapping[str, Sequence[int]]


class Recipe(NamedTuple):
    """``strength`` is the power of the frequencies' prior."""

    frequencies: int
    steps: int
    strength: float


@dataclass(frozen=True)
class Shuffled:
    """Batches of some of a rank's rows, as :class:`Batches` gives them of all."""

    rows: Rows
    size: int

    def stream(self, seed: int, first_step: int) -> Iterator[Arguments]:
        members = self.rows.members
        count = max(len(members) // self.size, 1)
        epoch, index = divmod(first_step, count)
        for epoch in itertools.count(epoch):  # noqa: B020
            order = Shuffle(len(members), (seed, epoch))
            for start in range(index * self.size, count * self.size, self.size):
                chosen = order(torch.arange(start, min(start + self.size, len(members))).numpy())
                yield self.rows.data.take(self.rows.keys, members[chosen])
            index = 0


class Learner:
    r"""Maximises :math:`\log p(y \mid \Omega, w, \theta) + \log p(w, \theta) + s \log p(\Omega)`.

    The kernel's hyperparameters stay at the pilot's: they start and restrain the frequencies
    :math:`\Omega`, whose prior is Student's t. Every leaf is scaled for one learning rate.
    """

    description, anneal_steps, guide = "a learned hidden layer", 0, None

    def __init__(self, pilot: Pilot, rows: Rows, recipe: Recipe, counts: Counts | None) -> None:
        """``counts`` has each block's frequencies, if the recipe is not to decide."""
        self.pilot, self.rows, self.recipe = pilot, rows, recipe
        self.row_sites = _row_sites(pilot, rows)
        self.density = density = pilot.likelihood.density
        self.events = {result.event.layer.name: result.event for result in pilot.here.run.results}
        self.leaves: dict[str, Tensor] = {}
        self.strides: dict[str, Tensor] = {}
        # Each category needs an anchor for its level and one for a slope, in the sample or not.
        layers = density.layers.values()
        codes = sum(n for layer in layers for n in layer.network.architecture.codes.values())
        repeats = rows.total / pilot.here.run.shape[0] if codes else 1.0
        self.anchors = pilot.anchors(_ANCHORS_FOR_OTHER_BLOCKS + 2 * codes, (), repeats).rows
        copies = sum(pilot.copies(name) * len(blocks) for name, blocks in self.anchors.items())
        for name in self.anchors:
            each = max(recipe.frequencies // copies, _FEWEST_FREQUENCIES)
            self._add_frequencies(
                name, counts[name] if counts else [each] * len(self.anchors[name])
            )
        # The bases see the frequencies through these, which each step fills anew.
        self.live = self.bases()
        self.layout = Layout(density, networks_of(self.live, density.layers))
        like = next(iter(self.events.values())).x
        self._add("weights", like.new_zeros(self.layout.size), self._weight_strides().to(like))
        # The function starts at zero, which the pilot's noise would be far too small for.
        strides, start = self._theta_strides(), density.start - pilot.search.theta
        start[locations(density)] = 0
        self._add("theta", start * (strides > 0), strides)

    @property
    def theta(self) -> Tensor:
        return self.pilot.search.theta + self._value("theta")

    @property
    def weights(self) -> Tensor:
        return self._value("weights")

    def bases(self) -> dict[str, Chosen]:
        bases = {}
        for name, blocks in self.anchors.items():
            states = [
                {"frequencies": self._value(key).detach()} if key in self.leaves else {"anchors": z}
                for key, z in ((f"{name}/{index}", z) for index, z in enumerate(blocks))
            ]
            bases[name] = Chosen(states, held_values(self.events[name]))
        return bases

    def trainer(self, feed: Feed, size: int, seed: int) -> Trainer:
        size = max(1, round(size * self.rows.ranks.share))
        batches = Shuffled(self.rows, min(size, len(self.rows.members)))
        feed = replace(feed, ranks=self.rows.ranks, batches=batches)  # type: ignore[arg-type]
        # A point that Adam still moves is no fault: held-out rows judge it.
        schedule = Schedule(self.recipe.steps, may_extend=False, is_stopping=True)
        self.rows.ranks.agree_on(list(self.leaves.values()))
        optimiser = FusedAdam(_LEARNING_RATE, {})
        return Trainer(self, feed, dict(self.leaves), optimiser, schedule, seed, None, 1)

    def backward(self, batch: Arguments, step: int) -> tuple[float, dict[str, Tensor]]:
        theta, weights = self.theta.detach().requires_grad_(), self.weights
        total = -weights.square().sum() / 2
        for key in self.leaves.keys() - {"theta", "weights"}:
            name, _, index = key.rpartition("/")
            state = self.live[name].states[int(index)]
            state["frequencies"] = omega = self._value(key)  # type: ignore[index]
            spread = (3 + omega.square().sum(0)).log().sum()
            total = total - self.recipe.strength * (3 + len(omega)) / 2 * spread
        by_layer = self.layout.by_layer(weights)

        def evaluate(event: LayerEvaluated) -> Sequence[Tensor]:
            network = self.layout.networks[event.layer.name]
            setting = network.basis.setting(event.setting)
            return event.joined(network.components(event.x, setting, by_layer[event.layer.name]))

        run = self.density(theta, batch, evaluate)
        repeats = self.rows.total / len(batch.values[self.rows.keys[0]])
        for site, term in run.log_likelihoods.items():
            scale = repeats if site in self.row_sites else 1.0
            total = total + term * (scale / self.pilot.likelihood.beta)
        others = [leaf for key, leaf in self.leaves.items() if key != "theta"]
        by_theta, *slopes = self.density.gradient(loss := -total - run.log_prior, theta, *others)
        self.leaves["theta"].grad = by_theta * self.strides["theta"]
        for leaf, slope in zip(others, slopes, strict=True):
            leaf.grad = slope.contiguous()
        return loss.item(), {}

    def culprit(self, batch: Arguments, leaves: Mapping[str, Tensor]) -> str | None:
        return None

    def _add(self, key: str, value: Tensor, stride: Tensor) -> None:
        self.strides[key] = stride
        self.leaves[key] = (value / stride).nan_to_num(0).contiguous().requires_grad_()

    def _value(self, key: str) -> Tensor:
        return self.leaves[key] * self.strides[key]

    def _add_frequencies(self, name: str, counts: Sequence[int]) -> None:
        event = self.events[name]
        architecture = event.layer.network.architecture
        setting = architecture.setting(held_values(event))
        for index, block in enumerate(architecture.blocks):
            z = WideKernel(block, setting).coordinates(event.x.detach())
            has_one_setting = all(
                v.shape == architecture.defaults[k].shape for k, v in held_values(event).items()
            )
            if is_learnable(architecture, block) and has_one_setting:
                spread = z.flatten(0, -2).std(0)
                normal, mixer = (torch.randn(n, counts[index]).to(z) for n in (len(spread), 3))
                start = _STARTING_SPREAD * normal * mixer.square().mean(0).rsqrt()
                stride = torch.where(spread > 0, _FREQUENCY_STRIDE / spread, 0)
                self._add(f"{name}/{index}", start, stride[:, None])

    def _weight_strides(self) -> Tensor:
        """A long lengthscale comes with a variance far above the function's, so small weights."""
        run, strides = self.pilot.here.run, {}
        means = self.pilot.here.moments.mean.split([result.size for result in run.results], 1)
        for result, mean in zip(run.results, means, strict=True):
            network, x = result.event.layer.network, result.event.x[..., :1, :].detach().double()
            variance = network.architecture.covariance(x, x, result.event.setting).detach().mean()
            share = (mean.square().mean() / variance).nan_to_num(1).clamp(1e-6, 1)
            strides[result.event.layer.name] = share.sqrt()
        sizes = {name: math.prod(shape) for name, shape in self.layout.shapes.items()}
        return torch.cat([strides.get(k, mean.new_ones(())).expand(n) for k, n in sizes.items()])

    def _theta_strides(self) -> Tensor:
        strides, own = torch.ones_like(self.pilot.search.theta), locations(self.density)
        strides[own] = (
            3 * self.pilot.search.spread.diagonal().sqrt()[own]
        )  # As a slope's units are.
        return strides * ~feature_columns(self.pilot.likelihood, self.pilot.search.theta)


@torch.no_grad()
def _row_sites(pilot: Pilot, rows: Rows) -> set[str]:
    """The observed sites and factors that change with the rows, which a batch must rescale."""
    parts = (pilot.likelihood.data.take(rows.keys, slice(count)) for count in (64, 128))
    a, b = (pilot.likelihood.density(pilot.search.theta, part).log_likelihoods for part in parts)
    return {name for name in a if a[name] != b.get(name)}


def held_values(event: LayerEvaluated) -> dict[str, Tensor]:
    defaults = event.layer.network.architecture.defaults
    return {name: event.setting.values[name].detach().double() for name in defaults}

"""Adam on a learned hidden layer, its output weights and the likelihood's own latents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...network.chosen import Chosen
from ...network.learned import is_learnable
from ...network.wide import WideKernel
from ...nn.events import LayerEvaluated, ZeroResults
from ...program.arguments import Arguments
from ..data.feed import Feed
from ..data.rows import Rows, Shuffled
from ..nested.anchors import Anchors, terms_on
from ..nested.draws import held_values
from ..nested.mode import Mode
from ..nested.plug_in import PlugIn
from ..training.optimisers import FusedAdam
from ..training.schedule import Schedule
from ..training.trainer import Trainer

# Smaller batches take shorter steps, and more of them.
BATCH_SIZE, _LEARNING_RATE = 1024, 0.05
# The frequencies' steps, in inputs of unit spread, beside the weights'.
_FREQUENCY_STRIDE = 1.7
# They start wider than the kernel's spectrum, since Adam lowers one more easily than it raises it.
_STARTING_SPREAD = 2.0
_FEWEST_FREQUENCIES, _SHARING = 32, 0.8
_ANCHORS_FOR_OTHER_BLOCKS = 128

Counts = Mapping[str, Sequence[int]]


class Recipe(NamedTuple):
    """``strength`` is the power of the frequencies' prior."""

    frequencies: int
    steps: int
    strength: float


class Learner:
    r"""Maximises :math:`\log p(y \mid \Omega, w, \theta) + \log p(w, \theta) + s \log p(\Omega)`.

    The kernel's hyperparameters stay at their mode: they start and restrain the frequencies
    :math:`\Omega`, whose prior is Student's t. Every leaf is scaled for one learning rate.
    """

    description, anneal_steps = "a learned hidden layer", 0

    def __init__(self, mode: Mode, rows: Rows, recipe: Recipe, counts: Counts | None) -> None:
        """``counts`` has each block's frequencies, if the recipe is not to decide."""
        self.mode, self.rows, self.recipe, model = mode, rows, recipe, mode.model
        self.joint = model.joint
        self.held = held_values(mode)
        self.row_sites = _row_sites(mode, rows)
        self.leaves: dict[str, Tensor] = {}
        self.strides: dict[str, Tensor] = {}
        # Each category needs an anchor for its level and one for a slope, in the sample or not.
        layers = self.joint.layers.values()
        codes = sum(n for layer in layers for n in layer.network.architecture.codes.values())
        repeats = rows.total / len(model.data.inputs) if codes else 1.0
        anchors = mode.anchors(_ANCHORS_FOR_OTHER_BLOCKS + 2 * codes, (), repeats)
        rough = PlugIn.at(mode, mode.terms(Anchors(anchors.rows)), mode.here.conditional.pseudo)
        self.anchors, self.sources = anchors.rows, {c.layer: i for i, c in enumerate(model.calls)}
        # Classes that are solved for apart add little more than a column each.
        apart = model.shape[1] if model.is_factorised else 1
        pairs = ((rough.terms.shapes[k][0], len(blocks)) for k, blocks in self.anchors.items())
        copies = sum(count * blocks for count, blocks in pairs) / apart**_SHARING
        for name, blocks in self.anchors.items():
            each = max(int(recipe.frequencies / copies), _FEWEST_FREQUENCIES)
            self._add_frequencies(name, counts[name] if counts else [each] * len(blocks))
        # The bases see the frequencies through these, which each step fills anew.
        self.live = self.bases()
        self.terms = terms_on(model, self.live)
        self._add("weights", *self._first_weights(rough))
        # The function starts at zero, which the mode's noise would be far too small for.
        moves_offset, moves_coefficients = mode.moving_design()
        sds = torch.ones_like(mode.theta)
        sds[mode.search.axes] = mode.search.covariance.diagonal().sqrt()
        strides = (3 * sds).clamp_max(1).where(moves_offset, 1) * ~(
            moves_coefficients | mode.moving_features()
        )
        self._add("theta", (self.joint.start - mode.theta) * (strides > 0) * ~moves_offset, strides)

    @property
    def theta(self) -> Tensor:
        return self.mode.theta + self._value("theta")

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
            bases[name] = Chosen(states, self.held[name])
        return bases

    def trainer(self, feed: Feed, size: int, seed: int) -> Trainer:
        optimiser = FusedAdam(_LEARNING_RATE * min(max(size / BATCH_SIZE, 0.3), 1) ** 0.5, {})
        size = max(1, round(size * self.rows.ranks.share))
        feed = replace(feed, ranks=self.rows.ranks, batches=Shuffled(self.rows, size))
        # A point that Adam still moves is no fault: held-out rows judge it.
        schedule = Schedule(self.recipe.steps, may_extend=False, is_stopping=True)
        self.rows.ranks.agree_on(list(self.leaves.values()))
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
        by_layer = self.terms.by_layer(weights)

        def evaluate(event: LayerEvaluated) -> Sequence[Tensor]:
            network = self.terms.networks[event.layer.name]
            assert network is not None
            setting = network.basis.setting(event.setting)
            return event.joined(network.components(event.x, setting, by_layer[event.layer.name]))

        self.joint.set_parameters(theta)
        run = self.joint.run(batch, self.joint.split(theta)[0], self.terms.white(weights), evaluate)
        repeats = self.rows.total / len(batch.values[self.rows.keys[0]])
        for site, term in run.log_likelihoods.items():
            scale = repeats if site in self.row_sites else 1.0
            total = total + term.sum() * (scale / self.mode.model.beta)
        others = [leaf for key, leaf in self.leaves.items() if key != "theta"]
        loss = -total.cpu() - run.log_prior
        inputs = [*others, theta, *self.joint.leaves]
        (*slopes,) = torch.autograd.grad(loss, inputs, materialize_grads=True)
        slopes, (by_theta, *rest) = slopes[: len(others)], slopes[len(others) :]
        by_theta = torch.cat(
            [self.joint.split(by_theta)[0], *(one.flatten().cpu() for one in rest)]
        ).detach()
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
        call = self.mode.model.calls[self.sources[name]]
        architecture, x = call.event.layer.network.architecture, self._inputs(name).to(call.event.x)
        setting = architecture.setting(self.held[name])
        for index, block in enumerate(architecture.blocks):
            z = WideKernel(block, setting).coordinates(x)
            has_one_setting = all(
                v.shape == architecture.defaults[k].shape for k, v in self.held[name].items()
            )
            if is_learnable(architecture, block) and has_one_setting:
                spread = z.flatten(0, -2).std(0)
                normal, mixer = (torch.randn(n, counts[index]).to(z) for n in (len(spread), 3))
                start = _STARTING_SPREAD * normal * mixer.square().mean(0).rsqrt()
                stride = torch.where(spread > 0, _FREQUENCY_STRIDE / spread, 0)
                self._add(f"{name}/{index}", start, stride[:, None])

    def _inputs(self, name: str) -> Tensor:
        return self.mode.model.setting(self.mode.here.point, self.sources[name], 0)[0]

    def _first_weights(self, rough: PlugIn) -> tuple[Tensor, Tensor]:
        """With their strides. The effects start where a ``rough`` solve has them."""
        start, strides = (rough.mean.new_ones(self.terms.size) * fill for fill in (0, 1))
        sds = rough.factor.deviations(torch.randn(*rough.mean.shape, 16).to(start))[0].std(1)
        for name in self.joint.effects:
            self.terms.own(start, name)[:] = rough.terms.own(rough.mean[0], name)
            self.terms.own(strides, name)[:] = (3 * rough.terms.own(sds, name)).clamp_max(1)
        for name in self.anchors:
            # A long lengthscale comes with a variance far above the function's, so small weights.
            x = self._inputs(name)[..., :1, :]
            architecture = self.joint.layers[name].network.architecture
            variance = architecture.covariance(x, x, architecture.setting(self.held[name])).mean()
            values = rough.terms.result(self.mode.here.point, self.sources[name], rough.mean[None])
            share = (values.square().mean() / variance).nan_to_num(1).clamp(1e-6, 1)
            self.terms.own(strides, name)[:] = share.sqrt()
        like = self.mode.model.calls[0].event.x
        return start.to(like), strides.to(like)


@torch.no_grad()
def _row_sites(mode: Mode, rows: Rows) -> set[str]:
    """The observed sites and factors that change with the rows, which a batch must rescale."""
    joint, totals = mode.model.joint, []
    for count in (64, 128):
        data = mode.model.data.take(rows.keys, slice(count))
        run = joint.run(data, joint.split(mode.theta)[0], joint.no_effects(), ZeroResults.zeros)
        totals.append({name: float(term.sum()) for name, term in run.log_likelihoods.items()})
    return {name for name, total in totals[0].items() if total != totals[1].get(name)}
